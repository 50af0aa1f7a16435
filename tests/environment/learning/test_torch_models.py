"""Users' torch modules: which are batched, and what the caller's torch settings may not change."""

import collections
import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from support import assert_same, collect_episode, make, make_vec
from training_support import DEVICES, SEVERAL_STEPS, build_dense, build_with_layer
from wfl_gym.learning.trainers.pytorch import trainer as torch_trainer

FEATURES = np.random.default_rng(0).normal(size=(200, 8))
TOKENS = np.random.default_rng(0).integers(0, 20, (200, 6))
LABELS = (FEATURES[:, 0] > 0).astype(int)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class Square(torch.autograd.Function):
    """`vmap` does not support this style of function."""

    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        return inputs.square()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


class GatedBatchMean(nn.Module):
    """It mixes samples, but only once training has moved its gate from zero."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return inputs + self.gate * inputs.mean(0)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(2**40 + 1))

    def forward(self, inputs):
        self.count = self.count + self.training
        return inputs


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 9, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs.view(-1, 3, 3))[0][:, -1]


def build_with_clipped_gradient():
    layer = nn.Linear(9, 9)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-10, 10))
    return layer


def build_with_tied_weights():
    layer = nn.Linear(9, 9)
    layer.bias.requires_grad_(False)
    return nn.Sequential(layer, nn.Tanh(), layer)


def build_with_dropout():
    return build_with_layer(nn.Dropout(0.5))


def get_final_loss(**settings):
    env = make("Regression", perfect_uplink=True, packet_bits=1000, rounds=3, **settings)
    return collect_episode(env)[-1][2]["loss"]


# name: (a function that builds the layer, whether users may be batched)
LAYERS = {
    "layer norm": (lambda: nn.LayerNorm(9), True),
    "tied and frozen weights": (build_with_tied_weights, True),
    "autograd function": (lambda: Lambda(Square.apply), True),
    "lstm": (Recurrent, True),
    "dropout": (lambda: nn.Dropout(0.5), False),
    "rare layer drop": (lambda: Lambda(lambda x: x * (torch.rand(()) > 1e-9)), False),
    "batch norm": (lambda: nn.BatchNorm1d(9, track_running_stats=False), True),
    "batch norm, used twice": (lambda: nn.Sequential(*[nn.BatchNorm1d(9)] * 2), False),
    "batch norm and batch mean": (
        lambda: nn.Sequential(nn.BatchNorm1d(9), nn.ReLU(), GatedBatchMean()),
        False,
    ),
    "batch norm and counter": (lambda: nn.Sequential(nn.BatchNorm1d(9), Counter()), False),
    "gated batch mean": (GatedBatchMean, False),
    "batch size": (lambda: Lambda(lambda x: x / len(x)), False),
    "counter": (Counter, False),
    "gradient hook": (build_with_clipped_gradient, False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", LAYERS)
def test_automatic_path_equals_training_users_one_by_one(layer, device, monkeypatch):
    build_layer, is_batchable = LAYERS[layer]

    def run_round():
        env = make_vec(
            "DigitsNonIID", 2, model=lambda: build_with_layer(build_layer()), device=device
        )
        env.reset(seed=0)
        loss = env.step(np.tile(np.arange(5), (2, 1)))[4]["loss"]
        return env.simulator.engine, loss

    trainer, loss = run_round()
    assert trainer.is_batched == is_batchable
    monkeypatch.setattr(torch_trainer, "find_batching", lambda *_, **__: None)
    expected_trainer, expected_loss = run_round()
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    for name, expected in expected_trainer.weights(1).items():
        np.testing.assert_allclose(trainer.weights(1)[name], expected, rtol=0, atol=1e-5)


def test_integer_buffer_is_exact():
    env = make("Digits", model=lambda: build_with_layer(Counter()), perfect_uplink=True, rounds=2)
    collect_episode(env)
    assert env.simulator.engine.weights()["2.count"] == 2**40 + 3


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"max_norm": 1.0}])
def test_embedding_receives_integers(options):
    def build_model(cast_inputs):
        layers = nn.Embedding(20, 8, **options), Lambda(lambda x: x.mean(1)), nn.Linear(8, 2)
        return nn.Sequential(Lambda(cast_inputs), *layers)

    expected = get_final_loss(
        model=lambda: build_model(torch.Tensor.long), dataset=(TOKENS, LABELS)
    )
    assert (
        get_final_loss(model=lambda: build_model(lambda x: x), dataset=(TOKENS, LABELS)) == expected
    )


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_infinite_buffer_survives_aggregation(dropout):
    def build_model(is_buffer):
        softmax, mask = Lambda(None), torch.tensor([0, 0, 0, -torch.inf])
        softmax.function = lambda x: (x + getattr(softmax, "mask", mask)).softmax(1)
        if is_buffer:
            softmax.register_buffer("mask", mask)
        return nn.Sequential(nn.Linear(8, 4), softmax, nn.Dropout(dropout), nn.Linear(4, 2))

    actual = get_final_loss(model=lambda: build_model(True), dataset=(FEATURES, LABELS))
    expected = get_final_loss(model=lambda: build_model(False), dataset=(FEATURES, LABELS))
    assert actual == pytest.approx(expected)
    assert actual < 1


def test_batch_norm_uses_running_statistics_for_single_sample():
    def build_model(layer):
        return nn.Sequential(nn.Linear(8, 4), layer, nn.Linear(4, 2))

    settings = {"dataset": (FEATURES, LABELS), "samples": 1}
    actual = get_final_loss(model=lambda: build_model(nn.BatchNorm1d(4, affine=False)), **settings)
    expected = get_final_loss(model=lambda: build_model(nn.Identity()), **settings)
    assert actual == pytest.approx(expected, rel=1e-4)
    layer = nn.BatchNorm1d(4, track_running_stats=False)
    assert get_final_loss(model=lambda: build_model(copy.deepcopy(layer)), **settings) < 1


@pytest.mark.parametrize("settings", [{}, {"local_epochs": 1, "batch_size": 4}])
def test_batched_batch_norm_equals_sequential_with_single_samples(settings, monkeypatch):
    def train_model():
        env = make(
            "Regression",
            model=lambda: nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)),
            dataset=(FEATURES, LABELS),
            samples=(1, 5, 8),
            perfect_uplink=True,
            rounds=2,
            **settings,
        )
        collect_episode(env)
        return env.simulator.engine

    trainer = train_model()
    assert trainer.is_batched
    monkeypatch.setattr(torch_trainer, "find_batching", lambda *_, **__: None)
    for name, expected in train_model().weights().items():
        np.testing.assert_allclose(trainer.weights()[name], expected, atol=1e-5)


@pytest.mark.parametrize(
    "container", [tuple, collections.namedtuple("Outputs", "logits aux")._make, None]
)
def test_auxiliary_outputs_are_ignored(container):
    class AuxiliaryLinear(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            if not self.training:
                return outputs
            return container([outputs, inputs]) if container else {"aux": inputs, "logits": outputs}

    actual = get_final_loss(model=lambda: AuxiliaryLinear(8, 2), dataset=(FEATURES, LABELS))
    assert actual == get_final_loss(model=lambda: nn.Linear(8, 2), dataset=(FEATURES, LABELS))


@contextlib.contextmanager
def use_low_precision():
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["cnn", build_with_dropout])
def test_callers_torch_settings_change_nothing(model, device):
    def create_env():
        return make("DigitsNonIID", model=model, rounds=2, aggregator="mifa", device=device)

    expected = collect_episode(create_env())
    for context in (
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast(device),
        use_low_precision,
    ):
        with context():
            assert_same(collect_episode(env := create_env()), expected)
        assert_same(collect_episode(env), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_is_seeded_by_env_and_restores_global_generator(device):
    runs, get_state = [], torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        state = get_state()
        runs.append(
            collect_episode(make("Digits", model=build_with_dropout, rounds=3, device=device))
        )
        assert torch.equal(get_state(), state)
    assert_same(*runs)
    plain = collect_episode(
        make("Digits", model=lambda: build_with_layer(nn.Identity()), rounds=3, device=device)
    )
    assert plain[0][2]["loss"] == runs[0][0][2]["loss"]  # evaluated in eval mode
    assert plain[-1][2]["loss"] != runs[0][-1][2]["loss"]  # trained in train mode


def test_envs_in_threads_do_not_share_random_numbers():
    def run_episode(seed):
        return collect_episode(make("Digits", model=build_with_dropout, rounds=4), seed=seed)

    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(run_episode, range(3))), list(map(run_episode, range(3))))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"activation": "gelu"}, 1e-5),
        ({"activation": "gelu"} | SEVERAL_STEPS, 1e-5),
        ({"model": "cnn"}, 0),
        ({"model": build_with_dropout}, 1e-5),
    ],
)
def test_vector_env_equals_single_env(settings, tolerance):
    vector_env, single_env = make_vec("Digits", 3, **settings), make("Digits", **settings)
    vector_env.reset(seed=0)
    single_env.reset(seed=2)
    vector_env.action_space.seed(0)
    for actions in [vector_env.action_space.sample() for _ in range(3)]:
        infos, info = vector_env.step(actions)[4], single_env.step(actions[2])[4]
        assert_same(infos["received"][2], info["received"])
        np.testing.assert_allclose(infos["loss"][2], info["loss"], rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["Regression", "Digits"])
def test_copy_continues_exactly(name, device):
    env = make(name, activation="gelu", rounds=2, device=device)
    env.reset(seed=0)
    env.step(np.arange(9))
    envs = env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    expected, *runs = [(each.step(np.arange(9)), collect_episode(each, seed=1)) for each in envs]
    assert_same(runs, [expected] * 2)


def test_model_loads_from_path(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\ndef net(): return nn.LazyLinear(1)")
    env = make("Regression", model=f"{tmp_path / 'net.py'}:net", rounds=2)
    assert env.scenario.packet_bits == 2 * 16
    assert_same(
        collect_episode(env),
        collect_episode(make("Regression", model=lambda: nn.Linear(1, 1), rounds=2)),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": lambda: build_dense(64, 5, 3)}, "gives 3 outputs; the data needs 10"),
        ({"model": lambda: nn.Linear(64, 10)}, r"fails on samples of shape \(1, 8, 8\)"),
        ({"model": lambda: Lambda(lambda x: {"y": x})}, 'the key "logits"'),
        ({"model": build_dense(64, 5, 10)}, "pass a function"),
        ({"model": "no.such:thing"}, "can't import"),
        ({"model": "CNNN"}, "did you mean 'cnn'"),
        ({"device": "cuda:99"}, "CUDA GPUs"),
        ({"device": "gpu"}, "device must be"),
        ({"hidden": (65_536, 65_536)}, "above the limit"),
        ({"hidden": ()}, "hidden"),
        ({"loss_samples": 14}, "at least users=15"),
    ],
)
def test_invalid_model_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        make("Digits", **settings)
