"""PPO in one file, in the manner of CleanRL: a scheduler that fills the blocks one at a time.

    python examples/single_file_agent.py  # trains, and writes single_file_agent.safetensors
    wfl benchmark --policies examples/single_file_agent.py:Scheduler --out benchmark

Three training seeds, as one row of the benchmark:

    for seed in 0 1 2; do python agent.py --seed $seed --out weights/$seed.safetensors; done
    wfl benchmark --policies mine=agent.py:Scheduler:weights=weights/{0,1,2}.safetensors \\
        --stated-steps 100000

All users share the network's weights, so they fit any numbers of users, blocks and classes.
"""

import argparse
from pathlib import Path

import gymnasium
import safetensors.torch
import torch
from gymnasium.vector import AutoresetMode
from torch import nn

from wfl_baselines import Rule
from wfl_gym.episodes import SEED_RANGES

WEIGHTS_PATH = "single_file_agent.safetensors"
USER_FEATURE_COUNT, LINK_FEATURE_COUNT, WIDTH = 8, 3, 16
MASKED_LOGIT = -1e6


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", type=int, nargs="?", default=100_000, help="env steps in all")
    parser.add_argument("--env", default="wfl-bench/Scarce-v0", help="an id with reports")
    parser.add_argument("--out", type=Path, default=WEIGHTS_PATH)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--rollout-length", type=int, default=40)
    parser.add_argument("--minibatch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--gamma", type=float, default=0.8)
    parser.add_argument("--gae-lambda", type=float, default=0.6)
    parser.add_argument("--clip-range", type=float, default=0.2)
    parser.add_argument("--entropy-coefficient", type=float, default=0.005)
    return parser.parse_args()


def extract_inputs(arrays, scenario, dtype=torch.float32):
    """The network's inputs, from a batch of B observations of U users and R blocks."""
    observation = {key: torch.tensor(array, dtype=dtype) for key, array in arrays.items()}
    if scenario.resources.is_pooled:  # any number of users may send: select `blocks` of them
        observation["success"] = observation["success"][:, :, : scenario.blocks]
    samples, loss, age = observation["samples"], observation["user_loss"] + 1e-4, observation["age"]
    mean_loss = (samples * loss).mean(1, keepdim=True)
    residual = observation["residual"]
    mean_square = (samples * residual.square().sum(2)).mean(1) + 1e-9
    residual = residual * mean_square.rsqrt()[:, None, None]
    global_residual = samples[:, None] @ residual / samples.shape[1]
    columns = [
        samples.log(),
        loss / mean_loss - 1,
        residual.norm(dim=2) - 1,
        3 * (global_residual @ residual.mT)[:, 0],
        (100 * age).log1p() - 2,
        observation["success"].mean(2),
        mean_loss.log(),
        2 * observation["progress"] - 1,
    ]
    users = torch.stack(torch.broadcast_tensors(*columns), 2).clamp(-5, 5)
    return {"users": users, "residual": residual, "success": observation["success"]}


class Network(nn.Module):
    """The actor gives each user's weights of its links' features. The critic pools users."""

    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(
            nn.Linear(USER_FEATURE_COUNT, WIDTH), nn.ReLU(), nn.Linear(WIDTH, LINK_FEATURE_COUNT)
        )
        nn.init.zeros_(self.actor[-1].weight)  # the initial policy is uniform
        nn.init.zeros_(self.actor[-1].bias)
        self.critic_users = nn.Sequential(nn.Linear(USER_FEATURE_COUNT, WIDTH), nn.ReLU())
        self.critic = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def compute_values(self, inputs):
        return self.critic(self.critic_users(inputs["users"]).mean(1))[:, 0]

    def select_actions(self, inputs, actions=None, deterministic=False):
        """The assignments (B, R), sampled unless given, their log-probabilities and entropies."""
        residual, success = inputs["residual"], inputs["success"]
        env_count, user_count, block_count = success.shape
        bias, success_weight, overlap_weight = 3 * self.actor(inputs["users"]).permute(2, 0, 1)
        is_assigned = torch.zeros(env_count, user_count, dtype=torch.bool)
        choices, log_probability, entropy = [], 0, 0
        for block in range(block_count):
            # The inner product of a user's residual with those of the users assigned so far
            overlap = (is_assigned[:, None].to(residual.dtype) @ residual @ residual.mT)[:, 0]
            logits = bias + success_weight * success[:, :, block] + overlap_weight * overlap
            logits = logits.masked_fill(is_assigned | (success[:, :, block] == 0), MASKED_LOGIT)
            # Index U leaves the block idle, which is chosen only if every user is masked.
            logits = nn.functional.pad(logits, (0, 1), value=MASKED_LOGIT / 2)
            distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
            if actions is not None:
                choice = actions[:, block]
            else:
                choice = logits.float().argmax(1) if deterministic else distribution.sample()
            is_assigned = is_assigned | (choice[:, None] == torch.arange(user_count))
            choices.append(choice)
            log_probability = log_probability + distribution.log_prob(choice)
            entropy = entropy + distribution.entropy()
        return torch.stack(choices, 1), log_probability, entropy


