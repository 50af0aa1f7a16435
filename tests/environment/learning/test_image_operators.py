"""The CPU versions of `conv2d` and `max_pool2d` equal torch's own, in values and in gradients."""

import pytest
import torch
from torch.nn import functional

from wfl_gym.learning.trainers.pytorch import sparse_convolution
from wfl_gym.learning.trainers.pytorch.image_operators import ImageOperators


def assert_matches_torch(function, *tensors):
    results = []
    for uses_replacements in (True, False):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        with ImageOperators() if uses_replacements else torch.enable_grad():
            outputs = function(*leaves)
            with torch.no_grad():
                outputs_without_graph = function(*tensors)
        gradient = draw_sparse(*outputs.shape)
        gradients = torch.autograd.grad(outputs, leaves, gradient)
        results.append((outputs, outputs_without_graph, *gradients))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def draw_sparse(*shape, density=0.3):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator) * (
        torch.rand(shape, generator=generator) < density
    )


@pytest.mark.parametrize("channels", [(1, 8), (8, 3), (16, 24), (3, 5)])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding": (2, 1)}, {"padding": 6}, {"padding": "same"}, {"stride": 2}, {"dilation": 2}],
    ids=str,
)
def test_convolution_matches_torch(channels, options, monkeypatch):
    monkeypatch.setattr(sparse_convolution, "_is_sparse", lambda _: True)
    inputs, weight = (
        draw_sparse(3, channels[0], 9, 11),
        draw_sparse(*channels[::-1], 3, 5, density=1),
    )
    for bias in ([], [draw_sparse(channels[1], density=1)]):
        assert_matches_torch(
            lambda *tensors: functional.conv2d(*tensors, **options).relu_(), inputs, weight, *bias
        )


@pytest.mark.parametrize("shape", [(3, 1, 2, 9), (3, 2, 9, 9)])
def test_convolution_with_invalid_shape_raises(shape):
    with ImageOperators(), pytest.raises(RuntimeError):
        functional.conv2d(torch.zeros(shape), torch.ones(8, 1, 3, 3))


@pytest.mark.parametrize("shape", [(3, 16, 6, 4), (3, 8, 5, 7), (3, 5, 4, 4)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.max_pool2d(x, 2),
        lambda x: functional.max_pool2d(functional.relu(x), (2, 2), 2),
        lambda x: functional.max_pool2d(x, 2, ceil_mode=True),
        lambda x: functional.max_pool2d(x.relu(), 3, 2, 1),
    ],
)
def test_max_pool_matches_torch_including_ties(shape, function):
    assert_matches_torch(function, draw_sparse(*shape, density=0.8).round())


def test_max_pool_sees_in_place_change_after_relu():
    inputs = draw_sparse(2, 8, 4, 4).requires_grad_()
    with ImageOperators():
        outputs = functional.max_pool2d(inputs.relu().neg_(), 2)
    assert torch.equal(outputs, functional.max_pool2d(-inputs.relu(), 2))
