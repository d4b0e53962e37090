"""Classification data sets, by name or by path."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from sklearn.datasets import load_digits

from lottery.recipes._arrays import check_alike, to_inputs, to_labels
from lottery.recipes._cifar import CIFAR_NAMES, PICKLED_CIFAR_NAMES, read_cifar_folder
from lottery.recipes._downloads import download
from lottery.recipes._files import NamedArray, RawSplits, find_folder
from lottery.recipes._idx import IDX_NAMES, read_idx_folder
from lottery.recipes._npz import read_npz

_DOWNLOADED = ("mnist", "fashion-mnist", "cifar10")
_CHOICES = (
    f"Give a name (digits, {', '.join(_DOWNLOADED)}), an .npz file, or a folder of IDX files "
    f"({IDX_NAMES[0]}, ...) or of CIFAR-10 batches ({CIFAR_NAMES[0]}, ...), with any .zip or "
    ".tar archive unpacked."
)


class Examples(NamedTuple):
    """float32 inputs, [N, height, width, channels] or [N, features], and int32 labels, [N]."""

    inputs: np.ndarray
    labels: np.ndarray


class Dataset(NamedTuple):
    """`validation` is None unless the source has a validation split of its own."""

    train: Examples
    test: Examples
    validation: Examples | None = None


def _load_digits() -> Dataset:
    pixels, labels = map(np.asarray, load_digits(return_X_y=True))
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    # RandomState, unlike Generator, gives the same order in every NumPy version.
    order = np.random.RandomState(0).permutation(len(images))
    test, train = np.split(order, [len(order) // 5])
    return Dataset(*(Examples(images[i], labels[i].astype(np.int32)) for i in (train, test)))


def _read_folder(root: Path) -> RawSplits:
    if folder := find_folder(root, IDX_NAMES + CIFAR_NAMES):
        is_cifar = any((folder / name).exists() for name in CIFAR_NAMES)
        return read_cifar_folder(folder) if is_cifar else read_idx_folder(folder)
    if folder := find_folder(root, PICKLED_CIFAR_NAMES):
        raise ValueError(
            f"{folder} holds the Python version of CIFAR-10, whose pickles can run code and are "
            "never loaded. Unpack the binary version, cifar-10-binary.tar.gz, or give the name "
            "cifar10 to download it."
        )
    raise FileNotFoundError(f"There is no data set in {root}. {_CHOICES}")


def _read_download(name: str) -> RawSplits:
    if name != "cifar10":
        return _read_folder(download(name))
    # Unpacked files have no checksums, so keeping them would let a damaged one stay for good.
    with tempfile.TemporaryDirectory() as unpacked:
        download(name, unpack_into=unpacked)
        return _read_folder(Path(unpacked))


def _read_path(path: Path) -> RawSplits:
    if path.is_dir():
        return _read_folder(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} is not a known data set, a file or a folder. {_CHOICES}")
    if path.suffix.lower() != ".npz":
        raise ValueError(f"{path} is a single file, and not an .npz. {_CHOICES}")
    return read_npz(path)


def _to_examples(inputs: NamedArray, labels: NamedArray) -> Examples:
    examples = Examples(to_inputs(inputs), to_labels(labels))
    if len(examples.inputs) != len(examples.labels):
        raise ValueError(
            f"{inputs.name} has {len(examples.inputs):,} examples, but {labels.name} has "
            f"{len(examples.labels):,} labels. Use the inputs and labels of the same split."
        )
    return examples


def load_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Loads a classification data set into memory.

    Args:
        source: "digits", which needs no network; "mnist", "fashion-mnist" or "cifar10", which are
            downloaded once; a folder of IDX files or of CIFAR-10's binary batches; or an .npz
            with x_train, y_train, x_test, y_test and optionally x_val, y_val. A name wins over
            a folder of that name: write "./mnist", or pass a `Path`, for the folder.

    Raises:
        ValueError, OSError: with a message that gives the file, the cause and the fix.

    >>> load_dataset("digits").train.inputs.shape
    (1438, 8, 8, 1)
    """
    if source == "digits":
        return _load_digits()
    is_name = source in _DOWNLOADED
    splits = _read_download(str(source)) if is_name else _read_path(Path(source).expanduser())
    dataset = Dataset(**{split: _to_examples(*arrays) for split, arrays in splits.items()})
    for inputs, _ in splits.values():
        check_alike(splits["train"][0], inputs)
    return dataset
