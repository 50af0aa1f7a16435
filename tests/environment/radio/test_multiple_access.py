"""Simulated frequencies against closed forms, and each model against OFDMA in its limit."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import wfl_gym
from support import assert_same, collect_episode, make, make_vec
from wfl_gym.radio.channels.path_loss import UrbanMacro, UrbanMicro
from wfl_gym.radio.layout import get_station_positions
from wfl_gym.radio.links.transmissions import Transmissions

ENV_COUNT, ROUND_COUNT = 1000, 40
TOLERANCE = 0.008  # over three standard errors of a frequency
# At 1 m the mean SINR is max_power.
UNIT_CELL = {"blocks": 1, "interference": 1.0, "noise_dbm_per_hz": -220, "model": "linear"}
UNIT_CELL |= {"delay_limit": None, "energy_limit": None, "samples": 1, "rounds": ROUND_COUNT}


def get_unit_cell(*sinrs, **settings):
    return (
        UNIT_CELL
        | {"users": len(sinrs), "distances": [1] * len(sinrs), "max_power": sinrs}
        | settings
    )


def collect_infos(action, settings):
    """Each info key's values, (rounds, envs, …), under a fixed action."""
    env = make_vec("Regression", ENV_COUNT, **settings)
    env.reset(seed=0)
    infos = [env.step(np.tile(action, (ENV_COUNT, 1)))[4] for _ in range(ROUND_COUNT - 1)]
    return {key: np.array([info[key] for info in infos]) for key in infos[0]}


def get_links(**settings):
    env = make("Regression", **settings)
    env.reset(seed=0)
    return env.links


@pytest.mark.parametrize("action", [[0, 1], [1, 0]])
def test_noma_success_frequencies_match_quadrature(action):
    received = collect_infos(action, get_unit_cell(20, 5, multiple_access="noma"))["received"]
    assert received.mean(axis=(0, 1)) == pytest.approx([0.607950, 0.354718], abs=TOLERANCE)
    assert received[..., 0][received[..., 1]].all()  # decoding stops at the first failure


def test_noma_with_three_users_and_no_fading_multiplies_success_probabilities():
    settings = get_unit_cell(4, 60, 15, multiple_access="noma", users_per_block=3, fading="none")
    expected = np.exp(-(10**0.0023) / np.array([60 / 20, 15 / 5, 4])).cumprod()[[2, 0, 1]]
    received = collect_infos([0, 1, 2], settings)["received"]
    assert received.mean(axis=(0, 1)) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("settings", "idle_count"),
    [
        ({"multiple_access": "noma"}, 5),
        ({"multiple_access": "noma", "users_per_block": 1}, 0),
        ({"retransmission": "arq:max_attempts=1"}, 0),
        ({"retransmission": "harq:max_attempts=1"}, 0),
        ({"fading_model": "nakagami", "nakagami_shape": 1}, 0),
        ({"max_power": [0.01] * 15, "cpu_hz": [1e9] * 15, "battery_capacity": [9] * 15}, 0),
    ],
)
@pytest.mark.parametrize("name", ["DigitsNonIID", "DigitsFading"])
def test_limiting_case_equals_ofdma(name, settings, idle_count):
    expected = collect_episode(make(name, rounds=8), lambda _: np.arange(5))
    actual = collect_episode(
        make(name, rounds=8, **settings), lambda _: [*range(5), *[15] * idle_count]
    )
    for (_, _, expected_info), (_, _, info) in zip(expected, actual, strict=True):
        assert_same(info["received"], expected_info["received"])
        for key in ("loss", "energy", "delay"):
            assert info[key] == pytest.approx(expected_info[key], rel=1e-6)


class CrossGains(wfl_gym.PathLoss):
    def create_state(self, *_):
        return {}  # so that the envs step together

    def compute_gain(self, distance, position):
        return np.broadcast_to(np.array([20, 1, 0.5, 2])[:, None], distance.shape) / 20


