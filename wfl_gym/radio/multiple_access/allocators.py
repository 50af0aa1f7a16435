"""Solvers for the shares of the band under FDMA."""

import math
from typing import Any

import numpy as np

from wfl_gym.components.base import Component, validate_array
from wfl_gym.radio.links import curves
from wfl_gym.radio.links.curves import interpolate_curve
from wfl_gym.radio.links.model import read_broadcast, stack_tables, to_matrix
from wfl_gym.radio.links.query import LinkQuery
from wfl_gym.radio.links.request import LinkRequest
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel, subroutine

_BISECTION_STEPS = 44
_MARGIN = 1e-8  # keeps an upload that is planned to end at the deadline before it
# The rows of a sender's terms, for one block and at its power limit
_START, _PAYLOAD, _SINR, _SINR_PER_WATT, _AFFORDABLE_CAPACITY = range(5)


class BandwidthAllocator(Component):
    """Divides the band among the selected users. This base gives equal shares."""

    method_name = "allocate_bandwidth"

    def allocate_bandwidth(
        self, query: LinkQuery, is_selected: BoolArray, request: LinkRequest
    ) -> FloatArray:
        """(B, U) Weights, which are normalized over the users in `is_selected` (B, U).

        It may also set `request.power` or `request.max_power`. Rules call it outside any episode,
        so it must depend only on its arguments and on `self.scenario`.
        """
        return 1.0 * is_selected

    def validate_result(self, result: Any, *arguments: Any) -> FloatArray:
        weights = validate_array(result, (self.scenario.users,), self.num_envs)
        arguments[2].validate_fields(self.scenario, self.num_envs)
        selected_weights = np.where(arguments[1], weights, 0.0)
        if not ((selected_weights >= 0) & (selected_weights < np.inf)).all():
            raise ValueError("gave a selected user a weight that is negative, NaN or infinite")
        return selected_weights


class MinDelay(BandwidthAllocator):
    """All senders finish together, at the earliest time (Shi, Zhou and Niu, arXiv:2007.07174).

    If they cannot all meet `delay_limit`, those that need the most bandwidth get no share.
    """

    def check_scenario(self) -> None:
        if self.scenario.error_model == "outage":
            raise ValueError(
                f"bandwidth_allocator={self.scenario.bandwidth_allocator!r} needs "
                'error_model="waterfall": under the outage model, every upload takes upload_time'
            )

    def allocate_bandwidth(
        self, query: LinkQuery, is_selected: BoolArray, request: LinkRequest
    ) -> FloatArray:
        return solve_shares(query, is_selected, request, minimizes_energy=False)[0]


class MinEnergy(MinDelay):
    """The least total energy that meets the deadline (Zeng et al., arXiv:1907.06040).

    Each sender lowers its power to finish exactly then.
    """

    def check_scenario(self) -> None:
        super().check_scenario()
        if self.scenario.delay_limit is None or "power" in self.scenario.action_controls:
            raise ValueError(
                'bandwidth_allocator="min-energy" needs a delay_limit and power_control=False: '
                "it sets the power that finishes each upload at the deadline"
            )

    def allocate_bandwidth(
        self, query: LinkQuery, is_selected: BoolArray, request: LinkRequest
    ) -> FloatArray:
        widths, request.max_power = solve_shares(query, is_selected, request, minimizes_energy=True)
        return widths


def solve_shares(
    query: LinkQuery, is_selected: BoolArray, request: LinkRequest, minimizes_energy: bool
) -> tuple[FloatArray, FloatArray]:
    """(B, U) Each user's width in blocks, and the limit on its power (W)."""
    model, workload = query.model, query.compute_workload(request)
    capacity, _, affordable = model.tables
    prices, deadline = capacity, model.max_delay
    if minimizes_energy:
        prices = stack_tables(curves.tabulate_sinr_at_price, model.uplink_laws)
        deadline = deadline if request.deadline is None else np.minimum(deadline, request.deadline)
    widths, power_limits = np.zeros(is_selected.shape), np.full(is_selected.shape, np.inf)
    arguments: tuple[Any, ...] = (
        *(capacity, affordable, prices, minimizes_energy, float(query.scenario.blocks)),
        *(to_matrix(deadline), np.ascontiguousarray(is_selected)),
        to_matrix(query.state.sinr[:, :, 0] / model.max_power),
        *map(to_matrix, (workload.overhead_delay, workload.payload, workload.max_power)),
        to_matrix(workload.energy_budget - workload.compute_energy),
        to_matrix(1.0 if request.power is None else request.power),
        *(np.empty((is_selected.shape[1], 5)), np.empty(is_selected.shape[1], np.int64)),
        *(widths, power_limits),
    )
    _solve_shares(*arguments)
    return widths, power_limits


@subroutine
def compute_min_width(affordable: FloatArray, terms: FloatArray, end_time: float) -> float:
    """The least width at which a sender finishes by `end_time`, within its power and energy."""
    upload_time = end_time - terms[_START]
    headroom = terms[_SINR] * upload_time / terms[_PAYLOAD]
    if not headroom > 1:
        return math.inf
    at_max_power = terms[_SINR] / interpolate_curve(affordable, math.log(headroom))
    return max(at_max_power, terms[_PAYLOAD] / (upload_time * terms[_AFFORDABLE_CAPACITY]))


