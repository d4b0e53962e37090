"""The IDX format, in which MNIST and Fashion-MNIST are published."""

import gzip
import math
from pathlib import Path

import numpy as np

from lottery.recipes._files import (
    FETCH_AGAIN,
    NamedArray,
    RawSplits,
    check_size,
    find_file,
    reporting_damage,
)

_GZIP_MAGIC = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_STEMS = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


def _spellings(stem: str) -> list[str]:
    stems = [stem, stem.replace("-idx", ".idx")]
    # Unpacking tools, and Kaggle's copy, put each file in a folder of the same name.
    nested = [f"{stem}/{inner}" for inner in stems]
    return [*stems, *(f"{name}.gz" for name in stems), *nested]


IDX_NAMES = [name for stems in _STEMS.values() for stem in stems for name in _spellings(stem)]


def read_idx(path: Path) -> np.ndarray:
    """The array in one IDX file, gzipped or not."""
    with path.open("rb") as stored, reporting_damage(path):
        # Browsers unpack a download and keep its ".gz", so the name cannot be trusted.
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP_MAGIC else stored

        def take(count: int, what: str) -> bytes:
            data = file.read(count)
            if len(data) < count:
                raise EOFError(f"its {what} should be {count:,} bytes and is {len(data):,}")
            return data

        magic = take(4, "type code")
        if magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= 4:
            raise ValueError(f"{path} is not an IDX file: it starts with {magic!r}. {FETCH_AGAIN}")
        dtype = np.dtype(_DTYPES[magic[2]])
        shape = np.frombuffer(take(4 * magic[3], "shape"), ">u4").tolist()
        check_size(path, shape)
        data = take(math.prod(shape) * dtype.itemsize, "data")
        # Reading on to the end is also what makes gzip verify its checksum.
        if file.read(1):
            raise ValueError(
                f"{path} holds more data than its header's shape {tuple(shape)}. {FETCH_AGAIN}"
            )
    return np.frombuffer(data, dtype).reshape(shape)


def read_idx_folder(folder: Path) -> RawSplits:
    """The four files of a data set in MNIST's layout."""

    def read(stem: str) -> NamedArray:
        path = find_file(folder, _spellings(stem))
        return NamedArray(str(path), read_idx(path))

    return {split: (read(images), read(labels)) for split, (images, labels) in _STEMS.items()}
