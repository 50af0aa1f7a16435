"""The layout of an action: its space, and its conversion from and to the values that it holds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from wfl_gym.matching import match
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import Array, BoolArray, FloatArray, IntArray
from wfl_gym.utils.errors import make_unknown_name_error
from wfl_gym.utils.jit import kernel

PRIORITY_SCALE = 6.0


def compute_priority_values(samples: FloatArray, priority: FloatArray) -> FloatArray:
    """The users' values in the matching, for priorities from −1 to 1."""
    return samples * np.exp(PRIORITY_SCALE * priority.astype(np.float64))


class Action(NamedTuple):
    """A batch of decoded actions."""

    choice: Array
    """The assignments (B, C), or the selections or priorities (B, U)."""
    controls: dict[str, Array]
    """Each control in its own units. With `has_entry_controls`, a `per_user` one is (B, C)."""

    def select_envs(self, env_slice: slice) -> "Action":
        return Action(self.choice[env_slice], {k: v[env_slice] for k, v in self.controls.items()})


class ActionLayout:
    """The choice of users, followed by the controls in the order of their declaration.

    Attributes:
        kind: The setting `action`.
        space: One env's action space.
        has_entry_controls: Whether a `per_user` control has a value for each entry of an
            assignment, as in the flat format, and not for each user.
    """

    def __init__(self, scenario: ResolvedScenario) -> None:
        self.scenario, self.kind, self.controls = (
            scenario,
            scenario.action,
            scenario.action_controls,
        )
        self.is_dict, is_assignment = scenario.action_format == "dict", self.kind == "assignment"
        self.has_entry_controls = is_assignment and not self.is_dict
        self.choice_length = scenario.resource_count if is_assignment else scenario.users
        self._choice_sizes = np.full(self.choice_length, scenario.users + 1 if is_assignment else 2)
        self._accepts_short_choices = is_assignment and scenario.resources.is_pooled
        self._label = f'action="{self.kind}"'
        user_length = self.choice_length if self.has_entry_controls else scenario.users
        self._lengths = {k: user_length if c.per_user else c.size for k, c in self.controls.items()}
        self._stops = np.cumsum([self.choice_length, *self._lengths.values()]).tolist()
        self._levels = {name: control.compute_levels() for name, control in self.controls.items()}
        level_counts = [np.full(self._lengths[k], len(v)) for k, v in self._levels.items()]
        self._sizes = np.concatenate([self._choice_sizes, *level_counts])
        self.space: Any = self._create_array_space(
            self._choice_sizes if self.is_dict else self._sizes
        )
        if self.is_dict:
            entries = [(name, self._create_control_space(name)) for name in self.controls]
            self.space = spaces.Dict([(self.kind, self.space), *entries])

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for layouts whose actions are interchangeable."""
        return self.kind, self.is_dict, self.choice_length, list(self.controls.items())

    def pad_space(self, others: Sequence[Self]) -> Any:
        """The flat space of a cell with the most users and the most entries of `others`."""
        scenario = max(others, key=lambda layout: layout.scenario.resource_count).scenario
        user_count = max(layout.scenario.users for layout in others)
        return type(self)(scenario.model_copy(update={"users": user_count})).space

    def crop_actions(self, actions: Array) -> Array:
        """This layout's flat actions, from those of a result of `pad_space`."""
        is_padded = np.array([True, *(control.per_user for control in self.controls.values())])
        lengths = np.array([self.choice_length, *self._lengths.values()])
        padded = lengths + is_padded * (actions.shape[1] - lengths.sum()) // is_padded.sum()
        parts = [
            actions[:, i : i + n] for i, n in zip(padded.cumsum() - padded, lengths, strict=True)
        ]
        return np.hstack([np.minimum(parts[0], self._choice_sizes - 1), *parts[1:]])

    def decode_actions(self, actions: Any, num_envs: int | None = None) -> Action:
        """A batch from `num_envs` actions, or from one if it is None.

        A finite value outside a `Box` is clipped. Any other invalid action raises a `ValueError`.
        """
        if self.is_dict:
            return self._decode_dict(actions, num_envs)
        if not self.controls:
            return Action(self._decode_choice(actions, num_envs), {})
        batch = _convert_array(actions, self._stops[-1], num_envs, self._label)
        entries, controls = self._convert_entries(batch, self._sizes), {}
        for index, (name, control) in enumerate(self.controls.items()):
            part = entries[:, self._stops[index] : self._stops[index + 1]]
            is_box = self.kind == "priority"
            controls[name] = control.scale_from_unit(part) if is_box else self._levels[name][part]
        return Action(np.ascontiguousarray(entries[:, : self.choice_length]), controls)

    def encode_actions(self, action: Action) -> Any:
        """The inverse of `decode_actions`. A missing control takes its default, a control that
        this layout lacks is dropped, and a discrete action takes the nearest level."""
        controls = self._add_defaults(action.controls, len(action.choice))
        if self.is_dict:
            typed = {
                name: values.astype(self.space[name].dtype) for name, values in controls.items()
            }
            return {self.kind: action.choice} | typed
        parts = [action.choice]
        for name, values in controls.items():
            levels = self._levels[name]
            if self.kind == "priority":
                parts.append(self.controls[name].scale_to_unit(values))
            else:
                parts.append(np.searchsorted((levels[1:] + levels[:-1]) / 2, values))
        return np.hstack(parts) if controls else action.choice

    def round_control_up(self, name: str, values: FloatArray) -> FloatArray:
        """The lowest values of a control from `values` on that an action can hold exactly."""
        if self.is_dict or self.kind == "priority":
            return values
        levels = self._levels[name]
        return levels[np.searchsorted(levels[:-1], values - 1e-9)]

    def encode_assignments(
        self, assignment: IntArray, controls: Mapping[str, Any], by_entry: bool = False
    ) -> Any:
        """The actions that encode `assignment`. Its `per_user` controls are (B, U), or with
        `by_entry` of its own shape. Any `kind` but "assignment" needs a pooled uplink."""
        scenario, controls = self.scenario, dict(controls)
        envs, user_count = np.arange(len(assignment))[:, None], scenario.users

        def scatter_to_users(values: Any, fill_value: float) -> Array:
            by_user = np.full((len(assignment), user_count + 1), fill_value)
            by_user[envs, assignment] = values
            return by_user[:, :-1]

        per_user = [
            name for name in controls.keys() & self.controls if self.controls[name].per_user
        ]
        is_short = assignment.shape[1] < scenario.resource_count
        if by_entry and (is_short or not self.has_entry_controls):
            by_entry = False
            for name in per_user:
                controls[name] = scatter_to_users(
                    controls[name], float(self.controls[name].default)
                )
        if self.kind != "assignment":
            choice = (
                scatter_to_users(1, 0) if self.kind == "selection" else scatter_to_users(1.0, -1.0)
            )
            return self.encode_actions(Action(choice, controls))
        assignment = self._pad_assignments(assignment)
        for name in per_user if self.has_entry_controls and not by_entry else ():
            by_user = np.broadcast_to(controls[name], (len(assignment), user_count))
            controls[name] = by_user[envs, np.minimum(assignment, user_count - 1)]
        return self.encode_actions(Action(assignment, controls))

    def compute_assignments(
        self, choice: Array, samples: FloatArray, success: FloatArray
    ) -> IntArray:
        """The assignments (B, C) for `choice`, given the observation's `samples` and `success`.

        The paper's matching runs among the selected users, or with the values K_i·exp(6·a_i). On a
        pooled uplink the selected users send, or those with a_i ≥ 0.
        """
        if self.kind == "assignment":
            return choice
        resources, users = self.scenario.resources, self.scenario.users
        minimum = self.scenario.min_priority
        if resources.is_pooled:
            is_selected = choice > 0 if self.kind == "selection" else choice >= (minimum or 0)
            if not resources.divides_band:  # there, a link depends on the selection
                is_selected &= success[:, :, 0] > 0
            return np.where(is_selected, np.arange(users), users)
        if self.kind == "selection":
            return match(samples * choice, success)
        values = compute_priority_values(samples, choice)
        return match(values if minimum is None else values * (choice >= minimum), success)

    def compute_masks(self, feasible: BoolArray) -> BoolArray:
        """MaskablePPO's flat masks (B, …), from the `feasible` links (B, U, columns)."""
        if self.kind == "priority" or self.is_dict:
            raise ValueError('masks need action_format="flat", and action="priority" has no masks')
        if self.kind == "selection":
            can_send = feasible.any(axis=2)
            masks = np.stack([np.ones_like(can_send), can_send], axis=2)
        else:
            columns = np.minimum(np.arange(self.choice_length), feasible.shape[2] - 1)
            with_idle = np.concatenate([feasible, np.ones_like(feasible[:, :1])], axis=1)
            masks = with_idle.transpose(0, 2, 1)[:, columns]
        controls = np.ones((len(masks), self._sizes[self.choice_length :].sum()), bool)
        return np.hstack([masks.reshape(len(masks), -1), controls])

    def find_entry_owners(self, choice_owners: IntArray) -> IntArray:
        """The owner of each entry of a flat action, given those of the choice's entries. A control
        that is not `per_user` belongs to owner 0."""
        parts = [
            choice_owners if control.per_user else np.zeros(control.size, np.int64)
            for control in self.controls.values()
        ]
        return np.concatenate([choice_owners, *parts])

    def _create_array_space(self, sizes: IntArray) -> spaces.Space[Any]:
        if self.kind == "priority":
            return spaces.Box(-1, 1, sizes.shape)
        if self.kind == "selection" and len(sizes) == self.choice_length:
            return spaces.MultiBinary(len(sizes))
        return spaces.MultiDiscrete(sizes)

    def _create_control_space(self, name: str) -> spaces.Box:
        control, shape = self.controls[name], (self._lengths[name],)
        # float64 keeps a default, or a deadline that is exactly a link's delay, as it is.
        return spaces.Box(
            control.low, control.high, shape, np.int64 if control.integer else np.float64
        )

    def _decode_choice(self, choice: Any, num_envs: int | None) -> Array:
        if self._accepts_short_choices:
            choice = self._pad_assignments(np.asarray(choice))
        batch = _convert_array(choice, self.choice_length, num_envs, self._label)
        return self._convert_entries(batch, self._choice_sizes)

    def _pad_assignments(self, assignment: Array) -> Array:
        """On a pooled uplink, an assignment may list just its users."""
        if not assignment.ndim or assignment.shape[-1] >= self.choice_length:
            return assignment
        shape = *assignment.shape[:-1], self.choice_length - assignment.shape[-1]
        return np.concatenate([assignment, np.full(shape, self.scenario.users)], axis=-1)

    def _decode_dict(self, actions: Any, num_envs: int | None) -> Action:
        if not isinstance(actions, Mapping) or self.kind not in actions:
            raise ValueError(f'action_format="dict" takes a dict with the key "{self.kind}"')
        controls = {}
        for name in actions.keys() - {self.kind}:
            if name not in self.controls:
                raise make_unknown_name_error("control", name, self.controls)
            control = self.controls[name]
            values = _convert_array(actions[name], self._lengths[name], num_envs, f"control {name}")
            controls[name] = np.clip(values, control.low, control.high, dtype=np.float64)
            if control.integer and (values != controls[name].round()).any():
                raise ValueError(
                    f"control {name} takes integers from {control.low:g} to {control.high:g}"
                )
        choice = self._decode_choice(actions[self.kind], num_envs)
        return Action(choice, self._add_defaults(controls, len(choice)))

    def _add_defaults(self, controls: Mapping[str, Any], num_envs: int) -> dict[str, Array]:
        return {
            name: np.full(
                (num_envs, self._lengths[name]), controls.get(name, control.default), float
            )
            for name, control in self.controls.items()
        }

    def _convert_entries(self, batch: Array, sizes: IntArray) -> Array:
        if self.kind == "priority":
            return np.minimum(np.maximum(batch, -1.0), 1.0, dtype=np.float64)
        entries = batch
        if batch.dtype.kind == "f":
            # A fraction, or a float too large to convert, becomes −1 and is rejected below.
            entries = np.where((batch == batch.round()) & (abs(batch) < 2**31), batch, -1)
        entries = np.ascontiguousarray(entries, np.int64)
        if (index := _find_invalid_entry(entries, sizes)) >= 0:
            entry = index % len(sizes)
            raise ValueError(
                f"entry {entry} of the action is {batch.flat[index]}, "
                f"not an integer from 0 to {sizes[entry] - 1}"
            )
        return entries


def _convert_array(values: Any, length: int, num_envs: int | None, label: str) -> Array:
    """(B, `length`) finite numbers."""
    batch = np.asarray(values)
    kind = batch.dtype.kind
    if kind not in "iubf":
        hint = ': a dict needs action_format="dict"' * isinstance(values, Mapping)
        raise ValueError(f"an action must hold numbers (got {values!r:.80}){hint}")
    if num_envs is None:
        batch = batch[None]
    elif batch.shape[:1] != (num_envs,):
        raise ValueError(
            f"expected {num_envs} actions of shape ({length},); got shape {batch.shape}"
        )
    if batch.shape[1:] != (length,):
        raise ValueError(f"{label} takes shape ({length},), and got {batch.shape[1:]}")
    if kind == "f" and not np.isfinite(batch).all():
        env_index, entry = np.argwhere(~np.isfinite(batch))[0]
        raise ValueError(f"{label}: entry {entry} of the action is {batch[env_index, entry]}")
    return batch


@kernel
def _find_invalid_entry(actions: IntArray, sizes: IntArray) -> int:
    for env in range(len(actions)):
        for entry in range(len(sizes)):
            if not 0 <= actions[env, entry] < sizes[entry]:
                return env * len(sizes) + entry
    return -1
