"""Fingerprints differ when the content differs, and only then."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import wfl_gym
from wfl_baselines import Rule
from wfl_gym.utils.fingerprints import compute_fingerprint


class Scaled(wfl_gym.ServerOptimizer):
    def __init__(self, scale):
        self._scale = scale


def make_class(value):
    class Local:
        def get_value(self):
            return value

    return Local


@pytest.mark.parametrize(
    "make_value",
    [
        lambda n: np.r_[np.zeros(5000), n],
        lambda n: pd.DataFrame({"a": [0] * 100 + [n], "b": "text"}),
        lambda n: pd.DataFrame({n: [0]}),
        lambda n: {"users": {"a": ([n], {n, "x"})}},
        lambda n: lambda: n,
        lambda n: eval(f"lambda: {n}"),
        lambda n: pytest.importorskip("torch").tensor(n),
        Scaled,
        make_class,
    ],
)
def test_fingerprint_follows_content(make_value):
    first, same, other = (compute_fingerprint(make_value(n)) for n in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize("setting", ["{}/code.py", "{}", "{}/code.py:get_value:scale=2"])
def test_fingerprint_follows_files(tmp_path, setting):
    fingerprints = []
    for value in (1, 1, 2):
        (tmp_path / "code.py").write_text(f"VALUE = {value}\ndef get_value(): return VALUE")
        fingerprints.append(compute_fingerprint({"setting": setting.format(tmp_path)}))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_fingerprint_is_independent_of_the_process():
    script = """
import wfl_gym
from wfl_gym.utils.fingerprints import compute_fingerprint
class Reward(wfl_gym.RewardFunction):
    names = {"a", "b", "c", "d"}
print(compute_fingerprint(Reward(), wfl_gym.Scenario()))
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_fingerprint_of_a_class_with_parameters_follows_their_defaults():
    def make_rule(default):
        class Local(Rule):
            class Parameters(Rule.Parameters):
                power: float = default

        return Local

    first, same, other = map(compute_fingerprint, [make_rule(n) for n in (1, 1, 2)])
    assert first == same != other
