"""Personalization methods, which train a model of its own for each user."""

from typing import Any, ClassVar, Literal

import numpy as np

from wfl_gym.components.base import Component
from wfl_gym.learning.trainers.base import LocalPlan, Trainer
from wfl_gym.learning.updates import allow_divergence
from wfl_gym.utils.arrays import BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.settings import Count, NonNegative, Positive, Settings


class TrainingUsers:
    """The N users that train their personal models now, by env and then by user.

    Attributes:
        mask: (B, U) Which users they are.
        personal_models: (N, P) Their personal models, which start as the first global model.
        shared_models: (N, P) The models that they downloaded.
        step_counts: (B, U) The steps of one local training.
        learning_rates: (B,) This round's local learning rate η.
        sent_deltas: (N, P) The updates that they send, which a method with `replaces_updates` sets.
    """

    sent_deltas: DeviceArray | None = None

    def __init__(
        self,
        trainer: Trainer,
        mask: BoolArray,
        personal_models: DeviceArray,
        shared_models: DeviceArray,
        step_counts: IntArray,
        pass_count: int,
    ) -> None:
        self._trainer, self._pass_count = trainer, pass_count
        self.mask, self.personal_models, self.shared_models = mask, personal_models, shared_models
        self.step_counts, self.learning_rates = step_counts, trainer.get_learning_rates()
        self._remaining_steps = pass_count * step_counts

    def train_models(
        self,
        start: DeviceArray,
        center: DeviceArray | None = None,
        strength: float = 0.0,
        learning_rate: float | FloatArray | None = None,
        pass_count: int = 1,
    ) -> DeviceArray:
        """(N, P) The models w after `pass_count` times the local steps from `start` (N, P), on the
        user's loss + (`strength`/2)·‖w − `center`‖². `center` (N, P) defaults to `start`."""
        if pass_count < 1 or pass_count % 1:
            raise ValueError(f"pass_count is {pass_count}; expected a positive integer")
        rates = self.learning_rates
        if learning_rate is not None:
            rates = np.full(rates.shape, learning_rate, float)
        plan = LocalPlan(rates, int(pass_count) * self.step_counts, float(strength), start)
        return self.run_plan(self.mask, plan, center)

    @allow_divergence
    def run_plan(self, mask: BoolArray, plan: LocalPlan, center: DeviceArray | None) -> DeviceArray:
        """As `train_models`, for the users in `mask`, which is a part of `self.mask`."""
        self._remaining_steps -= plan.step_counts * mask
        if self._remaining_steps.min() < 0:
            raise ValueError(
                f"it trains for more than the pass_count={self._pass_count} that the users pay for"
            )
        start, trainer = self._trainer.backend.to_device(plan.start), self._trainer
        # The trainer's proximal term is about `start`, and the rest is a constant gradient.
        correction = None if center is None else plan.proximal * (start - center)
        return start + trainer.train_clients(mask, correction, plan).compute_packed_deltas()


class Personalization(Component):
    """Trains the users' personal models, which never leave their devices."""

    method_name = "train_users"
    phase: ClassVar[Literal["round", "final", "isolated"]] = "round"
    """Who trains: each round's senders; all users after the last round; or all users in each round,
    in place of federated learning."""
    pass_count: int = 1
    """The work that a user pays for, as a multiple of its local training."""
    replaces_updates: ClassVar[bool] = False
    """Whether the method sets `users.sent_deltas`, so that no other local training is needed."""

    def train_users(self, users: TrainingUsers) -> DeviceArray:
        """(N, P) The new personal models of `users`."""
        raise NotImplementedError(f"{type(self).__name__} must define train_users")

    def count_round_passes(self) -> int:
        """A user's work in a round, as a multiple of its local training."""
        if self.phase == "final":
            return 1
        return self.pass_count + (self.phase == "round" and not self.replaces_updates)

    def check_scenario(self) -> None:
        scenario = self.scenario
        self.check_constant_buffers("personalization")
        is_count = isinstance(self.pass_count, int) and self.pass_count >= 1
        if self.phase not in ("round", "final", "isolated") or not is_count:
            raise ValueError(
                f"personalization has phase={self.phase!r} and pass_count={self.pass_count!r}; "
                'expected "round", "final" or "isolated", and a positive integer'
            )
        conflicts: dict[str, Any] = {}
        if self.phase == "final":
            reason = "it trains after the last round, when no budget is left"
            conflicts = {
                "time_limit": scenario.time_limit,
                "total_energy_limit": scenario.total_energy_limit,
            }
        elif self.phase == "isolated":
            reason = "its users never communicate"
            conflicts = {
                "asynchronous timing": scenario.is_asynchronous,
                "report_bits": scenario.report_bits,
                "edge_rounds": scenario.edge_rounds > 1,
                "update_norm": "update_norm" in (scenario.extra_observations or ()),
            }
        elif self.replaces_updates:
            reason = "it replaces local SGD"
            conflicts = {
                "momentum": scenario.momentum,
                "proximal": scenario.proximal,
                "update_norm": "update_norm" in (scenario.extra_observations or ()),
            }
        for name, is_set in conflicts.items():
            if is_set:
                raise ValueError(
                    f"personalization={scenario.personalization!r} cannot be combined with "
                    f"{name}: {reason}"
                )

    def validate_result(self, result: Any, *arguments: Any) -> DeviceArray:
        users = arguments[0]
        arrays = {"its result": result}
        if self.replaces_updates:
            arrays["users.sent_deltas"] = users.sent_deltas
        expected_shape = tuple(users.shared_models.shape)
        for name, array in arrays.items():
            shape = tuple(array.shape) if hasattr(array, "shape") else type(array).__name__
            if shape != expected_shape:
                raise ValueError(f"{name} is {shape}; expected an array of shape {expected_shape}")
        return self.to_device(result)