def test_other_cells_interference_matches_closed_form(monkeypatch):
    # A user's component enables the quadrature of predicted error rates, which decides no packet.
    predict = Transmissions.predict_error_rates
    monkeypatch.setattr(Transmissions, "predict_error_rates", lambda sent, *_: predict(sent, False))
    upload_time = 32 / (1e6 * np.log2(1 + 1.5))  # a threshold of 1.5
    settings = get_unit_cell(20, 20, 20, 20, cells=4, path_loss=CrossGains)
    settings |= {"error_model": "outage", "upload_time": upload_time}
    for action, expected in (([0, 1, 2, 3], 0.723325), ([0, 4, 4, 4], np.exp(-1.5 / 20))):
        received = collect_infos(action, settings)["received"]
        assert received[..., 0].mean() == pytest.approx(expected, abs=TOLERANCE)


def test_cells_are_hexagonal_and_links_follow_distances():
    env = make("Digits", cells=7, blocks=2, interference=[1e-8, 3e-8])
    observation, _ = env.reset(seed=0)
    stations, position = get_station_positions(env.scenario), env.simulator.state.radio.position[0]
    spacings = [*np.hypot(*stations[1:].T), *np.hypot(*np.diff(stations[1:], axis=0).T)]
    np.testing.assert_allclose(spacings, 500 * np.sqrt(3))
    distance = np.linalg.norm(position[:, None] - stations, axis=2)
    assert (distance[np.arange(15), np.arange(15) % 7] <= 500).all()
    expected = 0.01 / distance[:, :, None] ** 2 / np.array([1e-8, 3e-8])
    np.testing.assert_allclose(
        observation["log_sinr"], np.log10(expected).reshape(15, 14), atol=1e-5
    )


@pytest.mark.parametrize(
    ("scheme", "error_rates"),
    [("arq", 0.353717 ** np.arange(1, 4)), ("harq", [0.353717, 0.157066, 0.092094])],
)
def test_retransmission_matches_closed_form_and_charges_each_attempt(scheme, error_rates):
    settings = get_unit_cell(5, retransmission=f"{scheme}:max_attempts=3", capacitance=0)
    infos, links = collect_infos([0], settings), get_links(**settings)
    assert links.error_rate.item() == pytest.approx(error_rates[2], abs=1e-6)
    assert 1 - infos["received"].mean() == pytest.approx(error_rates[2], abs=TOLERANCE)
    attempts = infos["energy"] / links.energy.item()
    assert attempts.mean() == pytest.approx(1 + error_rates[0] + error_rates[1], abs=0.015)
    upload_time = links.energy.item() / 5
    np.testing.assert_allclose(infos["delay"], links.delay.item() + (attempts - 1) * upload_time)
    for limit in ({"energy_limit": 2.5 * links.energy.item()}, {"delay_limit": 2.5 * upload_time}):
        assert get_links(**settings | limit).error_rate.item() == pytest.approx(
            error_rates[1], abs=1e-6
        )
        assert collect_infos([0], settings | limit)["energy"].max() == pytest.approx(
            10 * upload_time
        )


def test_nakagami_link_matches_reference_values():
    links = get_links(**get_unit_cell(5, fading_model="nakagami", capacitance=0))
    assert links.error_rate.item() == pytest.approx(0.270583, abs=1e-6)
    assert 32 / (links.energy.item() / 5) / 1e6 == pytest.approx(2.349713, abs=1e-6)


def test_rician_link_matches_quadrature_and_meets_energy_limit():
    k, settings = 10**0.9, get_unit_cell(5, fading_model="rician", capacitance=0)

    def integrate_density(function):
        def integrand(o):
            bessel = special.i0(2 * np.sqrt(k * (k + 1) * o))
            return function(o) * (k + 1) * np.exp(-k - (k + 1) * o) * bessel

        return integrate.quad(integrand, 0, 12)[0]

    links = get_links(**settings | {"energy_limit": 4e-5})
    power = links.power.item()
    assert power < 5
    expected = integrate_density(lambda o: -np.expm1(-(10**0.0023) / (power * o)))
    assert links.error_rate.item() == pytest.approx(expected, rel=1e-6)
    rate = 1e6 * integrate_density(lambda o: np.log2(1 + power * o))
    assert power * 32 / rate == pytest.approx(4e-5, rel=1e-6)


