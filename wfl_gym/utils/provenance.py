"""The versions, settings and command line that a result records."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wfl_gym.utils.settings import Settings

_LIBRARIES = ("wfl-gym", "gymnasium", "numpy", "scipy", "numba", "torch", "stable-baselines3")


def get_versions() -> dict[str, str]:
    """The versions of Python and of the installed libraries that affect results."""
    return _read_versions().copy()


@functools.cache  # parsing the libraries' metadata is a large part of a small comparison
def _read_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def to_json_value(value: Any) -> Any:
    """A setting as JSON: a large array as its checksum, a component object as its spec with
    parameters, and any other object as its import path."""
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.ndarray) and value.size > 1000:
        return f"array {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    path = f"{named.__module__}:{named.__qualname__}"
    if named is value or not hasattr(named, "method_name"):
        return path
    parameters = {k: v for k, v in vars(value).items() if not k.startswith("_")}
    if isinstance(parameters.get("options"), Settings):
        parameters |= dict(parameters.pop("options"))
    pairs = ",".join(f"{key}={to_json_value(item)}" for key, item in parameters.items())
    return f"{path}:{pairs}" if pairs else path


def get_command_line() -> str:
    """The command that started this process."""
    return shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])
