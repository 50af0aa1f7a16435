"""The generated pages are current, and the shapes that they state are the real ones."""

import ast
import re
import runpy
from typing import NamedTuple

import numpy as np
import pytest

import wfl_gym
from support import ROOT, make_vec
from wfl_gym.utils.arrays import FloatArray


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs" / "generate_api.py"))


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def test_settings_page_is_current():
    format_page = runpy.run_path(str(ROOT / "docs" / "generate_settings.py"))["format_page"]
    assert read_page("settings.md") == format_page(), "run python docs/generate_settings.py"


def test_api_and_fields_pages_are_current(generator):
    for name, text in generator["format_pages"]().items():
        assert read_page(name) == text, "run python docs/generate_api.py"


class NoUnit(NamedTuple):
    """A record."""

    height: FloatArray
    """(B, U) The antenna's height."""


class NoShape(NamedTuple):
    """A record."""

    height: FloatArray
    """The antenna's height (m)."""


@pytest.mark.parametrize("record", [NoUnit, NoShape])
def test_field_without_shape_or_unit_is_rejected(generator, record):
    with pytest.raises(ValueError, match="height needs a docstring with its shape and unit"):
        generator["format_record"](record)


def test_every_record_that_a_component_receives_has_a_section(generator):
    load_object = generator["load_object"]
    exported = [getattr(wfl_gym, name) for name in wfl_gym.__all__]
    annotations = [
        node.id
        for cls in exported
        if isinstance(cls, type) and issubclass(cls, wfl_gym.Component)
        for method in generator["list_methods"](cls)
        for argument in method.args.args[1:]
        for node in ast.walk(argument.annotation)
        if isinstance(node, ast.Name)
    ]
    for cls in map(load_object, generator["RECORDS"]):
        annotations += [field.annotation for field in generator["list_fields"](cls)]
    names = set(re.findall(r"\b[A-Z]\w+", " ".join(annotations)))
    names -= set(
        re.findall(r"^#+ (?:wfl_gym\.)?(\w+)$", read_page("fields.md") + read_page("api.md"), re.M)
    )
    plain_types = {"Any", "None", "ArrayLike", "Observation", "CombinedErrorRate", "Scenario"}
    assert {name for name in names - plain_types if not name.endswith("Array")} == set()


def test_stated_shapes_and_types_are_those_of_the_arrays():
    records = []

    class Access(wfl_gym.MultipleAccess):
        def create_state(self):
            return {}

        def transmit_updates(self, schedule, radio, uplink):
            super().transmit_updates(schedule, radio, uplink)
            records.extend([schedule, uplink, radio.transmissions, radio.query.state])

    class Effect(wfl_gym.ChannelEffect):
        def create_state(self):
            return {}

        def update_channel(self, channel, rng):
            records.append(channel)

    class Server(wfl_gym.Aggregator):
        def create_state(self):
            return {}

        def aggregate_updates(self, updates, uplink):
            records.append(updates)
            return updates.compute_weighted_sum(1.0 * uplink.received)

    components = {"multiple_access": Access, "channel_effects": [Effect], "aggregator": Server}
    radio = {"cells": 3, "blocks": 4, "users_per_block": 2, "fading": "instantaneous"}
    env = make_vec("Regression", 5, users=7, late_channel=True, threads=1, **components | radio)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    state = env.unwrapped.simulator.state
    records += [state.transition, state.episode, state.radio, state.radio.links, state.model]
    sizes = {"B": 5, "…": 5, "U": 7, "S": 3, "S·R": 12, "C": 24, "P": 61, "N": 1, "outputs": 1}

    checked_count = 0
    for name, section in re.findall(
        r"^## (\w+)$(.*?)(?=^## |\Z)", read_page("fields.md"), re.M | re.S
    ):
        instances = [r for r in records if name in (cls.__name__ for cls in type(r).__mro__)]
        for field, shape, unit in re.findall(r"^\| `(\w+)` \| \((.*?),?\) \| (\w+)", section, re.M):
            if instances and isinstance(array := getattr(instances[-1], field), np.ndarray):
                expected = tuple(int(sizes.get(axis, axis)) for axis in shape.split(", "))
                expected_kind = {"bool": "b", "integer": "i"}.get(unit, "f")
                assert (array.shape, array.dtype.kind) == (expected, expected_kind), (name, field)
                checked_count += 1
    assert checked_count > 80
