"""The flags of a command. tyro parses them, and the class that defines them validates them."""

import dataclasses
import glob
import re
import tomllib
import typing
from collections.abc import Mapping
from typing import Annotated, Any

import tyro
from pydantic import Field
from pydantic.fields import FieldInfo

from wfl_experiments.cli.config_files import normalize_key, read_config_file
from wfl_gym.registration import make_scenario
from wfl_gym.scenario import Scenario
from wfl_gym.utils.errors import make_unknown_name_error
from wfl_gym.utils.settings import OneOrMore, Settings

_CONFIG_FIELD: Any = Field(
    None, description="A TOML file of these flags' values, which flags override."
)
# tyro only groups the words of each flag, so that flags, TOML and keywords are validated alike.
_WORDS_SPEC = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="X",
    instance_from_str=tuple,
    is_instance=lambda words: True,
    str_from_instance=list,
)
_Words = Annotated[tuple[str, ...], _WORDS_SPEC]
# A comma separates grid values unless the next parameter of a spec follows it.
_GRID_SEPARATOR = re.compile(r",(?!\s*\w+\s*=)")
_POLICY_NAME = re.compile(r"[^:/\\]+")  # neither a spec nor a path


def read_flags(
    flags_class: type[Settings], program: str, description: str, arguments: list[str]
) -> Any:
    """A command's settings: those of `--config FILE`, overridden by the other `arguments`.

    If `flags_class` has the field `settings`, each field of `Scenario` is a flag too. If it has
    a `positional_field`, the first argument may be that field's value. If it has the method
    `select_file_values`, only the values that this returns are taken from the file.
    """
    if hasattr(flags_class, "positional_field") and arguments and arguments[0][:1] != "-":
        arguments = [_to_flag(flags_class.positional_field), *arguments]
    own_fields = dict(flags_class.model_fields)
    has_settings = own_fields.pop("settings", None) is not None
    scenario_fields = Scenario.model_fields if has_settings else {}
    fields = scenario_fields | own_fields | {"config": _CONFIG_FIELD}
    env_fields = {k: v for k, v in scenario_fields.items() if k not in own_fields}
    env_group = _make_flag_group(
        env_fields, _get_default_settings(flags_class) if env_fields else {}
    )
    parse_flags: Any = tyro.cli
    parsed, unknown = parse_flags(
        _make_flag_group({"config": _CONFIG_FIELD} | own_fields, {}, env_settings=env_group),
        args=arguments,
        prog=program,
        description=description,
        return_unknown_args=True,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.UseAppendAction),
    )
    if unknown:
        raise make_unknown_name_error("flag", unknown[0].partition("=")[0], map(_to_flag, fields))
    occurrences = vars(parsed)
    occurrences |= vars(occurrences.pop("env_settings"))
    flags = {k: _convert_words(k, fields[k], words) for k, words in occurrences.items() if words}

    file_values = read_config_file(flags.pop("config")) if "config" in flags else {}
    if hasattr(flags_class, "select_file_values"):
        file_values = flags_class.select_file_values(file_values)
    _remove_overridden_values(file_values, flags)
    values: dict[str, Any] = {}
    for layer in (file_values, flags):
        for name, value in layer.items():
            if name in scenario_fields and name not in own_fields:
                name, value = "settings", {name: value}
            is_merged = isinstance(value, dict) and isinstance(values.get(name), dict)
            values[name] = values[name] | value if is_merged else value
    flags_class.check_names(values, also=scenario_fields)
    if isinstance(settings := values.get("settings"), dict):
        Scenario.check_names(settings)
        values["settings"] = {k: _resolve_none(k, v) for k, v in settings.items()}
    if isinstance(grid := values.get("grid"), dict):
        values["grid"] = {
            k: [_resolve_none(k, item) for item in (v if isinstance(v, list) else [v])]
            for k, v in grid.items()
        }
    return flags_class(**values)


