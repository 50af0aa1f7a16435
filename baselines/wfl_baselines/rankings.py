"""The table of tuned rules: for each id and variant of its settings, the specs, best first."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from wfl_gym.registration import make_scenario
from wfl_gym.scenario import Scenario
from wfl_gym.utils.files import check_file, write_atomically
from wfl_gym.utils.provenance import to_json_value

SHIPPED_PATH = Path(__file__).with_name("tuned.json")

_MAX_TABLE_BYTES = 2**24
# These settings affect neither the rules' observations nor their losses.
_IGNORED_SETTINGS = {
    *(
        "action",
        "action_format",
        "min_priority",
        "observation",
        "reward",
        "energy_penalty",
        "delay_penalty",
    ),
    *("test_every_round", "perfect_uplink", "device"),
}
# Settings that have no effect while the key is 0 or False
_DEPENDENT_SETTINGS = {
    "power_control": "power_levels",
    "speed": "velocity_correlation",
    "shadowing_db": "shadowing_correlation",
    "load_db": "load_correlation",
    "offline_share": "offline_rounds",
    "corrupted_fraction": "corruption",
}
_FADING_SETTINGS = {"rician": "rician_k_db", "nakagami": "nakagami_shape"}


def describe_settings(scenario: Scenario) -> dict[str, Any]:
    """The settings that can change the ranking, as JSON values."""
    ignored = _IGNORED_SETTINGS | {
        name for switch, name in _DEPENDENT_SETTINGS.items() if not getattr(scenario, switch)
    }
    if scenario.rank_by == "episode_return":
        ignored -= {"reward", "energy_penalty", "delay_penalty"}
    if scenario.fading != "instantaneous":
        ignored.add("fading_correlation")
    ignored |= {name for model, name in _FADING_SETTINGS.items() if model != scenario.fading_model}
    return {name: _describe_setting(scenario, name) for name, _ in scenario if name not in ignored}


def _describe_setting(scenario: Scenario, name: str) -> Any:
    value = to_json_value(getattr(scenario, name))
    return sorted(value or ()) if name == "extra_observations" else value


def find_changed_settings(description: Mapping[str, Any], reference: Scenario) -> dict[str, Any]:
    """The entries of a result of `describe_settings` that differ in `reference`."""
    return {
        name: value
        for name, value in description.items()
        if value != _describe_setting(reference, name)
    }


class Variant(NamedTuple):
    """An id, and the settings that differ from its own."""

    env_id: str
    settings: Mapping[str, Any]

    def get_key(self) -> tuple[str, str]:
        """The id without `-flat`, and its `reports` followed by other changed settings as JSON."""
        scenario = make_scenario(self.env_id, **self.settings)
        changed = find_changed_settings(describe_settings(scenario), make_scenario(self.env_id))
        changed.pop("reports", None)
        suffix = f" {json.dumps(changed, sort_keys=True)}" if changed else ""
        return self.env_id.removeprefix("wfl_gym:").replace(
            "-flat/", "/"
        ), scenario.reports + suffix


class RankingTable(BaseModel, extra="allow"):
    """The contents of a file such as `tuned.json`."""

    format: int = 1
    rankings: dict[str, dict[str, list[str]]]

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            table = cls.model_validate_json(check_file(path, _MAX_TABLE_BYTES).read_bytes())
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise ValueError(f"{path} is not a table of rankings: {reason}") from None
        if table.format != 1:
            raise ValueError(f"{path} has format {table.format}; this version reads format 1")
        return table

    def get_ranking(self, variant: Variant) -> list[str]:
        env_id, key = variant.get_key()
        return self.rankings.get(env_id, {}).get(key, [])

    def iterate_rankings(self) -> Iterator[tuple[Variant, list[str]]]:
        for env_id, rankings in self.rankings.items():
            for key, ranking in rankings.items():
                reports, _, changed = key.partition(" ")
                yield Variant(env_id, json.loads(changed or "{}") | {"reports": reports}), ranking


def update_ranking(path: Path, variant: Variant, ranking: list[str]) -> None:
    """Replace one ranking in the table at `path`."""
    table, (env_id, key) = RankingTable.read_file(path), variant.get_key()
    table.rankings.setdefault(env_id, {})[key] = ranking
    write_atomically(path, table.model_dump_json(indent=1).encode() + b"\n")