class Scheduler(Rule):
    """The trained network, for `wfl compare` and `wfl benchmark`. Controls keep their defaults."""

    class Parameters(Rule.Parameters):
        weights: str = WEIGHTS_PATH

    needs_reports = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        # float64 makes a decision independent of the other envs in its batch.
        self.network = Network().double().requires_grad_(False)
        self.network.load_state_dict(safetensors.torch.load_file(self.parameters.weights))

    def choose(self, observation):
        inputs = extract_inputs(observation, self.scenario, torch.float64)
        return self.network.select_actions(inputs, deterministic=True)[0].numpy()


@torch.no_grad()
def collect_rollout(envs, network, inputs, arguments):
    """The rollout as tensors (T·B, …), and the inputs that follow it."""
    steps, layout = [], envs.unwrapped.action_layout
    for _ in range(arguments.rollout_length):
        actions, log_probabilities, _ = network.select_actions(inputs)
        env_actions = layout.encode_assignments(actions.numpy(), controls={})
        observation, rewards, terminated, truncated, _ = envs.step(env_actions)
        step = {"actions": actions, "log_probabilities": log_probabilities}
        step |= {"values": network.compute_values(inputs), "rewards": torch.tensor(rewards).float()}
        steps.append(inputs | step | {"continues": torch.tensor(~(terminated | truncated))})
        inputs = extract_inputs(observation, envs.unwrapped.scenario)

    # Generalized advantage estimation
    next_values, advantages = network.compute_values(inputs), 0
    for step in reversed(steps):
        discounts = arguments.gamma * step["continues"]
        errors = step["rewards"] + discounts * next_values - step["values"]
        step["advantages"] = advantages = errors + arguments.gae_lambda * discounts * advantages
        next_values = step["values"]
    return {key: torch.cat([step[key] for step in steps]) for key in steps[0]}, inputs


def update_network(network, optimizer, rollout, arguments):
    """PPO's clipped objective, over several epochs of minibatches."""
    returns, advantages = rollout["values"] + rollout["advantages"], rollout["advantages"]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(arguments.epochs):
        for indices in torch.randperm(len(returns)).split(arguments.minibatch_size):
            batch = {key: values[indices] for key, values in rollout.items()}
            _, log_probabilities, entropies = network.select_actions(batch, batch["actions"])
            ratios = (log_probabilities - batch["log_probabilities"]).exp()
            clipped = ratios.clamp(1 - arguments.clip_range, 1 + arguments.clip_range)
            gains = torch.min(ratios * advantages[indices], clipped * advantages[indices])
            value_loss = nn.functional.mse_loss(network.compute_values(batch), returns[indices])
            loss = value_loss - gains.mean() - arguments.entropy_coefficient * entropies.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()


def train_network(arguments):
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(arguments.seed)
    envs = gymnasium.make_vec(
        arguments.env,
        arguments.num_envs,
        autoreset_mode=AutoresetMode.SAME_STEP,  # no step is spent on a reset
    )
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), arguments.learning_rate)
    # Env i gets the first seed + i. Validation and test seeds lie outside this range.
    first_seed = SEED_RANGES["training"][(arguments.seed + 1) * 2**23]
    inputs = extract_inputs(envs.reset(seed=first_seed)[0], envs.unwrapped.scenario)
    rollout_size = arguments.num_envs * arguments.rollout_length
    rollout_count = max(arguments.steps // rollout_size, 1)
    for index in range(rollout_count):
        optimizer.param_groups[0]["lr"] = arguments.learning_rate * (1 - index / rollout_count)
        rollout, inputs = collect_rollout(envs, network, inputs, arguments)
        update_network(network, optimizer, rollout, arguments)
        print(f"step {(index + 1) * rollout_size}: mean reward {rollout['rewards'].mean():.4f}")
    envs.close()
    # Unlike a pickle, a safetensors file cannot run code when it is loaded.
    safetensors.torch.save_file(network.state_dict(), arguments.out)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the tensors are too small for more
    train_network(parse_arguments())
