"""`pointer` and the shared networks with controls, budgets and other sizes."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch

import wfl_agents
from support import ROOT, assert_same, collect_episode, make, make_vec
from wfl_agents.architecture import get_policy_spaces, resolve_architecture
from wfl_agents.pointer.controls import _estimate_costs, _gather_entries
from wfl_agents.shared_network.layers import ActionLinear
from wfl_agents.storage.agent_file import read_agent, write_agent
from wfl_agents.training import train
from wfl_agents.training.rewards import LikelihoodReward
from wfl_gym import Component, Control, RewardFunction
from wfl_gym.suite import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::wfl_agents.training.UntrainedAgentWarning")
STORED_POINTER = ROOT / "tests/release/data/0.2.0/run-pointer/seed-20/best.safetensors"


class Targets(Component):
    controls = {  # noqa: RUF012
        "pair": Control(low=0.0, high=1.0, default=0.5, size=2, levels=3),
        "weight": Control(low=0.0, high=1.0, default=1.0, per_user=True, levels=2),
    }


def create_pointer(env, std=0.0, **policy_kwargs):
    """A spec and a float64 policy. The layers that start at zero get the deviation `std`."""
    spec = resolve_architecture("pointer", policy_kwargs).create_spec(env.scenario)
    torch.manual_seed(0)
    spaces = get_policy_spaces(spec, env.single_observation_space)
    policy = spec.policy(*spaces, lambda _: 0.0, **spec.get_policy_kwargs(policy_kwargs))
    for parameter in policy.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=std)
    return spec, policy.double().requires_grad_(False)


def repeat_inputs(inputs, count):
    return {k: torch.as_tensor(v).expand(count, *v.shape[1:]) for k, v in inputs.items()}


def test_sampled_controls_follow_the_evaluated_distribution():
    env = make_vec("DigitsFading", 1, users=2, blocks=2, radius=100, controls=[Targets])
    spec, policy = create_pointer(env, std=0.03)
    inputs = spec.encode(env.reset(seed=0)[0])
    actions = torch.tensor(list(itertools.product(*map(range, env.single_action_space.nvec))))
    actions = actions[((actions[:, :2] < 2) | (actions[:, 4:] == 0)).all(1)]  # 0 on an idle block
    probabilities = policy.evaluate_actions(repeat_inputs(inputs, len(actions)), actions)[1].exp()
    assert probabilities.sum() == pytest.approx(1)

    sampled, _, log_probabilities = policy(repeat_inputs(inputs, 4000))
    sampled[:, 4:] *= sampled[:, :2] < 2
    matches = (sampled[:, None] == actions).all(2).double()
    np.testing.assert_allclose(log_probabilities.exp(), matches @ probabilities, rtol=1e-9)
    np.testing.assert_allclose(matches.mean(0), probabilities, atol=0.025)


def test_cost_estimates_equal_the_envs_time_and_energy():
    env = gymnasium.make_vec("wfl-bench/Energy-v0", 16, power_control=False, action="assignment")
    spec, policy = create_pointer(env)
    tensors = {k: torch.as_tensor(v) for k, v in spec.encode(env.reset(seed=0)[0]).items()}
    actions, encoding = policy(tensors)[0], policy.encode_observation(tensors)
    schedules, levels = policy.split_actions(encoding.features, actions)
    fractions = {
        name: torch.tensor(control.compute_levels())[levels[name]] / control.high
        for name, control in policy.controls.items()
    }
    entries = _gather_entries(encoding, schedules)
    costs = _estimate_costs(entries, fractions) * entries.is_sent[..., None]
    info, users = env.step(actions.numpy())[4], schedules[:, 0].clamp(max=59).numpy()
    is_sent = np.take_along_axis(info["transmitted"], users, 1)
    assert is_sent.sum() > 16
    delay = np.take_along_axis(info["user_delay"], users, 1) / env.scenario.delay_unit
    np.testing.assert_allclose(costs[..., 0][is_sent], delay[is_sent], rtol=1e-3)


def test_link_at_the_chosen_compression_level_is_the_envs():
    env = gymnasium.make_vec("wfl-bench/Compression-v0", 16)
    spec, policy = create_pointer(env)
    inputs = spec.encode(env.reset(seed=0)[0])
    actions = np.hstack([np.tile([0, 1, 2], (16, 1)), np.arange(48).reshape(16, 3) % 5])
    success = inputs["success"][np.arange(16)[:, None], [0, 1, 2], [0, 1, 2], actions[:, 3:]]
    assert 0.2 < success.mean() < 0.8
    assert_same(env.step(actions)[4]["received"][:, :3], success == 1)
    assert not policy.controls


@pytest.mark.parametrize("task", ["Bandwidth", "Energy", "UAV", "Compression"])
def test_shipped_network_sets_the_builtin_controls_and_no_others(task):
    controls = [*TASKS[task][1].get("controls", ()), Targets]
    env = gymnasium.make_vec(f"wfl-bench/{task}-v0", 8, action_format="dict", controls=controls)
    torch.manual_seed(0)  # a default may be the most probable level throughout
    agent = wfl_agents.load("pointer", env, deterministic=False)
    observation, actions = env.reset(seed=0)[0], []
    for _ in range(3):
        actions.append(agent(observation))
        observation = env.step(actions[-1])[0]
    for name, control in env.unwrapped.scenario.action_controls.items():
        is_default = all((action[name] == control.default).all() for action in actions)
        assert is_default == (name in Targets.controls), name


def test_pointer_trains_on_envs_with_different_controls_and_reports(make_config, tmp_path):
    envs = [f"wfl-bench/{task}-v0" for task in ("Bandwidth", "UAV")]
    envs += [{"id": "wfl/Regression-v0", "controls": [Targets]}]
    envs += [{"id": "wfl-bench/AirComp-v0", "wrappers": LikelihoodReward}]
    options = {"env": envs, "validation_env": envs[0], "settings": {"rounds": 3}}
    train(make_config("pointer", steps=128, **options), tmp_path)
    train(make_config("pointer", steps=192, **options), tmp_path, resume=True)
    file = read_agent(tmp_path / "last.safetensors")
    assert {tag.split("/")[0] for tag in file.record["history"][-1]["curves"]} == {"Bandwidth-v0"}
    for name in ("bandwidth", "deadline", "station_velocity", "pair", "weight"):
        assert file.tensors[f"policy.control_actor.heads.control_{name}.weight"].any()
    env = make("Regression", rounds=2)  # without reports
    assert len(collect_episode(env, wfl_agents.load(tmp_path, env))) == 3


def test_likelihood_rewards_sum_to_the_change_in_the_users_mean_likelihood():
    env = LikelihoodReward(make_vec("DigitsNonIID", 2))
    observations, total = [env.reset(seed=0)[0]], 0
    for _ in range(5):
        observation, reward, *_ = env.step(np.tile(np.arange(5), (2, 1)))
        observations, total = [observations[0], observation], total + reward
    first, last = (
        np.average(np.exp(-each["user_loss"]), 1, each["samples"]) for each in observations
    )
    np.testing.assert_allclose(total, last - first, atol=1e-6)


def test_stored_pointer_of_0_2_0_plays_the_default_compression_level(tmp_path):
    env, path = make("DigitsCompression", rounds=4), STORED_POINTER
    file = read_agent(path)
    file.record["fit"]["compression_control"] = True
    write_agent(tmp_path / "agent", file)
    changed, stored = (wfl_agents.load(name, env) for name in (tmp_path / "agent", path))
    assert not changed.spec.scenario.action_controls
    assert_same(collect_episode(env, changed), collect_episode(env, stored))


class TargetReward(Targets, RewardFunction):
    def compute_reward(self, transition):
        pair, weight = self.get_control("pair"), self.get_control("weight")
        return pair[:, 0] - pair[:, 1] - (weight * transition.uplink.transmitted).mean(axis=1) * 2


@pytest.mark.parametrize("agent", ["pointer", "shared-ppo"])
def test_agent_learns_a_users_own_controls(agent, make_config, tmp_path):
    settings = {"users": 4, "blocks": 2, "rounds": 4, "radius": 50, "reward": TargetReward}
    algorithm = {"n_steps": 4, "batch_size": 64, "gamma": 0.0, "learning_rate": 0.02}
    config = make_config(
        agent, settings=settings, algorithm=algorithm, num_envs=32, steps=1024, evaluate_every=2000
    )
    train(config, tmp_path)
    env = make("Regression", action_format="dict", **settings)
    action = wfl_agents.load(tmp_path / "last.safetensors", env)(env.reset(seed=0)[0])
    assert action["pair"][0] > 0.7 > 0.3 > action["pair"][1]
    assert all(action["weight"][user] < 0.4 for user in action["assignment"] if user < 4)


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        *itertools.product(["pointer", "shared-ppo"], ["Bandwidth", "Energy", "UAV", "AirComp"]),
        ("shared-sac", "Bandwidth"),
    ],
)
def test_agent_trains_on_a_task_and_runs_on_other_sizes(agent, task, make_config, tmp_path):
    env_id, settings = f"wfl-bench/{task}-v0", {"rounds": 3}
    keywords = resolve_architecture(agent, {}).spec_class.benchmark_config.get("policy_kwargs", {})
    train(
        make_config(agent, env=env_id, settings=settings, steps=64, policy_kwargs=keywords),
        tmp_path,
    )
    env = gymnasium.make(env_id, users=45, dataset="digits", **settings)
    # A nearly untrained shared network may give every user a mean priority below the threshold.
    loaded = wfl_agents.load(tmp_path / "last.safetensors", env, deterministic=agent == "pointer")
    steps = collect_episode(env, loaded)
    assert any(info["transmitted"].any() for _, _, info in steps)
    assert not any(info["duplicates"] for _, _, info in steps)


def test_max_power_levels_restricts_the_action():
    env = make_vec("DigitsBattery", 1, power_control=True)
    spec, _ = create_pointer(env, max_power_levels=3)
    assert spec.scenario.action_controls["power"].compute_levels().tolist() == [0.1, 0.3, 1]
    with pytest.raises(ValueError, match="max_power_levels is 0"):
        wfl_agents.load("pointer", env, max_power_levels=0)


def test_cell_outputs_take_their_index_in_the_action():
    layer = ActionLinear(2, 1, torch.tensor([True, True, False, True, True]))
    layer.linear.weight.data, layer.cell.linear.weight.data = (
        torch.tensor([[1.0], [10]]),
        torch.tensor([[100.0]]),
    )
    assert layer(torch.tensor([[1.0, 3]])).tolist() == [[1, 3, 200, 10, 30]]


def test_shared_weights_without_cost_inputs_give_the_same_embeddings():
    env = make_vec("DigitsBattery", 2)
    stored, extended = (
        wfl_agents.SharedUserExtractor(env.single_observation_space, has_cost_inputs=flag)
        for flag in (False, True)
    )
    extended.load_state_dict(stored.state_dict())
    inputs = {key: torch.as_tensor(value) for key, value in env.reset(seed=0)[0].items()}
    torch.testing.assert_close(extended(inputs), stored(inputs))
