"""CIFAR-10's official binary layout."""

from pathlib import Path

import numpy as np

from lottery.recipes._files import FETCH_AGAIN, NamedArray, RawSplits, check_size, find_file

_PLANES = (3, 32, 32)
_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.
_CLASSES = 10
_BATCHES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}

CIFAR_NAMES = [name for names in _BATCHES.values() for name in names]
PICKLED_CIFAR_NAMES = [name.removesuffix(".bin") for name in CIFAR_NAMES]


def _read_records(path: Path) -> np.ndarray:
    size = path.stat().st_size
    count, leftover = divmod(size, _RECORD_BYTES)
    if leftover or not count:
        raise ValueError(
            f"{path} is truncated or is not a CIFAR-10 batch: it has {size:,} bytes, and a batch "
            f"is made of whole records of {_RECORD_BYTES:,}. {FETCH_AGAIN}"
        )
    check_size(path, (count, *_PLANES))
    records = np.fromfile(path, np.uint8).reshape(count, _RECORD_BYTES)
    if (largest := records[:, 0].max()) >= _CLASSES:
        raise ValueError(
            f"{path} is corrupt or is not a CIFAR-10 batch: it has the label {largest}, and "
            f"labels run from 0 to {_CLASSES - 1}. {FETCH_AGAIN}"
        )
    return records


def _read_split(folder: Path, names: list[str]) -> tuple[NamedArray, NamedArray]:
    batches = [_read_records(find_file(folder, [name])) for name in names]
    # There is no header, so only its siblings reveal a file that was cut between two records.
    longest = max(map(len, batches))
    for name, batch in zip(names, batches, strict=True):
        if len(batch) < longest:
            raise ValueError(
                f"{folder / name} is truncated: it has {len(batch):,} images, and another "
                f"training batch has {longest:,}. {FETCH_AGAIN}"
            )
    records = np.concatenate(batches)
    images = records[:, 1:].reshape(-1, *_PLANES).transpose(0, 2, 3, 1)
    return NamedArray(str(folder), images), NamedArray(str(folder), records[:, 0])


def read_cifar_folder(folder: Path) -> RawSplits:
    """The five training batches and the test batch."""
    return {split: _read_split(folder, names) for split, names in _BATCHES.items()}
