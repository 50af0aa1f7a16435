"""Users' model updates, computed lazily."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from wfl_gym.state import ModelState, UplinkResult
from wfl_gym.utils.arrays import BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.backend import Backend, to_numpy
from wfl_gym.utils.limits import check_size

# A decorator for arithmetic on updates that may have overflowed, which ends their episode.
allow_divergence = np.errstate(over="ignore", invalid="ignore")
# The station's estimate (B, P) of a weighted sum, from (deltas, mask, coefficients)
Superposition = Callable[[DeviceArray, BoolArray, FloatArray], DeviceArray]


class UserModels(NamedTuple):
    """The models that users hold, train from and report on, in place of the global model."""

    parameters: DeviceArray
    """(B, M, P) Each env's M models."""
    indices: IntArray
    """(B, U) The index of each user's model."""


class TrainingContext(Protocol):
    """The attributes of a trainer that its updates use."""

    backend: Backend
    state: ModelState

    def get_learning_rates(self) -> FloatArray: ...

    def compute_step_weights(self) -> FloatArray: ...


class ClientUpdates(ABC):
    """The updates Δ_i = (user i's local model) − (the model that it held) of the users in `mask`.

    `compute_weighted_sum` is the fast method: after one full-batch step it is a single backward
    pass. Other users' updates count as zero, so a lost packet can never be used.

    Attributes:
        mask: (B, U) The users whose updates are here.
        sample_counts: (B, U) K_i.
        parameters: (B, P) The global model.
        staleness: (B, U) The model versions since each user's download, or 0 if synchronous.
    """

    staleness: IntArray | int = 0
    origin: UplinkResult | None = None  # the transmissions, if they began in earlier steps

    def __init__(self, context: TrainingContext, mask: BoolArray) -> None:
        self.context, self.mask = context, mask
        self.sample_counts: IntArray = context.state.sample_counts
        self.parameters: DeviceArray = context.state.parameters

    @property
    def learning_rates(self) -> FloatArray:
        """(B,) This round's local learning rate η."""
        return self.context.get_learning_rates()

    @functools.cached_property
    def step_counts(self) -> IntArray:
        """(B, U) The local steps τ_i."""
        return self.context.state.step_counts

    @functools.cached_property
    def step_weights(self) -> FloatArray:
        """(B, U) The local steps τ_i, or their weights' sum under momentum or a proximal term."""
        return self.context.compute_step_weights()

    @functools.cached_property
    def packed_indices(self) -> tuple[DeviceArray, DeviceArray]:
        """The env index and the user index of each row of `compute_packed_deltas`."""
        return find_packed_indices(self.mask, self.context.backend)

    def compute_weighted_sum(self, coefficients: ArrayLike) -> DeviceArray:
        """(B, P) Σ c_i·Δ_i, for `coefficients` c of shape (B, U)."""
        array = coefficients if type(coefficients) is np.ndarray else to_numpy(coefficients)
        if array.shape != self.mask.shape:
            raise ValueError(
                f"coefficients has shape {array.shape}; expected (num_envs, users) = "
                f"{self.mask.shape}"
            )
        return self._sum_deltas(np.ascontiguousarray(array, np.float64))

    def compute_deltas(self) -> DeviceArray:
        """(B, U, P) Each user's update, with zeros for the users outside `mask`."""
        shape = (*self.mask.shape, self.parameters.shape[1])
        check_size("envs × users × parameters", int(np.prod(shape)))
        deltas = self.context.backend.create_zeros(*shape)
        deltas[self.packed_indices] = self.compute_packed_deltas()
        return deltas

    @abstractmethod
    def compute_packed_deltas(self) -> DeviceArray:
        """(N, P) The updates of the N users in `mask`, by env and then by user. Read-only."""

    def replace_deltas(self, deltas: DeviceArray) -> "ClientUpdates":
        """These users' updates with the new values `deltas` (B, U, P)."""
        _check_shape("deltas", deltas, (*self.mask.shape, self.parameters.shape[1]))
        return self.replace_packed_deltas(deltas[self.packed_indices])

    def replace_packed_deltas(self, deltas: DeviceArray) -> "ClientUpdates":
        """These users' updates with the new values `deltas` (N, P)."""
        return StoredUpdates(self.context, self.mask, deltas)

    def _sum_deltas(self, coefficients: FloatArray) -> DeviceArray:
        deltas = self.compute_packed_deltas()
        return self.context.backend.sum_weighted_rows(deltas, self.mask, coefficients)


class StoredUpdates(ClientUpdates):
    """Updates whose values are already computed."""

    def __init__(self, context: TrainingContext, mask: BoolArray, deltas: DeviceArray) -> None:
        super().__init__(context, mask)
        _check_shape("deltas", deltas, (int(np.count_nonzero(mask)), self.parameters.shape[1]))
        self._deltas = context.backend.to_device(deltas)

    def compute_packed_deltas(self) -> DeviceArray:
        return self._deltas


class ScaledUpdates(ClientUpdates):
    """Updates times a factor (B, U) for each user, which stay lazy."""

    def __init__(self, updates: ClientUpdates, factors: FloatArray) -> None:
        super().__init__(updates.context, updates.mask)
        self._updates, self._factors = updates, factors

    @allow_divergence
    def compute_packed_deltas(self) -> DeviceArray:
        factors = self.context.backend.to_device(self._factors[self.mask, None])
        return self._updates.compute_packed_deltas() * factors

    def _sum_deltas(self, coefficients: FloatArray) -> DeviceArray:
        return self._updates.compute_weighted_sum(coefficients * self._factors)


class LandedUpdates(StoredUpdates):
    """The updates that arrive in an asynchronous step."""

    reception_index: IntArray  # (B, U): each update's index among the episode's receptions
    reception_count: IntArray  # (B, 1): the episode's receptions, with these


class AnalogUpdates(ClientUpdates):
    """Updates that the channel superposes, so that only a noisy weighted sum is observable."""

    def __init__(self, updates: ClientUpdates, superpose: Superposition) -> None:
        super().__init__(updates.context, updates.mask)
        self._updates, self._superpose = updates, superpose

    def compute_packed_deltas(self) -> DeviceArray:
        raise ValueError(
            'under multiple_access="over-the-air" no single update is visible: '
            "use compute_weighted_sum"
        )

    @allow_divergence
    def _sum_deltas(self, coefficients: FloatArray) -> DeviceArray:
        return self._superpose(self._updates.compute_packed_deltas(), self.mask, coefficients)


def find_packed_indices(mask: BoolArray, backend: Backend) -> tuple[DeviceArray, DeviceArray]:
    """The env index and the user index of each user in `mask` (B, U), on the backend's device."""
    env_indices, user_indices = mask.nonzero()
    return backend.to_device(env_indices), backend.to_device(user_indices)


def _check_shape(name: str, array: DeviceArray, expected_shape: tuple[int, ...]) -> None:
    if tuple(array.shape) != expected_shape:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected_shape}")