def _remove_overridden_values(file_values: dict[str, Any], flags: dict[str, Any]) -> None:
    """A flag may fix a setting that the file sweeps, or sweep one that the file fixes."""
    fixed_names, swept_names = flags.keys(), flags.get("grid", {}).keys()
    for table, names in (
        (file_values.get("grid"), fixed_names),
        (file_values.get("settings"), swept_names),
        (file_values, swept_names),
    ):
        if isinstance(table, dict):
            for name in names & Scenario.model_fields.keys():
                table.pop(name, None)


def _get_default_settings(flags_class: type[Settings]) -> dict[str, Any]:
    """The settings of the command's default id."""
    default = flags_class.model_fields["env"].default
    return dict(make_scenario(default if isinstance(default, str) else default[0]))


def _to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _get_outer_types(annotation: Any) -> set[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _get_outer_types(arguments[0])
    if origin in (typing.Union, type(int | None)):
        return set().union(*map(_get_outer_types, arguments))
    return {origin or annotation}


def _make_flag_group(
    fields: Mapping[str, FieldInfo], defaults: Mapping[str, Any], **subgroups: type
) -> type:
    """A dataclass that receives, for each field, the words of each occurrence of its flag."""
    members: list[Any] = []
    for name, field in fields.items():
        types = _get_outer_types(field.annotation)
        metavars = {dict: "NAME=VALUE ...", tuple: "X ...", bool: "[false]"}
        default = defaults.get(name, field.get_default(call_default_factory=True))
        text = " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
        argument = tyro.conf.arg(
            metavar=next((metavars[t] for t in metavars if t in types), "X"),
            help=" ".join((field.description or "").split()),
            help_behavior_hint=""
            if default in (None, {}, ()) or field.is_required()
            else f"(default: {text})",
        )
        annotation = Annotated[list[_Words], argument]
        members.append((name, annotation, dataclasses.field(default_factory=list)))
    members += [(k, v, dataclasses.field(default_factory=v)) for k, v in subgroups.items()]
    return dataclasses.make_dataclass("FlagGroup", members)


def _convert_words(name: str, field: FieldInfo, occurrences: list[tuple[str, ...]]) -> Any:
    """A repeated flag extends a list or a table, and replaces any other value."""
    types, words = _get_outer_types(field.annotation), occurrences[-1]
    if not words:
        if bool in types:
            return True
        raise ValueError(f"{_to_flag(name)}: expected one argument")
    if types & {dict, tuple}:
        all_words = [word for occurrence in occurrences for word in occurrence]
        if dict in types and all_words != ["none"]:
            return dict(_parse_pair(name, word) for word in all_words)
        takes_names = name == "policies" and field.annotation == OneOrMore[Any] | None
        return _group_named_policies(all_words) if takes_names else all_words
    if len(words) > 1:
        raise ValueError(f"{_to_flag(name)}: expected one argument (got {' '.join(words)})")
    return words[0]


def _group_named_policies(words: list[str]) -> list[Any]:
    """`NAME=POLICY` names a policy, and the policies of one name are the runs of one row."""
    groups: dict[tuple[str, bool], list[str]] = {}
    for word in words:
        name, _, policy = word.partition("=")
        if policy and _POLICY_NAME.fullmatch(name) and not glob.glob(word):  # noqa: PTH207
            groups.setdefault((name, True), []).append(policy)
        else:
            groups.setdefault((word, False), [])
    return [
        {name: runs if len(runs) > 1 else runs[0]} if is_named else name
        for (name, is_named), runs in groups.items()
    ]


def _parse_pair(name: str, word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals:
        raise ValueError(f"{_to_flag(name)} takes NAME=VALUE (got {word!r})")
    items = _parse_literal(f"[{text}]")
    if not isinstance(items, list):
        items = [_parse_literal(item.strip()) for item in _GRID_SEPARATOR.split(text)]
    return normalize_key(key), items if name == "grid" or len(items) != 1 else items[0]


def _parse_literal(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _resolve_none(name: str, value: Any) -> Any:
    """Neither flags nor TOML have a null, so "none" clears an optional setting."""
    field = Scenario.model_fields.get(name)
    if field is None or value not in ("none", ["none"]):
        return value
    is_optional = field.default is None or type(None) in _get_outer_types(field.annotation)
    return None if is_optional else value
