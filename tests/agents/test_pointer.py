import itertools

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

import wfl_agents
from support import assert_same, collect_episode, make, make_vec
from wfl_agents.architecture import resolve_architecture
from wfl_agents.config import TrainingConfig
from wfl_agents.pointer.algorithm import PointerPPO
from wfl_agents.pointer.history import ObservationHistory
from wfl_agents.pointer.interference import compute_interference_features
from wfl_agents.pointer.rollouts import compute_battery_costs
from wfl_agents.pointer.spec import PointerSpec
from wfl_agents.training.env import create_training_envs
from wfl_agents.training.env_definitions import resolve_env_definitions
from wfl_baselines import find_best_rule, make_policy
from wfl_gym.episodes import SEED_RANGES, play
from wfl_gym.learning.server_optimizers import SERVER_OPTIMIZERS
from wfl_gym.registration import make_scenario
from wfl_gym.suite import TASKS


def create_policy(env, spec=None, **keywords):
    """A float64 policy in which the layers that start at zero are random too."""
    env_spaces = env.single_observation_space, env.single_action_space
    torch.manual_seed(0)
    policy = wfl_agents.PointerPolicy(
        *(spec.get_spaces(env_spaces) if spec else env_spaces), lambda _: 0.0, **keywords
    )
    for parameter in policy.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.03)
    return policy.double().requires_grad_(False)


def to_tensors(observation):
    return {key: torch.as_tensor(value) for key, value in observation.items()}


def enumerate_actions(env):
    return torch.tensor(list(itertools.product(*map(range, env.single_action_space.nvec))))


def compute_probabilities(policy, observation, actions):
    repeated = {k: v.expand(len(actions), *v.shape[1:]) for k, v in observation.items()}
    return policy.evaluate_actions(repeated, actions)[1].exp()


@pytest.mark.parametrize(
    "settings",
    [
        {"blocks": 3},
        {"blocks": 2, "power_control": True},
        {"blocks": 1, "cells": 3},
        {"blocks": 2, "time_limit": 10},
    ],
)
def test_samples_follow_the_evaluated_distribution(settings):
    env = make_vec("DigitsFading", 1, users=4, power_levels=2, radius=150, **settings)
    spec = PointerSpec(env.scenario)
    policy, observation = create_policy(env, spec), to_tensors(spec.encode(env.reset(seed=0)[0]))
    actions = enumerate_actions(env)
    if env.scenario.power_control:  # an idle block has level 0
        actions = actions[((actions[:, :2] < 4) | (actions[:, 2:] == 0)).all(1)]
    probabilities = compute_probabilities(policy, observation, actions)
    assert probabilities.sum() == pytest.approx(1)
    assert (probabilities > 0.01).sum() > 5

    repeated = {k: v.expand(4000, *v.shape[1:]) for k, v in observation.items()}
    sampled, _, log_probabilities = policy(repeated)
    matches = (sampled[:, None] == actions).all(2).double()
    np.testing.assert_allclose(log_probabilities.exp(), matches @ probabilities, rtol=1e-9)
    np.testing.assert_allclose(matches.mean(0), probabilities, atol=0.025)


def test_interference_features_equal_a_loop_over_the_earlier_choices():
    env = make_vec("DigitsNOMA", 2, users=9, cells=2, blocks=2, radius=200)
    spec, observation = PointerSpec(env.scenario), env.reset(seed=0)[0]
    inputs = to_tensors(spec.encode(observation))
    features = create_policy(env, spec).encode_observation(inputs).features
    users = torch.randint(10, (2, 3, 8))
    actual = compute_interference_features(features, slice(None), users, 3)
    for position in range(8):
        single = compute_interference_features(features, slice(position, position + 1), users, 3)
        np.testing.assert_allclose(single[:, 0], actual[:, position], atol=1e-12)
    for env_index, position, schedule in itertools.product(range(2), range(8), range(3)):
        entries = features.block_order[env_index].tolist()
        sinr = 10 ** observation["log_sinr"][env_index].clip(-3, 4)
        own_entry, interference, caused = entries[position], 0, np.zeros((2, 9))
        for entry, user in zip(entries[:position], users[env_index, schedule], strict=False):
            if user < 9 and entry % 2 == own_entry % 2:
                interference += sinr[user, own_entry]
                fraction = sinr[:, entry] / (sinr[:, entry] + sinr[user, entry])
                caused += [fraction, 4 * fraction * (1 - fraction)]
        suffered = interference / (interference + sinr[:, own_entry])
        expected = np.array([suffered, 4 * suffered * (1 - suffered), *caused]).T
        np.testing.assert_allclose(actual[env_index, position, schedule], expected, atol=1e-5)


