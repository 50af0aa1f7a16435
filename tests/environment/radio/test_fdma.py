"""Shares of the band, against OFDMA in the limit and against SciPy's optimizer."""

import numpy as np
import pytest
from scipy import optimize, special

import wfl_gym
from support import assert_same, collect_episode, make, make_vec

DISTANCES, SAMPLES = np.array([60.0, 150, 260, 330]), np.array([20, 90, 50, 10])
CELL = {"users": 4, "blocks": 3, "distances": DISTANCES, "samples": SAMPLES.tolist(), "hidden": 2}
CELL |= {"multiple_access": "fdma", "action": "selection", "interference": [1e-8, 2e-8, 6e-8]}
CELL |= {"cycles_per_sample": 1e6, "capacitance": 0, "energy_limit": None}
BITS, BAND, DENSITY = 636_160, 3e6, 3e-8 / 1e6 + 10**-20.4


def compute_upload_time(shares, power, fading):
    sinr = power * DISTANCES**-2 / (DENSITY * BAND * shares)
    nats = np.log1p(sinr) if fading == "none" else np.exp(1 / sinr) * special.exp1(1 / sinr)
    return BITS * np.log(2) / (BAND * shares * nats)


def step_all_users(**settings):
    env = make("Digits", **CELL | settings)
    env.reset(seed=0)
    overhead = env.simulator.state.radio.overhead_delay[0].copy()
    info = env.step(np.ones(4, int))[4]
    return info, overhead, env.simulator.state.transition.schedule


def minimize(objective, start, bounds, *inequalities):
    constraints = [{"type": "ineq", "fun": f} for f in (lambda x: 1 - x[:4].sum(), *inequalities)]
    result = optimize.minimize(
        objective, start, method="SLSQP", bounds=bounds, constraints=constraints, tol=1e-12
    )
    # At this tolerance SLSQP may end in a failed line search (8), so feasibility is checked too.
    assert result.status in (0, 8)
    assert all(np.min(each["fun"](result.x)) > -1e-8 for each in constraints)
    return result


@pytest.mark.parametrize("name", ["DigitsNonIID", "DigitsBattery"])
@pytest.mark.parametrize(
    "settings", [{}, {"retransmission": "arq"}, {"error_model": "outage"}], ids=str
)
def test_equal_shares_of_as_many_senders_as_blocks_equal_ofdma(name, settings):
    settings = settings | {"interference": 3e-8, "rounds": 6}
    expected, actual = (
        collect_episode(make(name, multiple_access=scheme, **settings), lambda _: np.arange(5))
        for scheme in ("ofdma", "fdma")
    )
    for (expected_observation, _, expected_info), (observation, _, info) in zip(
        expected, actual, strict=True
    ):
        assert_same(info["received"], expected_info["received"])
        np.testing.assert_allclose(observation["success"], expected_observation["success"], 1e-6)
        for key in ("loss", "user_energy", "user_delay"):
            assert info[key] == pytest.approx(expected_info[key], rel=1e-9)


@pytest.mark.parametrize("fading", ["none", "average"])
@pytest.mark.parametrize("energy_limit", [None, 0.0016])
def test_min_delay_matches_scipy(fading, energy_limit):
    settings = {"fading": fading, "energy_limit": energy_limit, "delay_limit": 2}
    info, overhead, schedule = step_all_users(bandwidth_allocator="min-delay", **settings)

    def get_times(x):
        return compute_upload_time(x[:4], 0.01 * x[4:8], fading)

    result = minimize(
        lambda x: x[8],
        [0.25] * 4 + [0.3] * 4 + [2],
        [(0.01, 1)] * 8 + [(0, 5)],
        lambda x: x[8] - overhead - get_times(x),
        lambda x: 1 - 0.01 * x[4:8] * get_times(x) / (energy_limit or 1),
    )
    np.testing.assert_allclose(info["user_delay"], result.fun, rtol=1e-6)
    np.testing.assert_allclose(schedule.bandwidth[0] / 3, result.x[:4], atol=1e-5)
    assert (schedule.power.min() < 0.0099) == bool(energy_limit)


