"""Exact counting on the device, in 32-bit integers only.

One layer's count is a uint32. A total over layers may not fit one, so it is a `Total`.
"""

from decimal import Decimal
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_LAYER_SIZE = 4_000_000_000
_BASE = 10_000  # decimal, so that a fraction such as 0.2 is exact
_FRACTION_DIGITS = 4  # in that base


def count_true(flags: Array) -> Array:
    """The number of True values, as a uint32, in one streaming pass."""
    # XLA's CPU compiler writes the input of a plain sum to memory first, which is ten times as
    # slow. It fuses a reduction that has two results, and shares its rows among the cores.
    counts, zero = jnp.atleast_2d(flags).astype(jnp.uint32), np.uint32(0)
    count, any_true = lax.reduce(
        (counts, counts),
        (zero, zero),
        lambda a, b: (a[0] + b[0], a[1] | b[1]),
        range(1, counts.ndim),
    )
    return jnp.sum(count * any_true, dtype=jnp.uint32)


class Total(NamedTuple):
    """The integer `high * 10_000 + low`."""

    high: Array
    low: Array

    @staticmethod
    def of(counts: Array) -> Total:
        return Total((counts // _BASE).astype(jnp.int32), (counts % _BASE).astype(jnp.int32))

    def sum(self) -> Total:
        return _carried(*(part.sum(keepdims=True, dtype=jnp.int32) for part in self))

    def sum_of_earlier(self) -> Total:
        return _carried(*(part.cumsum(dtype=jnp.int32) - part for part in self))

    def minus(self, other: Total) -> Total:
        return _carried(self.high - other.high, self.low - other.low)

    def to_float(self) -> Array:
        """Rounded, but with the exact sign, and zero only for zero."""
        return self.high.astype(jnp.float32) * _BASE + self.low.astype(jnp.float32)

    def to_count(self) -> Array:
        """As a uint32, clipped to the sizes that a layer can have."""
        high = jnp.minimum(self.high, MAX_LAYER_SIZE // _BASE).astype(jnp.uint32)
        return jnp.where(self.high < 0, 0, high * _BASE + self.low.astype(jnp.uint32))

    def times(self, fraction: Array) -> Total:
        """`round(fraction * self)`, halves to even, by long multiplication with `digits`."""
        own = (self.low, self.high % _BASE, self.high // _BASE)
        columns = [jnp.zeros_like(self.low)] * (_FRACTION_DIGITS + len(own) - 1)
        for i, digit in enumerate(own):
            for j in range(_FRACTION_DIGITS):
                columns[i + j] += digit * fraction[..., j]
        for i in range(len(columns) - 1):
            columns[i + 1] += columns[i] // _BASE
            columns[i] %= _BASE
        *rest, first_decimals, low, high = columns
        round_up = 2 * first_decimals + jnp.sign(sum(rest) + low % 2) > _BASE
        return _carried(high, low + round_up.astype(jnp.int32))


def digit_rows(fractions: list) -> np.ndarray | Array:
    rows = [digits(fraction) for fraction in fractions]
    return (np if all(isinstance(row, np.ndarray) for row in rows) else jnp).stack(rows)


def digits(fraction: float | Array) -> np.ndarray | Array:
    """A fraction in [0, 1) as base-10,000 digits, least significant first.

    A concrete fraction is read as the decimal that it prints as. A traced one is read to six
    places, which undoes float32's rounding, so that 0.1 removes the same count under jit.
    """
    if isinstance(fraction, float):
        scaled = int(Decimal(repr(fraction)) * _BASE**_FRACTION_DIGITS)
        return np.array([scaled // _BASE**i % _BASE for i in range(_FRACTION_DIGITS)], np.int32)
    millionths = jnp.round(jnp.clip(jnp.asarray(fraction, jnp.float32), 0, 1) * 1e6).astype(
        jnp.int32
    )
    zero = jnp.zeros_like(millionths)
    return jnp.stack([zero, zero, millionths % 100 * 100, millionths // 100])


def _carried(high: Array, low: Array) -> Total:
    return Total(high + low // _BASE, low % _BASE)
