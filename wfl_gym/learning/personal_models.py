"""The users' personal models: their storage, their losses and their test sets."""

import numpy as np

from wfl_gym.components.base import Component
from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.personalization import Personalization, TrainingUsers
from wfl_gym.learning.trainers.base import Trainer, count_local_steps
from wfl_gym.learning.updates import ClientUpdates, find_packed_indices
from wfl_gym.utils.arrays import BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.backend import to_numpy

USER_TEST_SIZE = 100


class PersonalModels(Component):
    """Holds a model for each user, which a `Personalization` trains."""

    def create_state(self) -> dict[str, DeviceArray]:
        users = self.scenario.users
        return {
            "models": self.create_zeros(users, self.parameter_count),
            "has_model": np.zeros(users, bool),  # a user without one uses the global model
            "loss": np.zeros(users),
            "is_loss_current": np.zeros(users, bool),
        }

    def initialize_models(self, method: Personalization, trainer: Trainer) -> None:
        if method.phase != "final":
            self.state.models, self.state.has_model = trainer.state.parameters[:, None], True

    def train_models(
        self, method: Personalization, trainer: Trainer, mask: BoolArray
    ) -> TrainingUsers | None:
        """Train the models of the users in `mask` (B, U), if there are any."""
        if not mask.any():
            return None
        state, model = self.state, trainer.state
        indices = find_packed_indices(mask, trainer.backend)
        if method.phase == "final":
            shared, personal = (model.parameters[indices[0]] for _ in range(2))
            step_counts = count_local_steps(self.scenario, model.sample_counts)
        else:
            shared, personal = trainer.gather_held_models(mask), state.models[indices]
            step_counts = model.step_counts
        users = TrainingUsers(trainer, mask, personal, shared, step_counts, method.pass_count)
        state.models[indices] = method.train_users(users)
        state.has_model[mask], state.is_loss_current[mask] = True, False
        return users

    def train_senders(
        self, method: Personalization, trainer: Trainer, mask: BoolArray, updates: ClientUpdates
    ) -> ClientUpdates:
        """`train_models`, and then the updates that were received, from some users in `mask`."""
        users = self.train_models(method, trainer, mask)
        if users is None or not method.replaces_updates:
            return updates
        rows = self.to_device(np.flatnonzero(updates.mask[mask]))
        return updates.replace_packed_deltas(self.to_device(users.sent_deltas)[rows])  # type: ignore[arg-type]

    def compute_losses(self, trainer: Trainer) -> FloatArray:
        """(B, U) Each model's mean loss on its user's samples, with their true labels."""
        state = self.state
        if (mask := state.has_model & ~state.is_loss_current).any():
            models = state.models[find_packed_indices(mask, trainer.backend)]
            self._evaluate_models(trainer, mask, models, np.arange(len(models)))
        if (mask := ~state.has_model).any():
            self._evaluate_models(trainer, mask, trainer.state.parameters, mask.nonzero()[0])
        state.is_loss_current = state.has_model
        return state.loss

    def _evaluate_models(
        self, trainer: Trainer, mask: BoolArray, models: DeviceArray, model_indices: IntArray
    ) -> None:
        (envs, users), is_flipped = mask.nonzero(), np.zeros(len(model_indices), bool)
        losses = trainer.evaluate_users(models, model_indices, envs, users, is_flipped)[0]
        self.state.loss[mask] = np.fmin(losses, trainer.population.loss_cap).clip(0)

    def compute_accuracies(self, trainer: Trainer, env_indices: IntArray) -> FloatArray:
        """(len(env_indices), U) Each model's accuracy on its user's test set."""
        state, population, accuracies = self.state, trainer.population, []
        for env_index in env_indices.tolist():
            rows = select_user_test_rows(population, self.episode.env_indices[env_index])
            models = state.models[env_index]
            if not (has_model := state.has_model[env_index]).all():
                parameters = trainer.state.parameters[env_index]
                models = self.xp.where(self.to_device(has_model[:, None]), models, parameters)
            envs = np.full(len(rows), env_index)
            outputs = to_numpy(trainer.compute_model_outputs(models, envs, rows, True))
            accuracies.append((outputs.argmax(axis=2) == population.test.targets[rows, 0]).mean(1))
        return np.array(accuracies)


def select_user_test_rows(population: Population, env_index: int) -> IntArray:
    """(U, `USER_TEST_SIZE`) For each user, rows of the test set with the user's own label mix.

    Classes that the test set lacks are left out of the mix, and a user that has only such classes
    gets the test set's own mix. A class's rows are taken in turn, and repeat once all are used.
    """
    counts, class_count = population.counts[env_index], population.class_count
    test_labels = population.test.targets[:, 0].astype(np.int64)
    class_sizes = np.bincount(test_labels, minlength=class_count)
    labels = population.train.targets[population.sample_indices[env_index], 0].astype(np.int64)
    bins = np.arange(len(counts)).repeat(counts) * class_count + labels
    mix = np.bincount(bins, minlength=len(counts) * class_count).reshape(-1, class_count)
    mix *= class_sizes > 0
    mix[~mix.any(axis=1)] = class_sizes
    bounds = np.rint(USER_TEST_SIZE * mix.cumsum(axis=1) / mix.sum(axis=1, keepdims=True))
    sizes = np.diff(bounds.astype(np.int64), prepend=0).ravel()
    classes = np.tile(np.arange(class_count), len(counts)).repeat(sizes)
    positions = (class_sizes.cumsum() - class_sizes)[classes]
    positions += np.arange(len(classes)) % class_sizes[classes]
    return test_labels.argsort(kind="stable")[positions].reshape(len(counts), USER_TEST_SIZE)