@pytest.mark.parametrize("fading", ["average", "instantaneous"])
@pytest.mark.parametrize(
    ("model", "expected"),
    [("rayleigh", 1 - np.exp(-0.5)), ("rician", 0.126773), ("nakagami", stats.gamma.cdf(1, 2))],
)
def test_outage_frequency_is_fading_distribution(fading, model, expected):
    # The packet needs an SINR of 1, and so is lost if the fading factor is below 0.5.
    settings = get_unit_cell(2, error_model="outage", upload_time=32e-6, fading_correlation=0)
    infos = collect_infos([0], settings | {"fading": fading, "fading_model": model})
    assert 1 - infos["received"].mean() == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("model", "los", "nlos"),
    [
        (UrbanMacro, [72.9380, 86.2362, 109.7252], [82.5131, 106.1356, 144.7641]),
        (UrbanMicro, [69.8591, 88.4122, 119.3114], [76.7563, 107.9432, 143.1886]),
    ],
)
def test_urban_path_loss_matches_reference_values(model, los, nlos):
    actual = model(frequency_ghz=5).compute_loss_db(np.array([10.0, 100, 1000]))
    np.testing.assert_allclose(actual, [los, nlos], atol=1e-4)


def test_uma_has_stated_line_of_sight_probability_and_shadowing():
    def draw_losses(path_loss, step_count=0, **settings):
        cell = {"distances": [100] * 15, "interference": 0, "path_loss": path_loss}
        env = make_vec("Regression", 600, downlink_interference=0, **cell, **settings)
        env.reset(seed=0)
        for _ in range(step_count):
            env.step(env.action_space.sample())
        radio = env.simulator.state.radio
        return -10 * np.log10(radio.path_gain[..., 0]), radio.position.copy()

    median, start = draw_losses("uma:frequency_ghz=5,shadowing=false")
    has_los, shadowing = median < 90, draw_losses("uma:frequency_ghz=5")[0] - median
    assert has_los.mean() == pytest.approx(0.18 + 0.82 * np.exp(-100 / 63), abs=0.02)
    assert (shadowing[has_los].std(), shadowing[~has_los].std()) == pytest.approx((4, 6), rel=0.04)
    later_median, end = draw_losses("uma:frequency_ghz=5,shadowing=false", 1, speed=2)
    later = draw_losses("uma:frequency_ghz=5", 1, speed=2)[0] - later_median
    stays_nlos = ~has_los & (later_median > 97)
    expected = np.exp(-np.linalg.norm(end - start, axis=2)[stays_nlos] / 50).mean()
    assert (shadowing * later)[stays_nlos].mean() / 36 == pytest.approx(expected, abs=0.05)


def compute_first_deltas(seeds, **settings):
    """The global model's change in one round, for one dataset and independent channel draws."""
    env = make_vec("Digits", len(seeds), action="selection", model="linear", **settings)
    env.reset(seed=seeds)
    state = env.simulator.state
    state.episode.keys[:] = np.arange(len(seeds))
    initial = state.model.parameters.copy()
    info = env.step(np.ones((len(seeds), 2), int))[4]
    return state.model.parameters - initial, info


