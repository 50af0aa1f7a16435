"""The code of `device="cuda"` against the CPU's, on a simulated GPU and on a real one."""

import numpy as np
import pytest
import torch
from torch import nn

from simulated_gpu import record_synchronizations
from support import assert_same, make_vec
from training_support import NEEDS_GPU, SEVERAL_STEPS, build_with_layer
from wfl_gym import Control, ServerOptimizer
from wfl_gym.learning.trainers import minibatches
from wfl_gym.learning.trainers.pytorch import batching
from wfl_gym.registration import SCENARIOS
from wfl_gym.utils import backend


class LearnedStep(ServerOptimizer):
    controls = {"step_size": Control(low=0.5, high=2.0, default=1.0)}  # noqa: RUF012

    def create_state(self):
        return {}

    def apply_update(self, parameters, delta):
        return parameters + self.get_control("step_size") * delta


def build_with_batch_norm():
    return build_with_layer(nn.BatchNorm1d(9))


NAMES = [name.partition("-v")[0] for name in SCENARIOS]
MNIST_SETTINGS = {"total_samples": 100}  # within `small_mnist`
SIGN_FLIP = {"corrupted_fraction": 0.3, "corruption": "sign-flip"}
# name: (id, settings), for every component and setting that computes on the parameters' backend
COMPONENT_CASES = {
    **{
        name: ("DigitsNonIID", {"aggregator": name, "local_epochs": 1, "batch_size": 60})
        for name in ("fednova", "scaffold")
    },
    **{
        name: ("DigitsNonIID", {"aggregator": name})
        for name in ("fedavg", "inverse-probability", "mifa", "fedstale")
    },
    **{
        name: ("DigitsNonIID", {"server_optimizer": name})
        for name in ("momentum", "adam:bias_correction=true", "yogi", "adagrad")
    },
    "qsgd": ("DigitsCompression", {"compressor": "qsgd"}),
    "top-k": ("DigitsCompression", {}),
    "asynchronous": ("DigitsAsync", {"timing": "asynchronous", "aggregator": "fednova"}),
    "fedasync": ("DigitsAsync", {"timing": "fedasync"}),
    "fedbuff": ("DigitsAsync", {"timing": "fedbuff:buffer_size=2"}),
    "over-the-air": ("DigitsAirComp", {}),
    "fdma": ("DigitsNonIID", {"multiple_access": "fdma", "action": "selection"}),
    "update_norm": ("DigitsNonIID", {"extra_observations": ["update_norm", "label_counts"]}),
    "server control": ("DigitsNonIID", {"server_optimizer": LearnedStep}),
    "local_steps control": ("DigitsNonIID", SEVERAL_STEPS | {"controls": ["local_steps"]}),
    "test_every_round": ("DigitsNonIID", {"test_every_round": True}),
    "median": ("DigitsNonIID", {"aggregator": "median", "personalization": "ditto"}),
    "feddf": ("DigitsNonIID", {"aggregator": "feddf:epochs=1"} | SIGN_FLIP),
    "pfedme": ("DigitsNonIID", {"personalization": "pfedme:inner_steps=2", "local_steps": 2}),
    "edge_rounds": ("DigitsHierarchical", {"edge_rounds": 2, "corrupted_fraction": 0.3}),
}
# Each downloads more than the losses: norms, a user's result to validate, or test scores.
EXTRA_SYNCHRONIZATION_COUNTS = {"update_norm": 1, "server control": 2, "test_every_round": 1}
EXTRA_SYNCHRONIZATION_COUNTS["edge_rounds"] = 1  # whether the cloud's model has changed


def run_vector_env(name, num_envs=3, seed=0, round_count=4, **settings):
    """The env after random actions, and each step's (observation, info). Its rounds end once."""
    env = make_vec(name, num_envs, rounds=round_count, **settings)
    env.action_space.seed(0)
    steps = [env.reset(seed=seed)]
    for _ in range(round_count):
        observation, *_, info = env.step(env.action_space.sample())
        steps.append((observation, info))
    return env, steps


def assert_steps_close(actual, expected, tolerance=1e-4):
    """Radio results are equal, and learning results are equal to `tolerance`."""
    for (observation, info), (expected_observation, expected_info) in zip(
        actual, expected, strict=True
    ):
        for key in info.keys() & {"received", "energy", "delay"}:
            np.testing.assert_array_equal(info[key], expected_info[key], key)
        for key in info.keys() & {"loss", "test_loss"}:
            np.testing.assert_allclose(info[key], expected_info[key], tolerance, err_msg=key)
        for key, array in observation.items():
            np.testing.assert_allclose(array, expected_observation[key], 10 * tolerance, tolerance)


def record_step_synchronizations(env):
    env.reset(seed=0)
    with record_synchronizations() as locations:
        env.step(env.action_space.sample())
    return locations


