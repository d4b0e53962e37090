"""Checks stored arrays, and converts them to the types and shapes that models take."""

import numpy as np

from lottery.recipes._files import NamedArray

MAX_CLASSES = 100_000  # A larger label is an identifier, and would size the output layer.


def _refuse_where(bad: np.ndarray, array: NamedArray, fix: str) -> None:
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        raise ValueError(f"{array.name} has {array.values[index]} at example {index[0]}. {fix}")


def to_inputs(array: NamedArray) -> np.ndarray:
    """float32, as [N, features] or [N, height, width, channels], with uint8 scaled to 0..1."""
    name, values = array
    if not 2 <= values.ndim <= 4 or values.size == 0:
        raise ValueError(
            f"{name} has the shape {values.shape}. Inputs must be [examples, features] or "
            "[examples, height, width] or [examples, height, width, channels], and not empty. "
            "Check that inputs and labels are not swapped."
        )
    if values.ndim == 4 and values.shape[1] in (1, 3) and values.shape[3] > 4:
        raise ValueError(
            f"{name} has the shape {values.shape}, which looks like channels first. "
            "Put the channels last, with x.transpose(0, 2, 3, 1)."
        )
    with np.errstate(over="ignore"):  # An overflow is reported below, with its place.
        inputs = values.astype(np.float32, order="C")
    if values.dtype == np.uint8:
        inputs /= 255
    else:
        _refuse_where(
            ~np.isfinite(inputs), array, "Inputs must be finite in float32: fill or drop it."
        )
    return inputs[..., None] if inputs.ndim == 3 else inputs


def to_labels(array: NamedArray) -> np.ndarray:
    """int32 class numbers of shape [N], from a vector, a column or one-hot rows."""
    name, values = array
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} has the shape {values.shape}. Labels must be [examples] or [examples, 1], "
            "or one-hot [examples, classes]. Check that inputs and labels are not swapped."
        )
    if values.ndim == 2 and values.shape[1] != 1:
        is_one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
        if not is_one_hot.all():
            raise ValueError(
                f"{name} has the shape {values.shape}, but example {is_one_hot.argmin()} is not "
                "one-hot. Give each example one class: a number, or a row of zeros with a single 1."
            )
        return values.nonzero()[1].astype(np.int32)
    numbers = values.astype(np.float64)
    is_class = (numbers >= 0) & (numbers < MAX_CLASSES) & (numbers == np.floor(numbers))
    _refuse_where(
        ~is_class,
        array,
        f"Labels must be whole numbers from 0 to {MAX_CLASSES - 1:,}: drop unlabelled examples, "
        "and renumber other classes with np.unique(labels, return_inverse=True).",
    )
    return numbers.reshape(-1).astype(np.int32)


def check_alike(train: NamedArray, other: NamedArray) -> None:
    """Refuses held-out inputs that a model of the training inputs would misread."""
    if train.values.shape[1:] != other.values.shape[1:]:
        raise ValueError(
            f"{other.name} has examples of shape {other.values.shape[1:]}, but {train.name} has "
            f"{train.values.shape[1:]}. Use splits of the same data set, prepared the same way."
        )
    if (train.values.dtype == np.uint8) != (other.values.dtype == np.uint8):
        raise ValueError(
            f"{other.name} is {other.values.dtype}, but {train.name} is {train.values.dtype}, "
            "and only uint8 is scaled to 0..1. Save both with the same type."
        )