def test_over_the_air_sum_is_unbiased_with_noise_set_by_farthest_user():
    cell = {
        "users": 2,
        "blocks": 2,
        "samples": [10, 30],
        "distances": [50, 300],
        "interference": 5e-8,
    }
    analog = cell | {"multiple_access": "over-the-air:threshold=0.2"}
    exact = compute_first_deltas([0], perfect_uplink=True, **cell)[0][0]
    deltas, info = compute_first_deltas([0] * 1000, **analog)
    env = make("Digits", model="linear", **cell)
    env.reset(seed=0)
    signals = env.simulator.engine.train_clients(np.ones((1, 2), bool)).compute_deltas()[0]
    signals = signals * np.array([[0.25], [0.75]])
    received_power = 0.01 / (2 * 300**2 * special.exp1(0.2))
    noise_variance = (signals**2).mean(axis=1).max() * 5e-8 / (2 * received_power)
    variance = np.exp(0.4) * noise_variance + np.expm1(0.2) * (signals**2).sum(axis=0)
    assert (
        stats.kstest((deltas.mean(axis=0) - exact) / np.sqrt(variance / 1000), "norm").pvalue > 0.01
    )
    assert (deltas.var(axis=0) / variance).mean() == pytest.approx(1, abs=0.02)
    upload_time = 636_160 / 16 / 2 / 1e6
    expected_energy = 0.01 * upload_time * np.array([(50 / 300) ** 2, 1])
    np.testing.assert_allclose(info["user_energy"][0], expected_energy, rtol=0.01)


def test_over_the_air_without_noise_is_fedavg():
    quiet = {"interference": 0, "noise_dbm_per_hz": -220, "rounds": 5}
    analog = make("DigitsAirComp", multiple_access="over-the-air:threshold=1e-12", **quiet)
    expected = collect_episode(make("DigitsNonIID", perfect_uplink=True, rounds=5))[-1][2]["loss"]
    assert collect_episode(analog, lambda _: np.ones(15))[-1][2]["loss"] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"multiple_access": "over-the-air", "aggregator": "mifa"}, "only their sum"),
        ({"multiple_access": "over-the-air", "compressor": "qsgd"}, "needs compressor=None"),
        ({"multiple_access": "noma", "retransmission": "arq"}, "other interferers"),
        ({"users_per_block": 2}, 'needs multiple_access="noma"'),
        ({"max_power": [1, 2]}, "max_power has 2 entries, but users is 15"),
        ({"path_loss": "uma"}, r"best SINR.*\(path_loss\), interference=1e-08"),
        ({"distances": [1e6] * 15}, r"\(distances\)"),
        ({"error_model": "outage", "upload_time": 0.001}, "upload_time of 0.001"),
    ],
)
def test_invalid_radio_settings_name_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        make("Digits", **settings)


def test_per_user_devices_equal_separate_cells():
    devices = {"max_power": [0.002, 0.05], "cpu_hz": [5e8, 2e9], "battery_capacity": [0.001, 0.5]}
    cell = {"users": 2, "samples": 50, "distances": [90, 200], "cycles_per_sample": 3000}
    env = make("Digits", **cell, **devices)
    observation, _ = env.reset(seed=0)
    observed = wfl_gym.links_at_share(env.scenario, observation, 1.0)
    for user in range(2):
        uniform = make("Digits", **cell, **{key: values[user] for key, values in devices.items()})
        uniform.reset(seed=0)
        for actual, from_observation, expected in zip(
            env.links, observed, uniform.links, strict=True
        ):
            np.testing.assert_allclose(actual[user], expected[user])
            feasible = uniform.links.feasible[user]
            np.testing.assert_allclose(
                from_observation[user, feasible], expected[user, feasible], 2e-3
            )


def test_links_at_compression_level_from_observation():
    env = make("DigitsCompression", energy_limit=0.0008)
    observation, _ = env.reset(seed=0)
    observed = wfl_gym.links_at_share(env.scenario, observation, 0.7, compression_level=3)
    expected = env.simulator.radio.query.compute_links(power=0.7, compression_level=3)
    is_usable = observation["success"] > 0.01
    for actual, true in zip(observed, expected, strict=True):
        np.testing.assert_allclose(actual[is_usable], true[0, is_usable], rtol=5e-3)