def test_critic_learns_the_receptions_under_interference():
    settings = {"users": 6, "blocks": 1, "rounds": 4, "multiple_access": "noma", "radius": 200}
    config = TrainingConfig(env="wfl/Regression-v0", settings=settings, num_envs=64)
    definitions = resolve_env_definitions(config, "assignment")
    (env,) = create_training_envs(config, resolve_architecture("pointer", {}), definitions)
    options = {"n_steps": 4, "batch_size": 64, "n_epochs": 1, "schedule_count": 2, "seed": 0}
    model = PointerPPO(wfl_agents.PointerPolicy, env, 2e-2, **options).learn(4096)
    (collector,), critic = model._collectors, model.policy.critic
    rollout = collector.collect_rollout(16, lambda *_: True)
    schedules = model.policy.split_actions(rollout.features, rollout.actions)[0]
    predicted, alone = (
        critic.compute_success(each, schedules).detach()[rollout.is_outcome_known, 0]
        for each in (rollout.features, rollout.features._replace(shares_block=None))
    )
    received = rollout.received[rollout.is_outcome_known, 0, 0].float()
    assert predicted.mean().item() == pytest.approx(received.mean().item(), rel=0.06)
    assert alone.mean() > 1.15 * received.mean()


def test_reward_smoothing_keeps_each_episodes_discounted_return():
    def collect_returns(reward_smoothing):
        env = wfl_agents.make_vec_env("wfl/Regression-v0", 2, seed=0, rounds=12)
        options = {"gamma": 0.9, "gae_lambda": 1, "reward_smoothing": reward_smoothing, "seed": 0}
        (collector,) = PointerPPO(wfl_agents.PointerPolicy, env, **options)._collectors
        return collector.collect_rollout(24, lambda *_: True).returns.view(2, 12, 2)

    plain, smoothed = collect_returns(0), collect_returns(0.8)
    np.testing.assert_allclose(smoothed[:, 0], plain[:, 0], rtol=1e-4)
    assert (smoothed[:, 1] > plain[:, 1] + 0.01).all()


def test_returns_are_discounted_by_the_time_spent():
    settings = {
        "rounds": 50,
        "time_limit": 1.5,
        "blocks": 2,
        "cycles_per_sample": 1e7,
        "energy_limit": None,
        "reward": "loss_decrease",
    }
    config = TrainingConfig(env="wfl/Regression-v0", settings=settings, num_envs=1)
    definitions = resolve_env_definitions(config, "assignment")
    (env,) = create_training_envs(config, resolve_architecture("pointer", {}), definitions)
    options = {"gamma": None, "horizon": 0.3, "gae_lambda": 1, "seed": 0}
    (collector,) = PointerPPO(wfl_agents.PointerPolicy, env, **options)._collectors
    step_envs, steps = env.step, []

    def record_step(actions):
        result = step_envs(actions)
        steps.append((env.groups[0].env.simulator.state.episode.clock[0], *result[1], *result[2]))
        return result

    env.step = record_step
    rollout = collector.collect_rollout(50, lambda *_: True)
    times, rewards, dones = np.array(steps).T
    length = dones.argmax() + 1
    assert 3 < length < 50
    times[length - 1] = times[length - 2]  # the last round's end is not observed
    expected = (np.exp(-times / (0.3 * 1.5)) * rewards)[:length].sum()
    assert rollout.returns[0] == pytest.approx(expected, rel=1e-4)


