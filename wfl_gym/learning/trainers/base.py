"""The interface of a trainer, and the code that its two implementations share."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from wfl_gym.learning import theory
from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.updates import (
    ClientUpdates,
    UserModels,
    allow_divergence,
    find_packed_indices,
)
from wfl_gym.scenario import Scenario
from wfl_gym.state import EpisodeState, ModelState
from wfl_gym.utils.arrays import BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.backend import Backend, to_numpy
from wfl_gym.utils.limits import check_size

_TEST_CHUNK_SIZE = 2**18  # output values
_NO_ISOLATION = contextlib.nullcontext()


class LocalPlan(NamedTuple):
    """How N users train. The scenario gives the batch size, the momentum and the weight decay."""

    learning_rates: FloatArray  # (B,)
    step_counts: IntArray  # (B, U)
    proximal: float  # the coefficient of the distance from the first model
    start: DeviceArray | None = None  # (N, P) the first models, if not the global ones
    fixed_step: int = -1  # if not negative, every step uses the minibatch of this step


class Trainer(ABC):
    """Trains users' copies of the global models, and evaluates the global models.

    A trainer holds no episode state: `bind` gives a copy that works on the state of some
    envs. Its `env_index` arguments count within that state, and `episode.env_indices` maps them
    to the population's.

    Attributes:
        parameter_count: P, the number of trainable parameters.
        model_size: The number of all parameters, which sets the default packet size.
        has_mutable_buffers: Whether training changes a tensor that is not a parameter.
        flips_labels: Whether the corrupted users hold `population.flipped_targets`.
    """

    parameter_count: int
    model_size: int
    backend = Backend()
    has_mutable_buffers = flips_labels = False
    supports_threads: ClassVar[bool] = False  # whether copies may run at once on disjoint envs
    episode: EpisodeState
    state: ModelState
    compute_gradient_correction: Callable[[BoolArray], DeviceArray | None]  # the aggregator's
    get_user_models: Callable[[DeviceArray], UserModels | None]  # the aggregator's

    def __init__(self, scenario: Scenario, population: Population) -> None:
        self.scenario, self.population = scenario, population

    def allocate_state(self, num_envs: int) -> ModelState:
        users = (num_envs, self.scenario.users)
        trainer_arrays = self._allocate_arrays(num_envs)
        return ModelState(
            parameters=self.backend.create_zeros(num_envs, self.parameter_count),
            initial_learning_rate=np.zeros(num_envs),
            sample_counts=np.ones(users, np.int64),
            step_counts=np.ones(users, np.int64),
            is_corrupted=np.zeros(users, bool),
            loss=np.zeros(num_envs),
            user_loss=np.zeros(users),
            residual=np.zeros((*users, self.population.output_size), np.float32),
            trainer_arrays=trainer_arrays,
        )

    def bind(self, scenario: Scenario, episode: EpisodeState, state: ModelState) -> Self:
        trainer = copy.copy(self)
        trainer.scenario, trainer.episode, trainer.state = scenario, episode, state
        return trainer

    def isolate_runtime(self) -> contextlib.AbstractContextManager[None]:
        """A context for computing on `backend` arrays, free of the caller's torch settings."""
        return _NO_ISOLATION

    @property
    def takes_one_full_step(self) -> bool:
        """Whether each Δ_i is −η times the gradient of the user's whole loss."""
        scenario = self.scenario
        step_count = scenario.local_epochs or scenario.local_steps
        is_full_batch = self.max_batch_size == self.max_user_samples
        return step_count == 1 and is_full_batch and not scenario.weight_decay

    @property
    def max_user_samples(self) -> int:
        population = self.population
        return (
            population.sample_count
            if self.scenario.quantity_skew
            else int(population.counts[0].max())
        )

    @property
    def max_batch_size(self) -> int:
        return min(self.scenario.batch_size or self.max_user_samples, self.max_user_samples)

    def get_learning_rates(self) -> FloatArray:
        """(B,) This round's local learning rate."""
        rates, decay = self.state.initial_learning_rate, self.scenario.learning_rate_decay
        return rates if decay == 1 else rates * decay**self.episode.round_index

    def _initialize_learning_rates(self) -> None:
        rates = self.state.initial_learning_rate
        if isinstance(self.scenario.learning_rate, str):  # "1/L"
            samples = map(self.population.samples_of, self.episode.env_indices)
            rates[:] = [1 / theory.curvatures(env_samples)[-1] for env_samples in samples]
        else:
            rates[:] = np.ravel(self.scenario.learning_rate)

    def compute_step_weights(self) -> FloatArray:
        """(B, U) The length of a local update under a constant unit gradient, over η."""
        scenario = self.scenario
        step_counts = self.state.step_counts
        weights = step_counts.astype(float)
        if scenario.momentum or scenario.proximal:
            restoring_rate = scenario.proximal * self.get_learning_rates()[:, None]
            velocity = distance = np.zeros_like(restoring_rate)
            for step in range(1, step_counts.max() + 1):
                velocity = scenario.momentum * velocity + 1 - restoring_rate * distance
                distance = distance + velocity
                np.copyto(weights, distance, where=step_counts == step)
        return weights

    def get_default_plan(self) -> LocalPlan:
        return LocalPlan(self.get_learning_rates(), self.state.step_counts, self.scenario.proximal)

    def gather_held_models(self, user_mask: BoolArray) -> DeviceArray:
        """(N, P) The model that each of the N users in `user_mask` (B, U) holds."""
        parameters = self.state.parameters
        if (held := self.get_user_models(parameters)) is None:
            return parameters[find_packed_indices(user_mask, self.backend)[0]]
        return self._gather_models(held, user_mask)

    def train_clients(
        self,
        user_mask: BoolArray,
        gradient_correction: DeviceArray | None = None,
        plan: LocalPlan | None = None,
    ) -> "LazyUpdates":
        """The updates of the users in `user_mask` (B, U). It changes no state.

        `gradient_correction` (N, P) is added to each local gradient of those N users. Without a
        `plan`, they train as the scenario says, from the models that they hold.
        """
        if user_mask.shape != self.state.sample_counts.shape or user_mask.dtype.kind != "b":
            raise ValueError(f"user_mask must be bools of shape {self.state.sample_counts.shape}")
        if gradient_correction is not None:
            self._check_rows("the aggregator's gradient correction", gradient_correction, user_mask)
        if plan is not None and plan.start is not None:
            self._check_rows("start", plan.start, user_mask)
        elif plan is None and (held := self.get_user_models(self.state.parameters)) is not None:
            plan = self.get_default_plan()._replace(start=self._gather_models(held, user_mask))
        return LazyUpdates(self, user_mask, gradient_correction, plan)

    def _gather_models(self, held: UserModels, user_mask: BoolArray) -> DeviceArray:
        self._check_user_models(held)
        envs = find_packed_indices(user_mask, self.backend)[0]
        return held.parameters[envs, self.backend.to_device(held.indices[user_mask])]

    def _check_user_models(self, held: UserModels) -> None:
        shape, indices = tuple(held.parameters.shape), held.indices
        is_valid = len(shape) == 3 and shape[::2] == tuple(self.state.parameters.shape)
        is_valid = is_valid and indices.shape == self.state.sample_counts.shape
        if not (
            is_valid and indices.dtype == np.int64 and indices.view(np.uint64).max() < shape[1]
        ):
            raise ValueError(
                f"the aggregator's get_user_models gave shapes {shape} and {indices.shape}; "
                "expected (num_envs, M, parameter_count), and int64 indices (num_envs, users) from "
                "0 to M − 1"
            )

    def _check_rows(self, name: str, rows: DeviceArray, user_mask: BoolArray) -> None:
        expected_shape = int(np.count_nonzero(user_mask)), self.parameter_count
        if tuple(rows.shape) != expected_shape:
            raise ValueError(f"{name} has shape {tuple(rows.shape)}; expected {expected_shape}")

    def update_reports(self) -> None:
        """Correct the reports of users that hold another model, or other labels, than F uses."""
        state = self.state
        if (held := self.get_user_models(state.parameters)) is not None:
            self._check_user_models(held)
            model_count = held.parameters.shape[1]
            indices = (held.indices + model_count * np.arange(len(state.loss))[:, None]).ravel()
            order = indices.argsort(kind="stable")
            envs, users = np.divmod(order, self.scenario.users)
            models, indices = held.parameters.reshape(-1, self.parameter_count), indices[order]
        elif self.flips_labels:
            envs, users = state.is_corrupted.nonzero()
            models, indices = state.parameters, envs
        else:
            return
        is_flipped = state.is_corrupted[envs, users] & self.flips_labels
        results = self.evaluate_users(models, indices, envs, users, is_flipped)
        state.user_loss[envs, users], state.residual[envs, users] = results

    def compute_delta_norms(self, user_mask: BoolArray) -> FloatArray:
        """(N,) ‖Δ_i‖ of the next round, for the N users in `user_mask`. It changes no state."""
        updates = self.train_clients(user_mask, self.compute_gradient_correction(user_mask))
        return np.sqrt(self._compute_squared_norms(updates))

    @allow_divergence
    def _compute_squared_norms(self, updates: "LazyUpdates") -> FloatArray:
        deltas = updates.compute_packed_deltas()
        return to_numpy(self.backend.xp.vecdot(deltas, deltas))

    def predict(self, features: ArrayLike, env_index: int = 0) -> FloatArray:
        """(N, outputs) A global model's outputs for N samples, which are logits for classes."""
        inputs, size = np.array(features, np.float32, order="C"), self.population.input_size
        if inputs.ndim == 0 or inputs.size != len(inputs) * size:
            raise ValueError(f"expected N samples of shape {self.population.sample_shape}")
        if not len(inputs):
            return np.empty((0, self.population.output_size), np.float32)
        env_indices, rows = np.arange(len(self.state.loss))[[env_index]], np.arange(len(inputs))
        return self._compute_outputs(env_indices, inputs.reshape(len(inputs), size), rows[None])[0]

    def evaluate_test_set(self, env_indices: IntArray) -> dict[str, FloatArray]:
        """`test_loss` and, for classification, `accuracy`, each of shape (len(env_indices),)."""
        env_indices = np.arange(len(self.state.loss))[env_indices]
        value_count = self.population.test_indices.shape[1] * self.population.output_size
        size = max(1, _TEST_CHUNK_SIZE // value_count)
        starts = range(0, len(env_indices), size)
        chunks = [self._evaluate_test_chunk(env_indices[i : i + size]) for i in starts]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    @np.errstate(all="ignore")  # a diverged model's outputs need not be finite
    def _evaluate_test_chunk(self, env_indices: IntArray) -> dict[str, FloatArray]:
        population, loss_cap = self.population, self.population.loss_cap
        rows = population.test_indices[self.episode.env_indices[env_indices]]
        outputs = self._compute_outputs(env_indices, population.test.features, rows).astype(float)
        targets = population.test.targets[rows]
        if not population.class_count:
            return {"test_loss": np.fmin(((outputs - targets) ** 2).mean(axis=(1, 2)), loss_cap)}
        labels, predictions = targets.astype(np.int64), outputs.argmax(axis=2, keepdims=True)
        outputs -= np.take_along_axis(outputs, predictions, axis=2)
        losses = np.log(np.exp(outputs).sum(axis=2, keepdims=True))
        losses -= np.take_along_axis(outputs, labels, axis=2)
        return {
            "test_loss": np.fmin(losses.mean(axis=(1, 2)), loss_cap),
            "accuracy": (predictions == labels).mean(axis=(1, 2)),
        }

    @abstractmethod
    def initialize_model(self) -> None:
        """Draw the first models from `episode.keys`, set the learning rates, and evaluate."""

    @abstractmethod
    def update_model(self, parameters: DeviceArray, updates: ClientUpdates) -> None:
        """Install `parameters` (B, P), average the buffers of `updates`' users, and evaluate.

        `updates` is this round's result of `train_clients`.
        """

    @abstractmethod
    def sum_deltas(self, updates: "LazyUpdates", coefficients: FloatArray) -> DeviceArray:
        """(B, P) Σ c_i·Δ_i over the users of `updates`."""

    @abstractmethod
    def compute_packed_deltas(self, updates: "LazyUpdates") -> DeviceArray:
        """(N, P) Each Δ_i of `updates`."""

    @abstractmethod
    def evaluate_users(
        self,
        models: DeviceArray,
        model_indices: IntArray,
        envs: IntArray,
        users: IntArray,
        is_flipped: BoolArray,
    ) -> tuple[FloatArray, FloatArray]:
        """The mean loss (N,) and residual (N, outputs) of N users at rows of `models` (M, P).

        The other arguments are (N,). It is fastest if equal `model_indices` are adjacent.
        """

    @abstractmethod
    def compute_model_outputs(
        self, models: DeviceArray, envs: IntArray, rows: IntArray, is_test: bool
    ) -> DeviceArray:
        """(M, n, outputs) The outputs of `models` (M, P), which belong to `envs` (M,), for their
        `rows` (M, n) of the test set or of the training set."""

    @abstractmethod
    def compute_distillation_gradients(
        self,
        models: DeviceArray,
        envs: IntArray,
        rows: IntArray,
        probabilities: DeviceArray,
        temperature: float,
    ) -> DeviceArray:
        """(M, P) The gradients of T²·KL(`probabilities` ‖ softmax(outputs/T)), averaged over each
        model's `rows` (M, n) of the training set. `probabilities` is (M, n, classes)."""

    @abstractmethod
    def weights(self, env_index: int = 0) -> dict[str, FloatArray]:
        """A copy of a global model, named and shaped as in a torch `state_dict`."""

    @abstractmethod
    def _allocate_arrays(self, num_envs: int) -> dict[str, DeviceArray]:
        """`ModelState.trainer_arrays`."""

    @abstractmethod
    def _compute_outputs(
        self, env_indices: IntArray, features: FloatArray, rows: IntArray
    ) -> FloatArray:
        """(n, N, outputs) Each env's outputs for its `rows` (n, N) of `features`."""


class LazyUpdates(ClientUpdates):
    """Updates that their trainer computes on demand."""

    context: Trainer

    def __init__(
        self,
        trainer: Trainer,
        mask: BoolArray,
        correction: DeviceArray | None,
        plan: LocalPlan | None,
    ) -> None:
        super().__init__(trainer, mask)
        self.gradient_correction, self.plan = correction, plan
        # Whether the users train on F's own terms, from the global model
        self.is_standard = correction is None and plan is None and not trainer.flips_labels
        self.buffer_deltas: list[DeviceArray] | None = None  # their mean, which training sets
        self._packed_deltas: DeviceArray | None = None

    def compute_packed_deltas(self) -> DeviceArray:
        if self._packed_deltas is None:
            check_size("envs × users × parameters", int(self.mask.sum()) * self.parameters.shape[1])
            self._packed_deltas = self.context.compute_packed_deltas(self)
        return self._packed_deltas

    def _sum_deltas(self, coefficients: FloatArray) -> DeviceArray:
        if self._packed_deltas is None:
            return self.context.sum_deltas(self, coefficients)
        return super()._sum_deltas(coefficients)


def count_local_steps(scenario: Scenario, sample_counts: IntArray) -> IntArray:
    """τ_i, for users that hold `sample_counts`."""
    if scenario.local_epochs is None:
        return np.full_like(sample_counts, scenario.local_steps)
    return scenario.local_epochs * -(-sample_counts // (scenario.batch_size or sample_counts))


def count_samples_processed(scenario: Scenario, sample_counts: IntArray) -> IntArray:
    """The samples that each user processes in a round."""
    if scenario.local_epochs is not None:
        return scenario.local_epochs * sample_counts
    return scenario.local_steps * np.minimum(sample_counts, scenario.batch_size or sample_counts)
