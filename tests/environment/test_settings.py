import subprocess
import sys

import numpy as np
import pytest

import wfl_gym
from support import make


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user": 3}, "unexpected keyword argument 'user'; did you mean 'users'"),
        ({"learning_rat": 3}, "did you mean 'learning_rate'"),
        ({"users": -1}, "users: should be greater than or equal to 1"),
        ({"users": 2.5}, "users"),
        ({"users": True}, "users"),
        ({"max_power": np.nan}, "max_power: should be a finite number"),
        ({"learning_rate": -1}, "learning_rate: should be greater than 0"),
        ({"interference": [-1e-8] * 9}, "interference"),
        ({"interference": [0, 0]}, "interference has 2 entries, but blocks is 9"),
        ({"distances": [5, 5]}, "distances has 2 entries, but users is 15"),
        ({"distances": [0.5] * 15}, "distances"),
        ({"samples": []}, "samples"),
        ({"samples": 100}, "only 1,437"),
        ({"fading": "rayleigh"}, "'average', 'none' or 'instantaneous'"),
        ({"late_channel": True}, "needs fading"),
        ({"dirichlet": 1, "shards": 2}, "not both"),
    ],
)
def test_invalid_setting_raises_one_line_error(settings, message):
    with pytest.raises(ValueError, match=message) as error:
        make("Digits", **settings)
    assert "\n" not in str(error.value)


def test_choices_may_have_any_letter_case():
    scenario = wfl_gym.make_scenario(
        "wfl/Regression-v0", reports="POLLED", task="Regression", target_column="Price"
    )
    assert (scenario.reports, scenario.task) == ("polled", "regression")
    assert scenario.target_column == "Price"


def test_scenario_accepts_numpy_values_and_is_frozen():
    scenario = wfl_gym.make_scenario("wfl/Digits-v0", users=np.int64(2), samples=np.array([3, 4]))
    assert (scenario.users, scenario.samples, scenario.total_samples) == (2, (3, 4), None)
    with pytest.raises(ValueError, match="frozen"):
        scenario.users = 3


def test_packets_have_16_bits_a_parameter():
    assert make("Regression").scenario.packet_bits == 976
    assert make("Digits", packet_bits=None).scenario.packet_bits == 16 * 3760


def test_import_loads_no_slow_dependency():
    code = (
        "import sys, wfl_gym; print({'torch', 'matplotlib', 'sklearn', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_sizes_above_limits_raise_within_two_gigabytes():
    code = """
import gymnasium, resource, wfl_gym
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
for count, settings in [
    (10**9, {}), (1, {"users": 10**9}), (1, {"blocks": 10**9}), (1, {"rounds": 10**12}),
    (1000, {"users": 1000, "blocks": 1000}), (1, {"users": 10**5, "samples": 10**7}),
    (1, {"hidden": 65536, "samples": 10**5}), (1, {"dataset": "popularity", "samples": 10**6}),
    (1, {"dataset": "popularity", "users": 10**5, "samples": [10**5] + [1] * 10**5, "blocks": 1}),
]:
    try:
        gymnasium.make_vec("wfl/Regression-v0", count, **settings).reset()
    except ValueError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert len(lines) == 9
    assert all("limit" in line or "less than or equal" in line for line in lines)


def test_unknown_keyword_is_pythons_usual_type_error():
    """TorchRL's GymEnv passes frameskip, and retries without it only on this TypeError."""
    with pytest.raises(TypeError, match="unexpected keyword argument 'frameskip'"):
        make("Regression", frameskip=1)