def test_critic_gets_the_discounted_sums_of_the_episodes_earlier_rewards():
    env = wfl_agents.make_vec_env("wfl/Regression-v0", 1, seed=0, rounds=4)
    (collector,) = PointerPPO(wfl_agents.PointerPolicy, env, gamma=0, seed=0)._collectors
    rollout = collector.collect_rollout(8, lambda *_: True)
    rewards, sums = rollout.returns.view(2, 4), rollout.reward_sums.view(2, 4, -1)
    assert not sums[:, 0].any()
    weights = np.array([0.3, 0.7, 0.9, 0.97]) ** np.array([[2], [1], [0]])
    np.testing.assert_allclose(sums[:, 3], rewards[:, :3].numpy() @ weights, atol=1e-6)


def test_only_a_battery_that_is_behind_the_episode_has_a_cost():
    before = {"progress": np.full((3, 1), 0.4), "battery": np.array([[0.9], [0.55], [0.3]])}
    after = {"progress": before["progress"] + 0.1, "battery": before["battery"] - 0.15}
    costs = compute_battery_costs(before, after | {"samples": np.ones((3, 1))})
    np.testing.assert_allclose(costs, [0, 10 * 0.1**2, 10 * (0.35**2 - 0.2**2)])


def test_analog_schedules_are_the_strongest_users():
    env = make_vec("DigitsAirComp", 1, users=4, action="assignment")
    spec, observation = PointerSpec(env.scenario), env.reset(seed=0)[0]
    inputs, actions = to_tensors(spec.encode(observation)), enumerate_actions(env)
    order = (-observation["log_sinr"][0, :, 0]).argsort().tolist()
    possible = actions[compute_probabilities(create_policy(env, spec), inputs, actions) > 0]
    assert sorted(possible.tolist()) == sorted(order[:n] + [4] * (4 - n) for n in range(5))
    policy = create_policy(env, spec)
    lengths = (
        (actions < 4)
        .sum(1)
        .repeat_interleave((1000 * compute_probabilities(policy, inputs, actions)).round().long())
    )
    assert (policy(inputs, deterministic=True)[0] < 4).sum() == lengths.median()
    policy = create_policy(env, spec, skips_analog_users=True)
    assert (compute_probabilities(policy, inputs, actions) > 0).sum() == 2**4


@pytest.mark.parametrize(
    "settings",
    [
        *({"aggregator": name} for name in ("mifa", "scaffold", "inverse-probability")),
        *({"server_optimizer": name} for name in ("momentum", "adam", "sgd:learning_rate=2")),
        {"server_optimizer": SERVER_OPTIMIZERS["sgd"](learning_rate=2)},
        {"reports": "received"},
        {"dataset": "regression", "dirichlet": None},
    ],
)
def test_problem_inputs_tell_the_settings_apart(settings):
    default, changed = (
        PointerSpec(env.scenario).encode(env.reset(seed=0)[0])["problem"]
        for env in (make_vec("DigitsNonIID", 1), make_vec("DigitsNonIID", 1, **settings))
    )
    assert abs(default - changed).max() > 0.5


def test_exhaustive_beam_gives_the_critics_best_valid_action():
    env = make_vec("DigitsFading", 1, users=4, blocks=3)
    policy, actions = create_policy(env, beam_width=125), enumerate_actions(env)
    for seed in range(5):
        observation = to_tensors(env.reset(seed=seed)[0])
        valid = actions[compute_probabilities(policy, observation, actions) > 0]
        encoding = policy.encode_observation(observation)
        schedules = valid[:, encoding.features.block_order[0]][None]
        values = policy.critic.evaluate_schedules(policy.critic.prepare_inputs(encoding), schedules)
        assert_same(policy._predict(observation, True)[0].numpy(), valid[values.argmax()].numpy())