@kernel
def _solve_shares(
    capacity_tables: FloatArray,
    affordable_tables: FloatArray,
    price_tables: FloatArray,
    minimizes_energy: bool,
    total_width: float,
    deadlines: FloatArray,
    is_selected: BoolArray,
    sinr_per_watt: FloatArray,
    overhead_delay: FloatArray,
    payload: FloatArray,
    max_power: FloatArray,
    upload_budget: FloatArray,
    power_fraction: FloatArray,
    terms: FloatArray,
    senders: IntArray,
    widths: FloatArray,
    power_limits: FloatArray,
) -> None:
    for env in range(len(is_selected)):
        law = min(env, len(capacity_tables) - 1)
        capacity, affordable = capacity_tables[law], affordable_tables[law]
        deadline, count = read_broadcast(deadlines, env, env) * (1 - _MARGIN), 0
        for user in range(is_selected.shape[1]):
            if not is_selected[env, user]:
                continue
            row, fraction = terms[count], read_broadcast(power_fraction, env, user)
            row[_START] = read_broadcast(overhead_delay, env, user)
            row[_PAYLOAD] = read_broadcast(payload, env, user)
            row[_SINR_PER_WATT] = sinr_per_watt[env, user]
            row[_SINR] = row[_SINR_PER_WATT] * read_broadcast(max_power, env, user) * fraction
            headroom = (
                read_broadcast(upload_budget, env, user) * row[_SINR_PER_WATT] / row[_PAYLOAD]
            )
            if headroom > 1 and fraction > 0:
                # On its energy budget, a link's SINR does not depend on its width.
                limit = fraction * interpolate_curve(affordable, math.log(headroom))
                row[_AFFORDABLE_CAPACITY] = interpolate_curve(capacity, math.log(limit))
                width = compute_min_width(affordable, row, deadline)
                if width <= total_width:
                    senders[count], widths[env, user], count = user, width, count + 1
        count = _drop_widest(total_width, terms, senders[:count], widths[env])
        env_terms, users, env_widths = terms[:count], senders[:count], widths[env]
        if minimizes_energy:
            _minimize_energy(
                *(capacity, price_tables[law], total_width, deadline),
                *(env_terms, users, env_widths, power_limits[env]),
            )
        else:
            _minimize_delay(capacity, affordable, total_width, env_terms, users, env_widths)


@subroutine
def _drop_widest(total_width: float, terms: FloatArray, users: IntArray, widths: FloatArray) -> int:
    """Remove the users of the greatest `widths` until the rest fit, and return their count."""
    count, required_width = len(users), widths.sum()
    while required_width > total_width:
        widest = 0
        for i in range(count):
            widest = i if widths[users[i]] > widths[users[widest]] else widest
        required_width -= widths[users[widest]]
        widths[users[widest]], count = 0.0, count - 1
        users[widest] = users[count]
        for term in range(terms.shape[1]):
            terms[widest, term] = terms[count, term]
    return count


@subroutine
def _minimize_delay(
    capacity: FloatArray,
    affordable: FloatArray,
    total_width: float,
    terms: FloatArray,
    users: IntArray,
    widths: FloatArray,
) -> None:
    """Bisects the common end time, which lies between the last start and that of equal shares."""
    low = high = 0.0
    for row in terms:
        width = total_width / len(users)
        rate = interpolate_curve(capacity, math.log(row[_SINR] / width))
        upload_time = row[_PAYLOAD] / (width * min(rate, row[_AFFORDABLE_CAPACITY]))
        low, high = max(low, row[_START]), max(high, row[_START] + upload_time)
    for _ in range(_BISECTION_STEPS):
        middle, required_width = (low + high) / 2, 0.0
        for row in terms:
            required_width += compute_min_width(affordable, row, middle)
        low, high = (middle, high) if required_width > total_width else (low, middle)
    for i in range(len(users)):
        widths[users[i]] = compute_min_width(affordable, terms[i], high)


@subroutine
def _minimize_energy(
    capacity: FloatArray,
    sinr_at_price: FloatArray,
    total_width: float,
    deadline: float,
    terms: FloatArray,
    users: IntArray,
    widths: FloatArray,
    power_limits: FloatArray,
) -> None:
    """Bisects the ln of the energy that a further block would save. `widths` holds the minima."""
    low, high = -80.0, 80.0
    for step in range(_BISECTION_STEPS + 1):
        is_final = step == _BISECTION_STEPS
        log_price, required_width = high if is_final else (low + high) / 2, 0.0
        for i in range(len(users)):
            upload_time, gain = deadline - terms[i, _START], terms[i, _SINR_PER_WATT]
            log_sinr = interpolate_curve(sinr_at_price, log_price + math.log(gain / upload_time))
            width = terms[i, _PAYLOAD] / (upload_time * interpolate_curve(capacity, log_sinr))
            required_width += max(width, widths[users[i]])
            if is_final and width > widths[users[i]]:
                widths[users[i]], power_limits[users[i]] = width, math.exp(log_sinr) * width / gain
        low, high = (log_price, high) if required_width > total_width else (low, log_price)


BANDWIDTH_ALLOCATORS: dict[str, type[BandwidthAllocator]] = {
    "equal": BandwidthAllocator,
    "min-delay": MinDelay,
    "min-energy": MinEnergy,
}
