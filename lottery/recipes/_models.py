"""The lottery paper's networks. Each takes an example's shape, the classes and a width factor."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from lottery.recipes._convolution import convolve

_GLOROT = nnx.initializers.variance_scaling(1.0, "fan_avg", "normal")


class Classifier(nnx.Module):
    """Pairs of 3x3 convolutions, each pair pooled, then dense layers: LeNet and the Conv nets."""

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        width: float,
        rngs: nnx.Rngs,
        *,
        filters: Sequence[int],
        units: Sequence[int],
    ) -> None:
        channels = [shape[-1], *(_scaled(n, width) for n in filters for _ in range(2))]
        self.conv = nnx.List([_conv(a, b, rngs) for a, b in itertools.pairwise(channels)])
        if filters:
            _check_images(shape, least=2 ** len(filters))
            shape = (shape[0] >> len(filters), shape[1] >> len(filters), channels[-1])
        sizes = [math.prod(shape), *(_scaled(n, width) for n in units)]
        self.dense = nnx.List([_dense(a, b, rngs) for a, b in itertools.pairwise(sizes)])
        self.output = _dense(sizes[-1], classes, rngs)

    def __call__(self, x: Array, *, training: bool) -> Array:
        for i, conv in enumerate(self.conv):
            x = jax.nn.relu(conv(x))
            x = _max_pool(x) if i % 2 else x
        x = x.reshape(len(x), -1)
        for dense in self.dense:
            x = jax.nn.relu(dense(x))
        return self.output(x)


class ResNet20(nnx.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, width: float, rngs: nnx.Rngs) -> None:
        _check_images(shape, least=1)
        channels = [_scaled(n, width) for n in (16, 16, 16, 16, 32, 32, 32, 64, 64, 64)]
        self.stem = _NormedConv(shape[-1], channels[0], rngs)
        self.blocks = nnx.List(
            [
                _Block(a, b, rngs, downsample=i in (3, 6))
                for i, (a, b) in enumerate(itertools.pairwise(channels))
            ]
        )
        self.output = _dense(channels[-1], classes, rngs)

    def __call__(self, x: Array, *, training: bool) -> Array:
        x = jax.nn.relu(self.stem(x, training))
        for block in self.blocks:
            x = block(x, training)
        return self.output(x.mean(axis=(1, 2)))


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, downsample: bool) -> None:
        self.first = _NormedConv(inputs, outputs, rngs, stride=1 + downsample)
        self.second = _NormedConv(outputs, outputs, rngs)
        self.shortcut = _NormedConv(inputs, outputs, rngs, size=1, stride=2) if downsample else None

    def __call__(self, x: Array, training: bool) -> Array:
        y = self.second(jax.nn.relu(self.first(x, training)), training)
        return jax.nn.relu(y + (self.shortcut(x, training) if self.shortcut else x))


class _NormedConv(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, rngs: nnx.Rngs, *, size: int = 3, stride: int = 1
    ) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, use_bias=False, kernel_init=_GLOROT, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array, training: bool) -> Array:
        return self.norm(self.conv(x), use_running_average=not training)


def _conv(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (3, 3), kernel_init=_GLOROT, conv_general_dilated=convolve, rngs=rngs
    )


def _dense(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=_GLOROT, rngs=rngs)


def _max_pool(x: Array) -> Array:
    # The gradient of a windowed maximum is much slower on a CPU than that of this reshape.
    n, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return jnp.max(x.reshape(n, height // 2, 2, width // 2, 2, channels), axis=(2, 4))


def _scaled(size: int, width: float) -> int:
    return max(1, round(size * width))


def _check_images(shape: tuple[int, ...], least: int) -> None:
    if len(shape) != 3 or min(shape[:2]) < least:
        raise ValueError(
            f"This network needs images of {least}x{least} pixels or more, but the examples have "
            f"shape {shape}. Use the lenet recipe for these."
        )
