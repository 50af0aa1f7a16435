"""Converting a decoded action to the round's schedule."""

from collections.abc import Sequence

import numpy as np

from wfl_gym.components.base import Component, is_overridden
from wfl_gym.mdp.layout import Action, ActionLayout
from wfl_gym.radio.links.model import Workload
from wfl_gym.radio.links.query import find_assigned_users
from wfl_gym.radio.links.request import LinkRequest
from wfl_gym.radio.links.transmissions import LIMIT_TOLERANCE, Transmissions
from wfl_gym.radio.multiple_access import MultipleAccess
from wfl_gym.radio.radio import Radio
from wfl_gym.state import UNASSIGNED, State
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel


class Scheduler:
    """Writes `transition.controls` and `transition.schedule`.

    Attributes:
        request: The round's operating point, which the components' controls decide.
        workload: Each user's work under that request, or None if it is the default.
    """

    def __init__(
        self,
        layout: ActionLayout,
        state: State,
        radio: Radio,
        components: Sequence[Component],
    ) -> None:
        self.layout, self.state, self.radio = layout, state, radio
        self._controllers = [c for c in components if is_overridden(c.apply_controls, Component)]
        scheme = radio.query.multiple_access
        self._uses_observed_links = not (
            self._controllers or is_overridden(scheme.divide_band, MultipleAccess)
        )
        self._are_links_independent = not (
            radio.has_dependent_losses or is_overridden(scheme.adjust_transmissions, MultipleAccess)
        )
        self.request = LinkRequest()
        self.workload: Workload | None = None

    def plan_round(self, action: Action) -> None:
        layout, state, radio, query = self.layout, self.state, self.radio, self.radio.query
        schedule, links, choice = state.transition.schedule, state.radio.links, action.choice
        duplicate_count = None
        if layout.controls:
            if layout.has_entry_controls:
                choice, duplicate_count = self._remove_duplicates(action)
            self.store_controls(action._replace(choice=choice))
        request, assignment = self.request, choice
        if self._controllers or not self._uses_observed_links:
            request = self.request = self._collect_request()
        if layout.kind != "assignment":
            success = state.observation["success"]
            if self._controllers and not layout.scenario.resources.divides_band:
                links = query.fill_links(query.compute_workload(request), request)
                success = (1 - links.error_rate) * links.feasible
            assignment = layout.compute_assignments(choice, state.observation["samples"], success)
        if not self._uses_observed_links:
            is_selected = find_assigned_users(assignment, layout.scenario.users)
            self.workload, links = query.plan_links(is_selected, request)
        _fill_schedule(assignment, *links, *schedule[:5], *schedule[-2:])
        if duplicate_count is not None:
            schedule.duplicate_count[:] = duplicate_count
        if self.workload is not None:
            is_sent, level = schedule.block != UNASSIGNED, request.compression_level
            schedule.compression_level[:] = 0 if level is None else level * is_sent
            schedule.bandwidth[:] = self.workload.width * is_sent
        if self._are_links_independent:
            if request.deadline is not None:  # the clock then stops the late users' work
                is_late = schedule.delay > request.deadline * (1 + LIMIT_TOLERANCE)
                schedule.error_rate[is_late] = 1
                np.minimum(schedule.delay, request.deadline, out=schedule.delay, where=~is_late)
            return
        users = layout.scenario.users
        envs = np.arange(len(assignment))[:, None]
        blocks = schedule.block[envs, np.minimum(assignment, users - 1)]
        assignment = np.where(blocks == np.arange(blocks.shape[1]), assignment, users)
        workload = self.workload or query.compute_workload(request)
        sent = Transmissions(query, assignment[:, None], links, workload, request.deadline)
        for values, target in zip(
            (sent.power, *sent.compute_costs()),
            (schedule.power, schedule.delay, schedule.energy),
            strict=True,
        ):
            sent.scatter(values, target, 0)
        if radio.predicts_error_rates:
            sent.scatter(
                sent.predict_error_rates(True, radio.sample_true_power), schedule.error_rate, 1
            )
        radio.transmissions = sent

    def store_controls(self, action: Action) -> None:
        """A user without an entry in the assignment keeps the default of a `per_user` control."""
        layout, stored = self.layout, self.state.transition.controls
        for name, values in action.controls.items():
            control = layout.controls[name]
            if control.per_user and layout.has_entry_controls:
                envs, entries = np.nonzero(action.choice < layout.scenario.users)
                stored[name][:] = control.default
                stored[name][envs, action.choice[envs, entries]] = values[envs, entries]
            else:
                stored[name][:] = values

    def _collect_request(self) -> LinkRequest:
        request = LinkRequest()
        for component in self._controllers:
            component.apply_controls(request)
        return request

    def _remove_duplicates(self, action: Action) -> tuple[IntArray, IntArray]:
        """The assignment with each user on its best entry, and the number of entries removed.

        Each of a user's entries has its own controls, so each needs its own link.
        """
        assignment, users, query = action.choice, self.layout.scenario.users, self.radio.query
        occurrence = _count_occurrences(assignment, users)
        if not occurrence.any():
            return assignment, occurrence[:, 0]
        cost = np.zeros(assignment.shape)
        for index in range(occurrence.max() + 1):
            candidate = np.where(occurrence == index, assignment, users)
            self.store_controls(action._replace(choice=candidate))
            request, (envs, entries) = self._collect_request(), np.nonzero(candidate < users)
            width = 1.0 * find_assigned_users(candidate, users)
            links = query.fill_links(query.compute_workload(request)._replace(width=width), request)
            link = envs, candidate[envs, entries], np.minimum(entries, links.power.shape[2] - 1)
            cost[envs, entries] = np.where(links.feasible[link], links.error_rate[link], 2)
        order, is_repeated = cost.argsort(axis=1, kind="stable"), np.empty(cost.shape, bool)
        ranks = _count_occurrences(np.take_along_axis(assignment, order, axis=1), users)
        np.put_along_axis(is_repeated, order, ranks > 0, axis=1)
        return np.where(is_repeated, users, assignment), is_repeated.sum(axis=1)


