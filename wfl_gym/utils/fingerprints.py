"""A checksum of the content of settings, which is the same in every process."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wfl_gym.utils.imports import get_user_source_file, import_object
from wfl_gym.utils.specs import parse_spec

_CLASS_CACHES = {
    *("__module__", "__doc__", "__firstlineno__", "__slotnames__", "__annotations__"),
    # pydantic derives these from a class's fields, and includes the class's memory address.
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_decorators__", "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
    "__signature__",
}


def compute_fingerprint(*values: Any) -> str:
    """16 hexadecimal digits that change with the content of `values`.

    Arrays, DataFrames and tensors are hashed by their elements; a path by the content of its file
    or directory; an object by its class and all its attributes; and a class, a function or a spec
    such as `file.py:Name` by its code. Code in an importable module is hashed by that module's
    source file, and installed code by its name.
    """
    return _hash_value(_resolve_names(values), {}).hex()[:16]


@functools.cache
def compute_package_fingerprint(*packages: str) -> str:
    """A checksum of the source files of `packages`, which an editable install may change."""
    directories = [Path(importlib.import_module(name).__path__[0]) for name in packages]
    return compute_fingerprint([sorted(directory.rglob("*.py")) for directory in directories])


def _resolve_names(value: Any) -> Any:
    """`value`, with each path or spec in it replaced by what it names."""
    if isinstance(value, Mapping):
        return {key: _resolve_names(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_resolve_names(item) for item in value]
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)  # noqa: PTH111
        # A directory with a lock file is a run's output, whose name may equal a setting's value.
        if os.path.isdir(path) and not Path(path, ".lock").exists():  # noqa: PTH112
            files = sorted(file for file in Path(path).rglob("[!.]*") if file.is_file())
            return {file.relative_to(path).as_posix(): file for file in files}
        with contextlib.suppress(ValueError, OSError):
            if (spec := parse_spec(path)).is_code:
                return import_object(spec.source), spec.parameters
    return value


def _hash_value(value: Any, visited: dict[int, tuple[Any, bytes]]) -> bytes:
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)  # noqa: PTH111
        if not os.path.isfile(path):  # noqa: PTH113
            return hashlib.sha256(ascii(os.fspath(value)).encode()).digest()
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    if value is None or isinstance(value, int | float | complex | np.number | np.bool_):
        return hashlib.sha256(str(value).encode()).digest()
    if isinstance(value, bytes):
        return hashlib.sha256(value).digest()
    if id(value) not in visited:
        visited[id(value)] = value, b"cycle"  # holding `value` keeps its id unique
        digests = [_hash_value(part, visited) for part in _list_parts(value)]
        if isinstance(value, set | frozenset):
            digests.sort()
        visited[id(value)] = value, hashlib.sha256(b"".join(digests)).digest()
    return visited[id(value)][1]


def _list_parts(value: Any) -> Iterable[Any]:
    """The values that define `value`."""
    pandas, torch = sys.modules.get("pandas"), sys.modules.get("torch")
    if type(value) in (list, tuple, set, frozenset):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, np.ndarray):
        elements = value.tolist() if value.dtype == object else value.tobytes()
        return value.shape, str(value.dtype), elements
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        frame = pandas.DataFrame(value)
        return repr([*frame.dtypes.items()]), pandas.util.hash_pandas_object(frame).to_numpy()
    if torch and isinstance(value, torch.Tensor):
        elements = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
        return tuple(value.shape), str(value.dtype), elements.numpy()
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, staticmethod | classmethod | property):
        return [getattr(value, name, None) for name in ("__func__", "fget")]
    if inspect.ismodule(value):
        return value.__name__, get_user_source_file(value)
    if inspect.isfunction(value) or inspect.isclass(value):
        return _list_definition_parts(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock, an open file or a generator has no content to compare
        return [type(value).__qualname__]
    if isinstance(reduced, str):
        return reduced, getattr(value, "__wrapped__", None)
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _list_definition_parts(value: Any) -> Iterable[Any]:
    module = sys.modules.get(value.__module__)
    is_importable = value.__module__ != "__main__" and getattr(module, "__spec__", None)
    if module and is_importable and "<" not in value.__qualname__:
        return value.__qualname__, get_user_source_file(module)
    if inspect.isclass(value):
        return value.__bases__, {k: v for k, v in vars(value).items() if k not in _CLASS_CACHES}
    names, codes = set(), [value.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    variables = {name: value.__globals__[name] for name in sorted(names & value.__globals__.keys())}
    for index, cell in enumerate(value.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            variables[str(index)] = cell.cell_contents
    return value.__code__, value.__defaults__, value.__kwdefaults__, variables