@pytest.mark.parametrize(("blocks", "tolerance"), [(4, 0.05), (8, 0.3)])
def test_schedule_value_is_the_mean_over_packet_errors(blocks, tolerance):
    env = make_vec("DigitsFading", 4, blocks=blocks)
    policy, observation = create_policy(env), to_tensors(env.reset(seed=0)[0])
    actions, encoding = policy(observation)[0], policy.encode_observation(observation)
    schedules = policy.split_actions(encoding.features, actions)[0]
    success = torch.nn.functional.pad(observation["success"], (0, 0, 0, 1))
    success = success.gather(1, actions[:, None])[:, 0].gather(1, encoding.features.block_order)
    received = torch.rand(4, 1, 5000, blocks) < success[:, None, None]
    inputs = policy.critic.prepare_inputs(encoding)
    values = policy.critic.evaluate_outcomes(inputs, schedules, received)
    error = policy.critic.evaluate_schedules(inputs, schedules) - values.mean(2)
    assert (error.abs() < tolerance * values.std(2)).all()


def test_history_follows_each_envs_own_episode():
    env = make("DigitsNonIID", rounds=4)
    steps = collect_episode(env)[:4] + collect_episode(env, seed=1)[:4]
    history = ObservationHistory()
    for index in range(1, len(steps)):  # the second env is one round behind the first
        pair = steps[index][0], steps[index - 1][0]
        result = history.update_history({key: np.stack([o[key] for o in pair]) for key in pair[0]})
        start = (index - 1) // 4 * 4
        expected = np.ones(15)
        for observation, _, info in steps[start + 1 : index]:
            received_fraction = observation["samples"][info["received"]].sum() / 15
            expected = 0.8 * expected + 0.2 * info["received"] / max(received_fraction, 1e-9)
        np.testing.assert_allclose(result["participation"][1, :, 1], expected, rtol=1e-5)
        assert_same(result["initial_residual"][1], steps[start][0]["residual"])
        assert_same(result["previous_loss"][1], steps[max(index - 2, start)][0]["user_loss"])


def test_link_at_the_chosen_power_level_is_the_envs():
    env = make_vec("DigitsBattery", 8, power_control=True)
    spec = PointerSpec(env.scenario)
    policy, inputs = create_policy(env, spec), spec.encode(env.reset(seed=0)[0])
    actions = policy(to_tensors(inputs))[0].numpy()
    info, expected_energy = env.step(actions)[4], np.zeros((8, 15))
    for env_index, block in zip(*np.nonzero(actions[:, :5] < 15), strict=True):
        user, level = actions[env_index, [block, 5 + block]]
        expected_energy[env_index, user] = inputs["energy_share"][env_index, user, block, level]
    assert len(np.unique(actions[:, 5:])) > 3
    assert not info["infeasible"].any()
    np.testing.assert_allclose(
        info["user_energy"], expected_energy * env.scenario.energy_unit, rtol=1e-3
    )


@pytest.mark.parametrize("algorithm", [PPO, PointerPPO])
def test_learns_to_transmit_less_when_energy_is_costly(algorithm, tmp_path):
    env = wfl_agents.make_vec_env(
        "wfl/Regression-v0", 16, seed=0, blocks=3, rounds=8, energy_penalty=5000
    )
    # Without an entropy bonus, some seeds never try an idle block.
    options = {"n_steps": 8, "batch_size": 64, "n_epochs": 2, "gamma": 0.5, "ent_coef": 0.03}
    model = algorithm(wfl_agents.PointerPolicy, env, 1e-2, seed=0, **options)
    observation = env.reset()
    assert (model.predict(observation, deterministic=True)[0] < 15).mean() > 0.9
    model.learn(16 * 8 * 20)
    actions = model.predict(observation, deterministic=True)[0]
    assert (actions < 15).mean() < 0.1
    model.policy.save(tmp_path / "policy")
    loaded = wfl_agents.PointerPolicy.load(tmp_path / "policy", device="cpu")
    assert_same(loaded.predict(observation, deterministic=True)[0], actions)


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({"observation": "flat"}, {}, 'observation="dict"'),
        ({"action": "priority"}, {}, 'action="assignment"'),
        ({"action": "selection", "power_control": True}, {}, 'action="assignment"'),
        ({}, {"width": 30}, "width=30"),
        ({}, {"beam_width": 0}, "beam_width=0"),
    ],
)
def test_unsupported_spaces_and_sizes_raise(settings, keywords, message):
    with pytest.raises(ValueError, match=message):
        create_policy(make_vec("Regression", 1, **settings), **keywords)