class Ditto(Personalization):
    """A sender also trains v_i on f_i + (λ/2)·‖v_i − g‖² (Li et al., arXiv:2012.04221)."""

    class Options(Settings):
        strength: NonNegative = 1.0
        learning_rate: Positive | None = None

    def check_scenario(self) -> None:
        super().check_scenario()
        rate = self.options.learning_rate or self.scenario.learning_rate
        limit = 2 * (1 + self.scenario.momentum)
        if not isinstance(rate, str) and rate * self.options.strength >= limit:
            raise ValueError(
                f"ditto diverges at strength={self.options.strength:g} and "
                f"learning_rate={rate:g}: their product must be below {limit:g}"
            )

    def train_users(self, users: TrainingUsers) -> DeviceArray:
        options = self.options
        return users.train_models(
            users.personal_models, users.shared_models, options.strength, options.learning_rate
        )


class PFedMe(Personalization):
    """Local steps on the Moreau envelope of f_i (Dinh et al., arXiv:2006.08848).

    On each minibatch, θ takes `inner_steps` on f_i + (λ/2)·‖θ − w‖², and then w −= η·λ·(w − θ).
    Both start at g. The user sends w, and keeps θ.
    """

    class Options(Settings):
        strength: Positive = 1.0
        inner_steps: Count = 5
        learning_rate: Positive | None = None
        """That of the inner steps. By default η/(1 + η·λ), which is stable if η is."""

    replaces_updates = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.pass_count = self.options.inner_steps

    @allow_divergence
    def train_users(self, users: TrainingUsers) -> DeviceArray:
        options, rates = self.options, users.learning_rates
        inner_rates = rates / (1 + rates * options.strength)
        if options.learning_rate is not None:
            inner_rates[:] = options.learning_rate
        mixing = self.to_device(options.strength * rates[users.mask.nonzero()[0], None])
        inner_counts = np.full(users.mask.shape, options.inner_steps)
        personal, local = (self.xp.asarray(users.shared_models, copy=True) for _ in range(2))
        step_counts = users.step_counts[users.mask]
        for step in range(step_counts.max()):
            is_active = step < step_counts
            rows = slice(None) if is_active.all() else self.to_device(np.flatnonzero(is_active))
            plan = LocalPlan(inner_rates, inner_counts, options.strength, personal[rows], step)
            mask = users.mask & (step < users.step_counts)
            personal[rows] = users.run_plan(mask, plan, local[rows] if step else None)
            local[rows] += mixing[rows] * (personal[rows] - local[rows])
        users.sent_deltas = local - users.shared_models
        return personal


class FineTune(Personalization):
    """After the last round, each user downloads g and takes `passes` times its local steps."""

    class Options(Settings):
        passes: Count = 10
        learning_rate: Positive | None = None

    phase = "final"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.pass_count = self.options.passes

    def train_users(self, users: TrainingUsers) -> DeviceArray:
        return users.train_models(
            users.shared_models,
            learning_rate=self.options.learning_rate,
            pass_count=self.pass_count,
        )


class Local(Personalization):
    """Each user trains alone in every round. Nothing is sent, and the action has no effect."""

    phase = "isolated"

    def train_users(self, users: TrainingUsers) -> DeviceArray:
        return users.train_models(users.personal_models)


PERSONALIZATIONS: dict[str, type[Personalization]] = {
    "ditto": Ditto,
    "pfedme": PFedMe,
    "fine-tune": FineTune,
    "local": Local,
}
