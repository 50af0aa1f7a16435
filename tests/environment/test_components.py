"""Users' own components."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

import wfl_gym
from support import ROOT, assert_same, collect_episode, make, make_vec
from wfl_agents import make_vec_env
from wfl_gym.core.builder import COMPONENT_SETTINGS
from wfl_gym.episodes import play

EXAMPLES = {
    "aggregator": f"{ROOT}/examples/unbiased_aggregator.py:UnbiasedAverage",
    "compressor": f"{ROOT}/examples/sign_compressor.py:SignCompressor",
    "channel_effects": f"{ROOT}/examples/blockage_channel.py:Blockage:loss_db=30,onset=0.3",
    "reward": f"{ROOT}/examples/fairness_reward.py:FairReward",
}


class UniformAverage(wfl_gym.Aggregator):
    def aggregate_updates(self, updates, uplink):
        received = uplink.received
        return updates.compute_weighted_sum(
            received / np.maximum(received.sum(1, keepdims=True), 1)
        )


class SparseReward(wfl_gym.RewardFunction):
    def compute_reward(self, transition):
        return transition.previous_loss - transition.loss - 0.01 * transition.uplink.received.sum(1)


class WallLoss(wfl_gym.ChannelEffect):
    def update_channel(self, channel, rng):
        channel.gain *= 0.25


class AttributeMomentum(wfl_gym.ServerOptimizer):
    def apply_update(self, parameters, delta):
        self.velocity = 0.5 * getattr(self, "velocity", 0) + delta
        return parameters + self.velocity


class StateMomentum(wfl_gym.ServerOptimizer):
    def create_state(self):
        return {"velocity": self.create_zeros(self.parameter_count)}

    def apply_update(self, parameters, delta):
        self.state.velocity = 0.5 * self.state.velocity + delta
        return parameters + self.state.velocity


class RandomValues(wfl_gym.ExtraObservation):
    def compute_observation(self, state, trainer):
        size = self.num_envs, self.scenario.users
        return self.rng.normal(1, 2, size) + self.rng.poisson(3, size=size) + self.rng.random(size)


class FreeSpace(wfl_gym.PathLoss):
    def compute_gain(self, distance, position):
        return 0.25 / distance**2


def test_documented_signatures_compute_expected_values():
    settings = {"samples": 20, "rounds": 4}
    plain = collect_episode(make("Digits", **settings))
    custom = collect_episode(
        make("Digits", aggregator=UniformAverage, reward=SparseReward(), **settings)
    )
    for (_, reward, info), (_, sparse_reward, custom_info) in zip(plain, custom, strict=True):
        assert custom_info["loss"] == pytest.approx(info["loss"])  # the K_i are equal
        assert sparse_reward == pytest.approx(reward - 0.01 * info["received"].sum(), abs=1e-6)
    for change in ({"channel_effects": [WallLoss]}, {"path_loss": FreeSpace}):
        for observation, _, _ in collect_episode(make("Digits", **settings, **change)):
            expected = plain[0][0]["log_sinr"] + np.log10(0.25)
            np.testing.assert_allclose(observation["log_sinr"], expected, atol=1e-5)


def test_attribute_state_equals_declared_state_in_every_episode():
    attribute_env, state_env = (
        make_vec("Digits", 3, rounds=3, server_optimizer=optimizer)
        for optimizer in (AttributeMomentum, StateMomentum)
    )
    assert attribute_env.simulator.blueprint.runs_per_env
    assert not state_env.simulator.blueprint.runs_per_env
    actions = np.tile(np.arange(9), (3, 1))
    first, second, expected = (
        play(env, lambda _: actions, range(3)).loss
        for env in (attribute_env, attribute_env, state_env)
    )
    assert_same(first, expected)
    assert_same(second, expected)


def test_attribute_beside_declared_state_starts_afresh_in_each_env_and_episode():
    class CallCount(wfl_gym.RewardFunction):
        def __init__(self, calls):
            self.calls = calls

        def create_state(self):
            return {}

        def compute_reward(self, transition):
            self.calls[0] += 1
            return np.full(self.num_envs, self.calls[0])

    env = make_vec("Regression", 2, reward=CallCount([0]))
    for _ in range(2):
        env.reset(seed=0)
        assert env.step(env.action_space.sample())[1].tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"read-only.*create_state"):
        collect_episode(make("Regression", reward=CallCount(np.zeros(1))))


@pytest.mark.parametrize(
    "name", ["scenario", "state", "rng", "episode", "schedule", "num_envs", "xp", "controls"]
)
def test_components_own_attribute_is_never_overwritten(name):
    class Owner(wfl_gym.ChannelEffect):
        def __init__(self):
            setattr(self, name, 0.25)

        def update_channel(self, channel, rng):
            channel.gain *= getattr(self, name)

    actual, expected = (
        make("Regression", channel_effects=effect, rounds=2) for effect in (Owner, WallLoss)
    )
    assert_same(collect_episode(actual), collect_episode(expected))


@pytest.mark.parametrize(
    ("setting", "name"),
    [(setting, name) for setting, (_, builtins) in COMPONENT_SETTINGS.items() for name in builtins],
)
def test_users_subclass_of_each_builtin_component_equals_it(setting, name):
    settings = {"rounds": 3, "hidden": 2, "local_steps": 2, "cycles_per_sample": 100}
    if setting in ("bandwidth_allocator", "controls"):
        settings["multiple_access"] = "fdma"
    if setting == "path_loss":
        settings |= {"interference": 0, "downlink_interference": 0, "speed": 3}
    if setting == "corruption":
        settings["corrupted_fraction"] = 0.5
    subclass = type("Subclass", (COMPONENT_SETTINGS[setting][1][name],), {})
    expected, actual = (
        make("DigitsNonIID", **settings, **{setting: value}) for value in (name, subclass)
    )
    assert actual.action_space == expected.action_space
    assert_same(collect_episode(actual), collect_episode(expected))


class TwoAttempts(wfl_gym.Retransmission):
    def compute_error_rates(self, compute_combined):
        return np.stack([compute_combined(1), compute_combined(1) ** 2], axis=-1)


class NoReception(wfl_gym.MultipleAccess):
    def transmit_updates(self, schedule, radio, uplink):
        super().transmit_updates(schedule, radio, uplink)
        uplink.received[:] = False


class DropUpdates(wfl_gym.Timing):
    def collect_updates(self, updates, uplink):
        return updates.replace_deltas(0 * updates.compute_deltas())


def test_users_retransmission_multiple_access_and_timing():
    actual, expected = (
        collect_episode(make("Digits", rounds=3, retransmission=value))
        for value in (TwoAttempts, "arq:max_attempts=2")
    )
    assert_same([info for *_, info in actual], [info for *_, info in expected])
    for settings in ({"multiple_access": NoReception}, {"timing": DropUpdates}):
        infos = [info for *_, info in collect_episode(make("Digits", rounds=3, **settings))]
        assert infos[-1]["energy"] > 0
        assert infos[-1]["loss"] == infos[0]["loss"]


@pytest.mark.parametrize("settings", [EXAMPLES, {"extra_observations": [RandomValues]}])
def test_components_agree_across_interfaces_and_copies(settings):
    settings = settings | {"rounds": 3}
    single = make("DigitsNonIID", **settings)
    vector = make_vec("DigitsNonIID", 3, threads=2, **settings)
    adapter = make_vec_env("wfl/DigitsNonIID-v0", 3, **settings)
    adapter.seed(0)
    assert_same(adapter.reset(), vector.reset(seed=0)[0])
    single.reset(seed=2)
    actions = np.tile(np.arange(5), (3, 1))
    for _ in range(2):
        clones = copy.deepcopy(vector), pickle.loads(pickle.dumps(vector))
        batch, (observation, reward, *_) = vector.step(actions), single.step(actions[2])
        for clone in clones:
            assert_same(clone.step(actions), batch)
        assert_same(adapter.step(actions)[0], batch[0])
        assert_same(({k: v[2] for k, v in batch[0].items()}, batch[1][2]), (observation, reward))


def test_rng_draws_differ_by_round_and_have_stated_moments():
    env = make_vec("Regression", 100, extra_observations=RandomValues)
    first = env.reset(seed=0)[0]["random_values"]
    second = env.step(env.action_space.sample())[0]["random_values"]
    assert (first.mean(), first.var()) == pytest.approx((4.5, 4 + 3 + 1 / 12), rel=0.08)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.08


def test_users_object_is_not_modified():
    optimizer = AttributeMomentum()
    collect_episode(make("Regression", rounds=2, server_optimizer=optimizer))
    assert not hasattr(optimizer, "velocity")


def define_component(base, function):
    return type("Faulty", (base,), {base.method_name: lambda self, *args: function(self, *args)})


@pytest.mark.parametrize(
    ("setting", "base", "function", "message"),
    [
        ("aggregator", "Aggregator", lambda s, u, _: u.parameters[0], r"shape \(61,\); expected"),
        ("aggregator", "Aggregator", lambda s, u, _: u.parameters * np.nan, "NaN"),
        ("aggregator", "Aggregator", lambda *_: None, "returned None"),
        ("server_optimizer", "ServerOptimizer", lambda s, p, d: p * np.nan, "NaN"),
        ("server_optimizer", "ServerOptimizer", lambda s, p, d: p[:, 1:], "shape"),
        ("compressor", "Compressor", lambda s, u: u.compute_deltas(), "returned ndarray"),
        (
            "compressor",
            "Compressor",
            lambda s, u: u.replace_deltas(u.compute_deltas() * np.nan),
            "NaN",
        ),
        ("compressor", "Compressor", lambda s, u: u.replace_deltas(u.parameters), "shape"),
        ("reward", "RewardFunction", lambda s, t: 1.0, r"shape \(\); expected \(num_envs,\)"),
        ("reward", "RewardFunction", lambda s, t: t.loss * np.nan, "NaN"),
        ("channel_effects", "ChannelEffect", lambda s, c, _: c.gain.fill(np.nan), "channel.gain"),
        ("channel_effects", "ChannelEffect", lambda s, c, _: c.gain.fill(-3), "not dB"),
        ("channel_effects", "ChannelEffect", lambda s, c, r: r.random(15), "env axis"),
        ("extra_observations", "ExtraObservation", lambda *_: np.zeros((1, 2)), "shape"),
        ("path_loss", "PathLoss", lambda s, distance, _: -distance, "not dB"),
    ],
)
def test_invalid_result_names_component(setting, base, function, message):
    component = define_component(getattr(wfl_gym, base), function)
    with pytest.raises(ValueError, match=f"{setting}.*Faulty.*{message}"):
        collect_episode(make("Regression", rounds=2, **{setting: component}))


def test_divergence_is_not_blamed_on_components():
    components = {"aggregator": UniformAverage, "server_optimizer": StateMomentum}
    steps = collect_episode(make("Regression", learning_rate=1e30, local_steps=5, **components))
    assert steps[-1][2]["diverged"]


def test_undeclared_attribute_of_batched_component_raises():
    class Counting(wfl_gym.ServerOptimizer):
        def create_state(self):
            return {}

        def apply_update(self, parameters, delta):
            self.call_count = 1

    with pytest.raises(AttributeError, match=r"self\.call_count.*create_state"):
        collect_episode(make("Regression", server_optimizer=Counting))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": "fedavq"}, "unknown aggregator 'fedavq'; did you mean 'fedavg'"),
        ({"aggregator": WallLoss}, "subclass of wfl_gym.Aggregator"),
        ({"aggregator": None}, "subclass of wfl_gym.Aggregator"),
        ({"server_optimizer": "adam:beta=1"}, "did you mean 'beta"),
        ({"reward": EXAMPLES["reward"] + ":wait=1"}, "unexpected keyword argument 'wait'"),
        ({"channel_effects": ["missing.py:Effect"]}, "no such file"),
        ({"extra_observations": ["update_norm"] * 2}, "occurs twice"),
    ],
)
def test_invalid_spec_names_cause(settings, message):
    with pytest.raises((ValueError, OSError), match=message):
        make("Regression", **settings)


def test_play_applies_wrappers():
    env, actions = make_vec("Regression", 2, rounds=5), np.tile(np.arange(9), (2, 1))
    doubled = gymnasium.wrappers.vector.TransformReward(env, lambda reward: 2 * reward)
    expected, actual = (play(each, lambda _: actions, [4, 7]) for each in (env, doubled))
    assert_same(actual.episode_return, 2 * expected.episode_return)


@pytest.mark.parametrize("optimizer", [AttributeMomentum, StateMomentum])
def test_preview_predicts_loss_and_changes_nothing(optimizer):
    env = make("Digits", server_optimizer=optimizer)
    env.reset(seed=0)
    env.step(np.arange(9))
    expected = copy.deepcopy(env).step(np.arange(9))
    action = env.action_layout.decode_actions(np.arange(9))
    losses = env.simulator.preview_losses(0, action, [np.zeros(15, bool), expected[4]["received"]])
    assert losses[0] != losses[1] == expected[4]["loss"]
    assert_same(env.step(np.arange(9)), expected)
