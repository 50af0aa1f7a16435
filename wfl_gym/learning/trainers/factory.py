"""Choosing the trainer for a scenario."""

import itertools

from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.trainers import dense
from wfl_gym.learning.trainers.base import Trainer
from wfl_gym.learning.trainers.builtin.functions import ACTIVATIONS
from wfl_gym.learning.trainers.builtin.trainer import (
    MEMORY_LIMIT_NAME,
    BuiltinTrainer,
    count_stored_values,
)
from wfl_gym.scenario import Scenario
from wfl_gym.utils.errors import make_unknown_name_error, require_extra
from wfl_gym.utils.limits import LIMITS

_MODEL_NAMES = ("mlp", "linear", "cnn")
# With more weights between hidden layers, torch's blocked matrix products are about as fast.
_MAX_INNER_WEIGHTS = 2**17


def create_trainer(scenario: Scenario, population: Population) -> Trainer:
    model = scenario.model
    if isinstance(model, str) and not {":", "."} & set(model):
        if model not in _MODEL_NAMES:
            raise make_unknown_name_error("model", model, _MODEL_NAMES)
    elif not (isinstance(model, str) or callable(model)):
        raise ValueError(f"model: expected a name, a function or its path (got {model!r:.60})")
    is_convex = model == "linear" and not population.class_count
    if scenario.learning_rate == "1/L" and not is_convex:
        raise ValueError('learning_rate="1/L" needs model="linear" and a regression')
    if _uses_builtin_trainer(scenario, population):
        return BuiltinTrainer(scenario, population)
    require_extra("torch", "this choice of model, device and loss_samples", "torch")
    from wfl_gym.learning.trainers.pytorch.trainer import TorchTrainer

    return TorchTrainer(scenario, population)


def _uses_builtin_trainer(scenario: Scenario, population: Population) -> bool:
    widths = dense.get_widths(scenario, population.input_size, population.output_size)
    # The built-in trainer's gradients reuse the activations of all K samples.
    if not widths or scenario.device != "cpu" or scenario.loss_samples is not None:
        return False
    hidden_widths = widths[1:-1]
    if not hidden_widths or (len(hidden_widths) == 1 and scenario.activation == "tanh"):
        return True  # at every size, so that the ids never need torch
    return (
        scenario.activation in ACTIVATIONS
        and sum(a * b for a, b in itertools.pairwise(hidden_widths)) <= _MAX_INNER_WEIGHTS
        and count_stored_values(widths, population) <= LIMITS[MEMORY_LIMIT_NAME]
    )
