"""Finding data files, and saying what is wrong with them."""

import math
import zipfile
import zlib
from collections.abc import Collection, Generator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_VALUES = 2**31  # In one array: 8 GiB once converted to float32.
FETCH_AGAIN = "Download or copy the file again."


class NamedArray(NamedTuple):
    """An array as it was stored, and what an error message calls it."""

    name: str
    values: np.ndarray


# Inputs and labels, by split: "train", "test" and perhaps "validation".
type RawSplits = dict[str, tuple[NamedArray, NamedArray]]


def find_folder(root: Path, names: Collection[str]) -> Path | None:
    """The one folder that holds any of `names`: `root` itself, or one up to two levels below."""

    def holds_data(folder: Path) -> bool:
        return any(any(folder.glob(name)) for name in names)

    if holds_data(root):
        return root
    found: list[Path] = []
    for folder in [*sorted(root.glob("*/")), *sorted(root.glob("*/*/"))]:
        if folder.parent not in found and holds_data(folder):
            found.append(folder)
    if len(found) > 1:
        raise ValueError(
            f"{root} holds more than one data set: {', '.join(map(str, found))}. "
            "Give the folder of the one you want."
        )
    return found[0] if found else None


def find_file(folder: Path, names: Sequence[str]) -> Path:
    """The first of `names` that is a file in `folder`."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(
        f"{folder} has no file {names[0]}, so the data set is incomplete. "
        "Put that file there, beside the others."
    )


def check_size(name: object, shape: Sequence[int]) -> None:
    """Refuses an absurd shape while it is still only a claim, before memory is set aside."""
    if math.prod(size or 1 for size in shape) > MAX_VALUES:
        raise ValueError(
            f"{name} claims the shape {tuple(shape)}, and the limit is {MAX_VALUES:,} values in "
            "an array. If the file is damaged, fetch it again; otherwise use a part of the data."
        )


@contextmanager
def reporting_damage(name: object, *also: type[Exception]) -> Generator[None]:
    """Names the file in the errors that decompressors raise, and in those of the types `also`."""
    try:
        yield
    except (EOFError, BadGzipFile, zlib.error, zipfile.BadZipFile, *also) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{name} is truncated or corrupt ({cause}). {FETCH_AGAIN}") from error