def _count_occurrences(assignment: IntArray, user_count: int) -> IntArray:
    """(B, C) The number of earlier entries that name the same user."""
    occurrence = np.zeros_like(assignment)
    _fill_occurrences(assignment, np.zeros((len(assignment), user_count), np.int64), occurrence)
    return occurrence


@kernel
def _fill_occurrences(assignment: IntArray, counts: IntArray, occurrence: IntArray) -> None:
    for env in range(len(assignment)):
        for entry, user in enumerate(assignment[env]):
            if user < counts.shape[1]:
                occurrence[env, entry] = counts[env, user]
                counts[env, user] += 1


@kernel
def _fill_schedule(
    assignment: IntArray,
    link_power: FloatArray,
    link_error_rate: FloatArray,
    link_delay: FloatArray,
    link_energy: FloatArray,
    feasible: BoolArray,
    block: IntArray,
    power: FloatArray,
    error_rate: FloatArray,
    delay: FloatArray,
    energy: FloatArray,
    duplicate_count: IntArray,
    infeasible_count: IntArray,
) -> None:
    """A user that is named twice keeps its best feasible link, or the first on a tie."""
    for env in range(len(block)):
        duplicate_count[env] = infeasible_count[env] = 0
        for user in range(block.shape[1]):
            block[env, user], error_rate[env, user] = UNASSIGNED, 1.0
            power[env, user] = delay[env, user] = energy[env, user] = 0.0
        for entry in range(assignment.shape[1]):
            user = assignment[env, entry]
            if not 0 <= user < block.shape[1]:
                continue
            i, link = (env, user), (env, user, min(entry, feasible.shape[2] - 1))
            if block[i] != UNASSIGNED:
                duplicate_count[env] += 1
                if not feasible[link] or (power[i] > 0 and error_rate[i] <= link_error_rate[link]):
                    continue
            block[i] = entry
            if feasible[link]:
                power[i], error_rate[i] = link_power[link], link_error_rate[link]
                delay[i], energy[i] = link_delay[link], link_energy[link]
        for user in range(block.shape[1]):
            if power[env, user] == 0 and block[env, user] != UNASSIGNED:
                infeasible_count[env] += 1
                block[env, user] = UNASSIGNED
