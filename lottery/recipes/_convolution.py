"""A 3x3 convolution whose kernel's gradient is up to four times faster than XLA's on a CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Measured on two cores: with fewer channels or pixels, XLA's own gradient is as fast.
_LEAST_CHANNELS, _LEAST_PIXELS = 64, 256
_PIXELS_IN_CACHE = 4096


def convolve(images: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    """For an `nnx.Conv` with a 3x3 kernel and every other setting at its default."""
    _, height, width, channels = images.shape
    small = channels < _LEAST_CHANNELS or height * width < _LEAST_PIXELS
    on_a_mesh = not jax.typeof(images).sharding.mesh.empty  # its batch cannot go chunk by chunk
    return (_plain if small or on_a_mesh else _with_own_gradient)(images, kernel)


def _plain(images: Array, kernel: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    image_grad, kernel_grad = jax.vjp(_plain, *inputs)[1](cotangent)
    own = functools.partial(_kernel_gradient, inputs[0], cotangent)
    return image_grad, lax.platform_dependent(cpu=own, default=lambda: kernel_grad)


def _kernel_gradient(images: Array, cotangent: Array) -> Array:
    """All nine taps as one matrix product: three shifts down against three shifts across."""
    n, height, width, channels = images.shape

    def add_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        rows = jnp.pad(chunk[0], ((0, 0), (1, 1), (0, 0), (0, 0)))
        columns = jnp.pad(chunk[1], ((0, 0), (0, 0), (1, 1), (0, 0)))
        rows = jnp.concatenate([rows[:, i : i + height] for i in (0, 1, 2)], axis=-1)
        columns = jnp.concatenate([columns[:, :, j : j + width] for j in (2, 1, 0)], axis=-1)
        return total + jnp.einsum("nhwi,nhwo->io", rows, columns), None

    most = max(1, _PIXELS_IN_CACHE // (height * width))
    size = max(size for size in range(1, most + 1) if n % size == 0)
    chunks = tuple(x.reshape(n // size, size, *x.shape[1:]) for x in (images, cotangent))
    zero = jnp.zeros((3 * channels, 3 * cotangent.shape[-1]), images.dtype)
    return lax.scan(add_chunk, zero, chunks)[0].reshape(3, channels, 3, -1).swapaxes(1, 2)


_with_own_gradient = jax.custom_vjp(_plain)
_with_own_gradient.defvjp(lambda *inputs: (_plain(*inputs), inputs), _backward)
