"""What a recipe does to its data: a validation split, standardizing and augmentation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lottery.recipes._data import Dataset, Examples

_VALIDATION_SIZE = 5000  # or a fifth of the training set, if that is less


class Scaling(NamedTuple):
    """By channel or feature. The fields' names are those in a run's state and its ticket files."""

    input_mean: Any
    input_spread: Any

    @staticmethod
    def of(inputs: np.ndarray) -> Scaling:
        columns = inputs.reshape(-1, inputs.shape[-1])
        mean, spread = (
            x.astype(np.float32) for x in (columns.mean(0, float), columns.std(0, float))
        )
        spread[spread == 0] = 1
        return Scaling(mean, spread)

    def apply(self, inputs: Any) -> Any:
        return (inputs - self.input_mean) / self.input_spread


def spans_zero_to_one(inputs: np.ndarray) -> bool:
    return inputs.min() >= 0 and 0.5 < inputs.max() <= 1


def three_splits(dataset: Dataset) -> list[Examples]:
    train, test, validation = dataset
    if validation is None:
        held_out = min(_VALIDATION_SIZE, len(train.labels) // 5)
        if not held_out:
            raise ValueError(
                f"There are {len(train.labels)} training examples, too few to hold some out for "
                "validation. Give 5 or more, or a validation split."
            )
        # Shuffled, as a file may be sorted by class. RandomState's order never changes.
        order = np.random.RandomState(0).permutation(len(train.labels))
        validation, train = (
            Examples(train.inputs[i], train.labels[i]) for i in np.split(order, [held_out])
        )
    return [train, validation, test]


def crop_and_flip(key: Array, images: Any, margin: int = 4) -> Array:
    def one(key: Array, image: Array) -> Array:
        shift_key, flip_key = jax.random.split(key)
        padded = jnp.pad(image, ((margin, margin), (margin, margin), (0, 0)))
        top, left = jax.random.randint(shift_key, (2,), 0, 2 * margin + 1)
        crop = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
        return jnp.where(jax.random.bernoulli(flip_key), crop[:, ::-1], crop)

    return jax.vmap(one)(jax.random.split(key, len(images)), images)
