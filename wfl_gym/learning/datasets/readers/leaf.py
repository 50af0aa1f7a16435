"""Reading the JSON files of the LEAF benchmark (Caldas et al., arXiv:1812.01097)."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from wfl_gym.learning.datasets.readers.parts import Part, read_arrays
from wfl_gym.utils.files import check_file

MAX_JSON_BYTES = 2**30
# LEAF writes all_data_0_keep_0_test_9.json, and FedProx mytest.json.
_TEST_FILE_NAME = re.compile(r"(^|[\W_]|my)test(?![a-z])", re.IGNORECASE)


def read_leaf(path: Path) -> tuple[dict[str, Part], list[Part]]:
    """Each user's training samples, and the test samples.

    `path` is a directory with `train` and optionally `test`, a directory of files, or one file.
    """
    test_files = _list_files(path / "test")
    train_files = _list_files(path / "train") if path.is_dir() else [path]
    if not train_files:
        test_files += [file for file in _list_files(path) if _TEST_FILE_NAME.search(file.stem)]
        train_files = [file for file in _list_files(path) if file not in test_files]
    if not train_files:
        raise ValueError(f"{path} has no LEAF .json training files, and no train directory of them")
    train, test = _read_users(train_files), _read_users(test_files)
    parts = [*train.values(), *test.values()]
    if any(part.features.dtype.kind == "U" for part in parts):
        parts = _tokenize_characters(parts)
    return dict(zip(train, parts, strict=False)), parts[len(train) :]


def _list_files(directory: Path) -> list[Path]:
    # macOS adds a ._ metadata file beside each file.
    return sorted(file for file in directory.glob("[!.]*") if file.suffix.lower() == ".json")


def _read_users(files: list[Path]) -> dict[str, Part]:
    users: dict[str, Part] = {}
    for file in files:
        for user_id, (x, y, expected_count) in _read_file(file):
            if user_id in users:
                raise ValueError(f"{file}: user {user_id!r} is listed twice")
            part = users[user_id] = read_arrays(f"{file}, user {user_id!r}", x, y)
            if expected_count not in (None, len(part)):
                raise ValueError(
                    f"{part.name} has {len(part)} samples, but num_samples is {expected_count!r}"
                )
    return users


def _read_file(file: Path) -> list[tuple[str, tuple[Any, Any, int | None]]]:
    content = check_file(file, MAX_JSON_BYTES).read_bytes()
    try:
        document = json.loads(content)
        user_ids = [str(user_id) for user_id in document["users"]]
        counts = document.get("num_samples", [None] * len(user_ids))
        records = [document["user_data"][user_id] for user_id in user_ids]
        return [
            (user_id, (record["x"], record["y"], count))
            for user_id, record, count in zip(user_ids, records, counts, strict=True)
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f'{file} is not LEAF JSON, with "users" and their "x" and "y" in "user_data" '
            f"({type(error).__name__}: {error})"
        ) from None


def _tokenize_characters(parts: list[Part]) -> list[Part]:
    """Next-character prediction: inputs become indices into the sorted characters that occur."""
    import pandas as pd

    filled_parts = [part for part in parts if len(part)]
    for part in filled_parts:
        x, y = part.features, part.targets
        if x.ndim != 1 or x.dtype.kind != "U" or y.dtype != "U1" or np.ptp(np.char.str_len(x)):
            raise ValueError(
                f"{part.name}: x is text, but not equal-length strings with a next character as y; "
                "convert it to numbers, and pass a dict of each user's (x, y)"
            )
    code_points = [part.features.view(np.uint32) for part in filled_parts]
    vocabulary = np.unique(np.concatenate([np.unique(codes) for codes in code_points]))
    tokens = (np.searchsorted(vocabulary, codes).astype(np.int32) for codes in code_points)
    return [
        Part(part.name, next(tokens).reshape(len(part), -1), pd.Categorical(part.targets))
        if len(part)
        else part
        for part in parts
    ]
