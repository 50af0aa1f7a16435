"""The trainers' contract: every path equals per-user PyTorch training and weighted averaging."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from support import ROOT, assert_same, collect_episode, make, make_vec
from training_support import (
    DEVICES,
    SEVERAL_STEPS,
    assert_rounds_match_reference,
    build_dense,
    build_with_layer,
    create_sparse_data,
    get_tensors,
    load_weights,
    train_reference_user,
)
from wfl_gym.learning.trainers import minibatches
from wfl_gym.learning.trainers.builtin.trainer import MEMORY_LIMIT_NAME, BuiltinTrainer
from wfl_gym.learning.trainers.pytorch import batching, probing
from wfl_gym.utils.backend import to_numpy
from wfl_gym.utils.limits import LIMITS


def build_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5, 2, 2), nn.Tanh(), nn.Conv2d(8, 16, 3, 2, 1), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


def build_pooled_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 10)),
    )


def build_with_batch_norm(**options):
    return build_with_layer(nn.BatchNorm1d(9, **options))


def build_with_spatial_batch_norm():
    layer = nn.BatchNorm1d(3, affine=False)
    return build_with_layer(nn.Sequential(nn.Unflatten(1, (3, 3)), layer, nn.Flatten()))


EPOCHS = {"local_epochs": 2, "batch_size": 64, "momentum": 0.5, "learning_rate_decay": 0.8}
LOCAL_TRAINING = {
    "one step": {"learning_rate_decay": 0.9, "momentum": 0.5},
    "full steps": {"local_steps": 2},
    "one minibatch": {"batch_size": 50, "quantity_skew": 5},
    "several steps": SEVERAL_STEPS,
    "epochs": EPOCHS,
    "weight decay": {"weight_decay": 0.1},
}
# name: (settings, the same model), for each way in which a model can be trained
PATHS = {
    "built-in": ({"hidden": 37}, build_dense(64, 37, 10)),
    "built-in, three layers": (
        {"hidden": (70, 9, 33), "activation": "relu", "learning_rate": 0.2},
        build_dense(64, 70, 9, 33, 10, activation=nn.ReLU),
    ),
    "batched": (
        {"hidden": (9, 7), "activation": "gelu"},
        build_dense(64, 9, 7, 10, activation=nn.GELU),
    ),
    "batch norm": ({"model": build_with_batch_norm, "learning_rate": 0.1}, build_with_batch_norm()),
    "one by one": (
        {"model": build_with_spatial_batch_norm, "learning_rate": 0.1},
        build_with_spatial_batch_norm(),
    ),
}
CASES = {
    f"{path}, {training}": ("DigitsNonIID", settings | options, model)
    for path, (settings, model) in PATHS.items()
    for training, options in LOCAL_TRAINING.items()
} | {
    "digits": ("Digits", {}, build_dense(64, 50, 10)),
    "regression": ("Regression", {}, build_dense(1, 20, 1)),
    "regression, several steps": ("Regression", SEVERAL_STEPS, build_dense(1, 20, 1)),
    "regression, relu": (
        "Regression",
        {"activation": "relu"},
        build_dense(1, 20, 1, activation=nn.ReLU),
    ),
    "regression, two layers": ("Regression", {"hidden": (1, 5)}, build_dense(1, 1, 5, 1)),
    "sigmoid": (
        "Digits",
        {"hidden": (20, 7), "activation": "sigmoid"},
        build_dense(64, 20, 7, 10, activation=nn.Sigmoid),
    ),
    "softmax": ("Digits", {"model": "linear"}, build_dense(64, 10)),
    "linear": ("Linear", {"learning_rate": 0.2}, build_dense(1, 1)),
    "popularity": ("Popularity", SEVERAL_STEPS, build_dense(60, 20)),
    "35 classes": (
        "Regression",
        {"dataset": create_sparse_data(35), "hidden": 100, "packet_bits": 976},
        build_dense(83, 100, 35),
    ),
    "3 targets": (
        "Regression",
        {"dataset": create_sparse_data(0), "hidden": 3},
        build_dense(83, 3, 3),
    ),
    "cnn": ("Digits", {"model": "cnn"}, build_cnn()),
    "cnn, several steps": ("DigitsNonIID", SEVERAL_STEPS | {"model": "cnn"}, build_cnn()),
    "pooled cnn": ("Digits", {"model": build_pooled_cnn}, build_pooled_cnn()),
    "own regression": ("Regression", {"model": lambda: build_dense(1, 4, 1)}, build_dense(1, 4, 1)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_round_is_per_user_training_and_fedavg(case, device):
    name, settings, model = CASES[case]
    assert_rounds_match_reference(name, settings | {"device": device}, model)


@pytest.mark.parametrize(
    ("settings", "is_builtin"),
    [
        ({"activation": "relu"}, True),
        ({"activation": "sigmoid", "hidden": (64, 32)}, True),
        ({"activation": "gelu", "model": "linear"}, True),
        ({"activation": "gelu"}, False),
        ({"hidden": (400, 400), "packet_bits": 976}, False),
    ],
)
def test_trainer_selection(settings, is_builtin):
    assert isinstance(make("Regression", **settings).simulator.engine, BuiltinTrainer) == is_builtin


def test_torch_fallback_above_memory_limit_has_same_initial_weights(monkeypatch):
    builtin_env = make("Digits", hidden=(9, 7))
    monkeypatch.setitem(LIMITS, MEMORY_LIMIT_NAME, 10_000)
    torch_env = make("Digits", hidden=(9, 7))
    assert not isinstance(torch_env.simulator.engine, BuiltinTrainer)
    for env in (builtin_env, torch_env):
        env.reset(seed=0)
    assert_same(builtin_env.simulator.engine.weights(), torch_env.simulator.engine.weights())


@pytest.mark.parametrize("case", ["batched, one step", "batched, epochs", "batch norm, one step"])
def test_results_do_not_depend_on_memory_budget(case, monkeypatch):
    monkeypatch.setitem(batching.MEMORY_BUDGETS, "cpu", 2**15)
    monkeypatch.setattr(minibatches, "_BLOCK_SIZE", 200)
    assert_rounds_match_reference(*CASES[case], round_count=2)


@pytest.mark.parametrize("case", ["cnn", "cnn, several steps"])
def test_vectorized_convolutions_match_reference(case, monkeypatch):
    """A GPU runs convolutions under `vmap`, which a CPU does not choose."""
    monkeypatch.setattr(probing, "_list_options", lambda _: [(True, False)])
    name, settings, model = CASES[case]
    assert make(name, **settings).simulator.engine.training.is_vectorized
    assert_rounds_match_reference(name, settings, model, round_count=2)


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}], ids=str)
def test_batch_norm_options_match_reference(options):
    settings = {"model": lambda: build_with_batch_norm(**options), "learning_rate": 0.1}
    assert make("Digits", **settings).simulator.engine.is_batched
    assert_rounds_match_reference("Digits", settings, settings["model"](), round_count=2)


def test_dropout_has_each_users_own_stream():
    def build_model():
        return build_with_layer(nn.Dropout(0.5)).double()

    assert_rounds_match_reference("Digits", SEVERAL_STEPS | {"model": build_model}, build_model())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_correction", [False, True])
@pytest.mark.parametrize("training", ["one step", "epochs"])
@pytest.mark.parametrize("path", PATHS)
def test_updates_match_per_user_autograd(path, training, has_correction, device):
    settings, model = PATHS[path]
    env = make_vec("Digits", 3, device=device, **settings | LOCAL_TRAINING[training])
    env.reset(seed=0)
    trainer, generator = env.simulator.engine, np.random.default_rng(0)
    mask = np.zeros((3, 15), bool)
    mask[0, [0, 4]] = mask[2, [1, 13]] = True
    corrections = generator.normal(0, 0.05 * has_correction, (4, trainer.parameter_count))
    expected = np.zeros((*mask.shape, trainer.parameter_count))
    for env_index, user, correction in zip(*mask.nonzero(), corrections, strict=True):
        start = load_weights(copy.deepcopy(model), trainer.weights(env_index))
        local = train_reference_user(env, env_index, start, user, 0, torch.tensor(correction))
        new, old = (nn.utils.parameters_to_vector(m.parameters()) for m in (local, start))
        expected[env_index, user] = (new - old).detach()

    arguments = mask, trainer.backend.to_device(corrections) if has_correction else None
    deltas = trainer.train_clients(*arguments).compute_deltas()
    np.testing.assert_allclose(to_numpy(deltas), expected, atol=1e-5)
    coefficients = generator.normal(size=mask.shape)
    total = trainer.train_clients(*arguments).compute_weighted_sum(coefficients)
    np.testing.assert_allclose(
        to_numpy(total), np.einsum("bu,bup->bp", coefficients, expected), atol=2e-5
    )


def test_builtin_kernels_are_correct_without_avx512(cache):
    variables = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(cache.mkdir("generic-cpu-kernels")),
    }
    code = "from support import *; print(collect_episode(make('Digits', rounds=5))[-1][2]['loss'])"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | variables, cwd=ROOT / "tests"
    )
    expected = collect_episode(make("Digits", rounds=5))[-1][2]["loss"]
    assert float(output) == pytest.approx(expected, rel=1e-5)


def test_minibatches_are_uniform_and_without_replacement():
    draw_counts = np.zeros(10)
    for round_index in range(3000):
        rows = np.arange(10)
        minibatches.draw_minibatch(rows, 3, False, 5, round_index, 0, 0)
        assert sorted(rows) == list(range(10))
        draw_counts[rows[:3]] += 1
    np.testing.assert_allclose(draw_counts, 900, atol=90)


def test_each_epoch_visits_every_sample_once_in_a_new_order():
    rows, visited = np.arange(10), []
    for step in range(6):
        visited += rows[slice(*minibatches.draw_minibatch(rows, 4, True, 5, 0, 0, step))].tolist()
    assert sorted(visited[:10]) == sorted(visited[10:]) == list(range(10))
    assert visited[:10] != visited[10:]


def test_initial_weights_are_uniform_within_inverse_root_of_fan_in():
    env = make("Digits")
    env.reset(seed=0)
    weights = env.simulator.engine.weights()
    for name, fan_in in (("0.weight", 64), ("2.weight", 50)):
        assert 0.98 < abs(weights[name]).max() * fan_in**0.5 <= 1
        assert weights[name].std() * (3 * fan_in) ** 0.5 == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("device", DEVICES)
def test_loss_samples_estimates_loss_on_fixed_stratified_subsample(device):
    settings = {"reports": "polled", "quantity_skew": 0.5, "rounds": 2}
    env, exact_env = (
        make("Digits", loss_samples=100, device=device, **settings),
        make("Digits", **settings),
    )
    observation, _, info = collect_episode(env)[-1]
    collect_episode(exact_env)
    weights, population = env.simulator.engine.weights(), env.simulator.population
    for name, expected in exact_env.simulator.engine.weights().items():  # training is unaffected
        np.testing.assert_allclose(weights[name], expected, atol=1e-5)

    arrays, counts = env.simulator.state.model.trainer_arrays, population.counts[0]
    user_rows = np.split(
        to_numpy(arrays["loss_rows"][0]), to_numpy(arrays["loss_offsets"][0, 1:-1])
    )
    owned_rows = np.split(population.sample_indices[0], population.offsets[0, 1:-1])
    assert all(set() < set(a) <= set(b) for a, b in zip(user_rows, owned_rows, strict=True))
    assert len(set(np.concatenate(user_rows))) == 100
    x, y = get_tensors(population, population.train)
    outputs = load_weights(build_dense(64, 50, 10), weights)(x).detach()
    losses = [nn.functional.cross_entropy(outputs[rows], y[rows]).item() for rows in user_rows]
    np.testing.assert_allclose(observation["user_loss"], losses, rtol=1e-5)
    assert info["loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-5)


def test_loss_samples_is_unbiased():
    estimated, exact = (
        make_vec("Regression", 400, **settings).reset(seed=0)[1]["loss"]
        for settings in ({"loss_samples": 20}, {})
    )
    errors = estimated - exact
    assert errors.std() > 0.01
    assert abs(errors.mean()) < 3 * errors.std() / 400**0.5