@pytest.mark.parametrize(
    ("operation", "expected_count"),
    [
        (lambda x: (x * torch.tensor(2.0) + 1).sum(), 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True) + x, 0),
        (lambda x: torch.ones(3).to(x.device) + x, 1),
        (lambda x: torch.as_tensor(np.ones(3), device=x.device), 1),
        (lambda x: x.copy_(torch.zeros(3)), 1),
        (lambda x: [bool(value > 0) for value in x], 3),
        (lambda x: x[x > 0], 1),
        (lambda x: x[np.array([0, 2])], 1),
        (lambda x: x.numpy(force=True), 1),
        (lambda x: x.cpu() + torch.ones(3), 1),
    ],
)
def test_synchronizations_are_recorded(operation, expected_count, use_gpu):
    with use_gpu():
        tensor = torch.ones(3, device="cuda")
        with record_synchronizations() as locations:
            operation(tensor)
    assert len(locations) == expected_count


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.ones(3),
        lambda x: x * np.ones(3),
        lambda x: torch.cat([x, torch.from_numpy(np.ones(3))]),
        lambda x: torch.arange(3)[x.long()],
    ],
)
def test_mixed_devices_are_rejected(operation, use_gpu):
    errors = AssertionError, RuntimeError, TypeError
    with pytest.raises(errors, match="device"), use_gpu():
        operation(torch.ones(3, device="cuda"))


@pytest.mark.usefixtures("small_mnist")
@pytest.mark.parametrize("name", NAMES)
def test_id_has_same_cell_data_model_and_packet_errors(name, use_gpu):
    settings = {"num_envs": 2, "round_count": 2} | (MNIST_SETTINGS if "MNIST" in name else {})
    cpu_env, cpu_steps = run_vector_env(name, **settings)
    cpu_env.reset(seed=7)
    with use_gpu():
        env, steps = run_vector_env(name, device="cuda", **settings)
        assert env.simulator.state.model.parameters.device.type == "cuda"
        env.reset(seed=7)
        weights = env.simulator.engine.weights(1)
    assert_steps_close(steps, cpu_steps)
    assert_same(weights, cpu_env.simulator.engine.weights(1))


@pytest.mark.parametrize("case", COMPONENT_CASES)
def test_component_matches_numpy_backend(case, use_gpu):
    name, settings = COMPONENT_CASES[case]

    def run_episodes(device):
        env, steps = run_vector_env(name, device=device, **settings)
        assert (steps[-1][1]["loss"] != steps[0][1]["loss"]).all()
        # A partial reset, and a round without packets between two with them
        actions = env.action_space.sample()
        idle = np.zeros_like(actions)
        if env.scenario.action == "assignment":
            idle[:, : env.scenario.resource_count] = env.scenario.users
        env.reset(seed=5)
        env.reset(seed=9, options={"reset_mask": np.array([False, True, False])})
        return env, steps + [env.step(action)[::4] for action in (actions, idle, actions)]

    with use_gpu():
        env, steps = run_episodes("cuda")
        locations = record_step_synchronizations(env)
    assert_steps_close(steps, run_episodes("cpu")[1])
    assert len(locations) == 1 + EXTRA_SYNCHRONIZATION_COUNTS.get(case, 0), locations


def test_time_limit_keeps_model_of_cut_round(use_gpu):
    settings = {"aggregator": "mifa", "time_limit": 0.2, "round_count": 8}
    with use_gpu():
        steps = run_vector_env("DigitsNonIID", device="cuda", **settings)[1]
    assert_steps_close(steps, run_vector_env("DigitsNonIID", **settings)[1])
    assert any("test_loss" in info for _, info in steps[:-1])  # an episode ended early


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SEVERAL_STEPS,
        {"model": build_with_batch_norm, "local_steps": 2},
        {"compressor": "qsgd"},
        {"compressor": "top-k"},
        {"multiple_access": "over-the-air"},
    ],
)
def test_loops_over_chunks_and_local_steps_do_not_synchronize(settings, use_gpu, monkeypatch):
    settings = settings | {"num_envs": 2, "round_count": 2, "total_samples": 150}
    expected = run_vector_env("DigitsNonIID", **settings)[1]
    monkeypatch.setitem(batching.MEMORY_BUDGETS, "cuda", 2**16)
    monkeypatch.setattr(minibatches, "_BLOCK_SIZE", 10)
    monkeypatch.setattr(backend, "_GPU_CHUNK_SIZE", 1)
    with use_gpu():
        env, steps = run_vector_env("DigitsNonIID", device="cuda", **settings)
        locations = record_step_synchronizations(env)
    assert_steps_close(steps, expected)
    assert len(locations) == 1, locations


@NEEDS_GPU
@pytest.mark.parametrize("settings", [{}, SEVERAL_STEPS, {"model": "cnn"}, {"aggregator": "mifa"}])
def test_gpu_repeats_exactly_and_agrees_with_cpu(settings):
    cpu_steps, steps, repeated_steps = (
        run_vector_env("DigitsNonIID", 8, round_count=20, device=device, **settings)[1]
        for device in ("cpu", "cuda", "cuda")
    )
    assert_same(steps, repeated_steps)
    assert_steps_close(steps, cpu_steps)
    assert not torch.backends.cudnn.deterministic


@NEEDS_GPU
@pytest.mark.parametrize("settings", [{}, {"hidden": (9, 7)}, SEVERAL_STEPS])
def test_gpu_profiler_shows_one_transfer_each_way(settings):
    env, _ = run_vector_env("DigitsNonIID", 64, device="cuda", **settings)
    env.reset(seed=0)
    with torch.profiler.profile() as profiler:
        env.step(env.action_space.sample())
    names = [event.name for event in profiler.events()]
    assert [sum(kind in name for name in names) for kind in ("HtoD", "DtoH")] == [1, 1]