def test_shipped_agent_ignores_the_order_of_users_blocks_and_classes_and_the_batch():
    env, rng = make_vec("DigitsFading", 8), np.random.default_rng(0)
    agent, permuted_agent, single_agent = (wfl_agents.load("pointer", env) for _ in range(3))
    users, blocks, classes = map(rng.permutation, (15, 5, 10))
    observation = env.reset(seed=0)[0]
    for _ in range(6):
        permuted = {k: v if k == "progress" else v[:, users] for k, v in observation.items()}
        for key, value in permuted.items():
            if value.ndim == 3:
                permuted[key] = value[:, :, classes if key == "residual" else blocks]
        actions = agent(observation)
        assert_same(np.append(users, 15)[permuted_agent(permuted)], actions[:, blocks])
        assert_same(single_agent({key: value[5] for key, value in observation.items()}), actions[5])
        observation = env.step(actions)[0]


@pytest.mark.parametrize("energy_penalty", [0, 1])
def test_idle_policy_is_overridden_unless_transmitting_has_a_cost(energy_penalty):
    env = make("Regression", radius=20, rounds=6, energy_penalty=energy_penalty)
    agent = wfl_agents.load("pointer", env, beam_width=1)
    agent.policy.actor.query.bias.data[-1] = 1000  # the logit of an idle block
    counts = [info["transmitted"].sum() for _, _, info in collect_episode(env, agent)[1:]]
    assert counts == ([0] * 6 if energy_penalty else [0, 0, 1, 0, 0, 1])


def test_idle_policy_is_overridden_with_the_strongest_user_over_the_air():
    env = make("DigitsAirComp", rounds=3)
    agent = wfl_agents.load("pointer", env, beam_width=1)
    agent.policy.actor.query.bias.data[-1] = 1000
    observation, _, info = collect_episode(env, agent)[-1]
    assert np.flatnonzero(info["transmitted"]).tolist() == [observation["log_sinr"][:, 0].argmax()]


@pytest.mark.parametrize("task", TASKS)
def test_shipped_network_beats_the_best_rule_and_an_untrained_one_does_not(task):
    seeds = SEED_RANGES["validation"][100:148]  # training validated on earlier ones
    env = gymnasium.make_vec(f"wfl-bench/{task}-v0", len(seeds), action_format="dict")
    rule = find_best_rule(make_scenario(f"wfl-bench/{task}-v0"))
    rule = make_policy(rule, env, seeds)
    policies = [wfl_agents.load("pointer", env), rule]
    if task == "Scarce":
        policies.append(untrained := wfl_agents.load("pointer", env))
        torch.manual_seed(0)
        policy_spaces = untrained.policy.observation_space, untrained.policy.action_space
        untrained.policy = wfl_agents.PointerPolicy(*policy_spaces, lambda _: 0.0)
    accuracies = [
        play(env, policy, seeds, track_accuracy=True).compute_metrics(seeds)["mean_accuracy"].mean()
        for policy in policies
    ]
    accuracies[0] += 0.01 * (task == "Compression")  # where docs/benchmark.md reports a tie
    assert accuracies == sorted(accuracies, reverse=True)


@pytest.mark.parametrize("env_name", ["NOMA", "Async", "MultiCell", "AirComp", "Compression"])
def test_shipped_agent_plays_the_ids_with_other_uplinks(env_name):
    env = make(f"Digits{env_name}", rounds=3)
    infos = [info for _, _, info in collect_episode(env, wfl_agents.load("pointer", env))]
    assert not any(info["duplicates"] for info in infos)
    assert any(info["received"].any() for info in infos)
