"""The layers that the paper's networks are built from."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx


def drop_half(x: jax.Array, key: jax.Array | None) -> jax.Array:
    """Dropout of 50%, or none without a key."""
    return x if key is None else jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)


def initializers(stddev: float, rngs: nnx.Rngs) -> dict:
    """A layer's options for truncated normal weights, and biases of 0.1."""
    return {
        "kernel_init": nnx.initializers.truncated_normal(stddev),
        "bias_init": nnx.initializers.constant(0.1),
        "rngs": rngs,
    }


def max_pool(images: jax.Array, window: int) -> jax.Array:
    """`nnx.max_pool` with stride 2 and "SAME" padding, whose own gradient is slow on a CPU."""
    for axis in (1, 2):
        span = (images.shape[axis] - 1) // 2 * 2 + 1  # From the first window's start to the last's.
        missing = span + window - 1 - images.shape[axis]
        padding = [(0, 0)] * 4
        padding[axis] = (missing // 2, missing - missing // 2)
        padded = jnp.pad(images, padding, constant_values=-jnp.inf)
        shifts = [jax.lax.slice_in_dim(padded, i, i + span, 2, axis) for i in range(window)]
        images = functools.reduce(jnp.maximum, shifts)
    return images


class ConvStack(nnx.Module):
    """5x5 convolutions, each followed by `after`, which halves the sides. The output is flat."""

    def __init__(
        self,
        shape: tuple[int, ...],
        filters: tuple[int, ...],
        after: Callable[[jax.Array], jax.Array],
        options: dict,
    ):
        if len(shape) != 3:
            raise ValueError(
                f"A convolutional network needs images, and each example has the shape {shape}. "
                "Save the inputs as [examples, height, width, channels]."
            )
        height, width, channels = shape
        self.after = after
        self.convs = nnx.List()
        for count in filters:
            self.convs.append(nnx.Conv(channels, count, (5, 5), **options))
            height, width, channels = (height + 1) // 2, (width + 1) // 2, count
        self.features = height * width * channels

    def __call__(self, images: jax.Array) -> jax.Array:
        for conv in self.convs:
            images = self.after(conv(images))
        return images.reshape(len(images), -1)


class DenseStack(nnx.Module):
    """Dense layers of the given sizes with ReLUs between, and dropout before the last."""

    def __init__(self, sizes: tuple[int, ...], options: dict):
        self.layers = nnx.List(nnx.Linear(*pair, **options) for pair in itertools.pairwise(sizes))

    def __call__(self, x: jax.Array, dropout_key: jax.Array | None = None) -> jax.Array:
        *hidden, output = self.layers
        for layer in hidden:
            x = nnx.relu(layer(x))
        return output(drop_half(x, dropout_key))