@pytest.mark.parametrize("fading", ["none", "average"])
@pytest.mark.parametrize("slack", [1.03, 2])
def test_min_energy_matches_scipy(fading, slack):
    fastest = step_all_users(bandwidth_allocator="min-delay", fading=fading, delay_limit=2)[0]
    deadline = slack * fastest["delay"]
    settings = {"fading": fading, "delay_limit": deadline}
    info, overhead, schedule = step_all_users(bandwidth_allocator="min-energy", **settings)
    result = minimize(
        lambda x: x[4:] @ (deadline - overhead),
        [0.25] * 4 + [1] * 4,
        [(0.01, 1)] * 4 + [(0.002, 1)] * 4,
        lambda x: deadline - overhead - compute_upload_time(x[:4], 0.01 * x[4:], fading),
    )
    assert info["energy"] == pytest.approx(0.01 * result.fun, rel=1e-5)
    np.testing.assert_allclose(info["user_delay"], deadline, rtol=1e-6)
    assert (schedule.power.max() > 0.00999) == (slack < 2)


def test_bandwidth_control_and_users_allocator_set_the_shares():
    class ByDistance(wfl_gym.BandwidthAllocator):
        def allocate_bandwidth(self, query, is_selected, request):
            return np.tile(DISTANCES, (len(is_selected), 1))

    info, overhead, _ = step_all_users(bandwidth_allocator=ByDistance, delay_limit=2)
    expected = overhead + compute_upload_time(DISTANCES / DISTANCES.sum(), 0.01, "average")
    np.testing.assert_allclose(info["user_delay"], expected, rtol=1e-7)
    env = make("Digits", controls="bandwidth", action_format="dict", delay_limit=2, **CELL)
    env.reset(seed=0)
    info = env.step({"selection": [1] * 4, "bandwidth": DISTANCES / 400})[4]
    np.testing.assert_allclose(info["user_delay"], expected, rtol=1e-7)


@pytest.mark.parametrize("allocator", ["min-delay", "min-energy"])
def test_allocators_divide_the_band_among_1000_users(allocator):
    settings = {"multiple_access": "fdma", "delay_limit": 30, "energy_limit": None}
    env = make_vec("Crowd", 2, bandwidth_allocator=allocator, action="selection", **settings)
    env.reset(seed=0)
    info = env.step(np.ones((2, 1000), int))[4]
    assert (info["transmitted"].sum(axis=1) > 980).all()
    np.testing.assert_allclose(env.simulator.state.transition.schedule.bandwidth.sum(axis=1), 100)
    for delay, is_sent in zip(info["user_delay"], info["transmitted"], strict=True):
        np.testing.assert_allclose(delay[is_sent], delay.max(), rtol=1e-5)


def test_uav_moves_by_the_round_duration_and_has_the_stated_channel():
    cell = {"distances": [150] * 15, "interference": 0, "downlink_interference": 0, "hidden": 2}
    env = make_vec(
        "Digits",
        300,
        path_loss="air-to-ground",
        controls="station_velocity",
        action_format="dict",
        **cell,
    )
    first = env.reset(seed=0)[0]["position"]
    loss_db = -10 * np.log10(env.simulator.state.radio.path_gain)
    excess_db = loss_db - (20 * np.log10(np.hypot(150, 100) * 2e9) - 147.558)
    assert np.unique(excess_db.round(2)).tolist() == [1, 20]
    expected = 1 / (1 + 9.61 * np.exp(-0.16 * (np.degrees(np.arctan(100 / 150)) - 9.61)))
    assert (excess_db < 10).mean() == pytest.approx(expected, abs=0.02)
    action = {"assignment": np.tile(np.arange(9), (300, 1)), "station_velocity": [[20, -20]] * 300}
    observation, *_, info = env.step(action)
    moved = info["delay"][:, None] * np.array([20, -20]) / np.sqrt(2)  # the speed is at most 20
    np.testing.assert_allclose(500 * (first - observation["position"])[:, 0], moved, atol=1e-3)


@pytest.mark.parametrize("allocator", ["min-delay", "min-energy"])
def test_allocator_drops_the_widest_user_if_not_all_can_finish(allocator):
    fastest, _, schedule = step_all_users(bandwidth_allocator="min-delay", delay_limit=2)
    info = step_all_users(bandwidth_allocator=allocator, delay_limit=0.99 * fastest["delay"])[0]
    assert np.flatnonzero(~info["transmitted"]).tolist() == [schedule.bandwidth.argmax()]
    assert info["infeasible"] == 1
