"""A root search over integers, for monotone counts that are costly to take."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Smooth counts need about ten guesses. After this many, bisection bounds the worst case.
_INTERPOLATED_GUESSES = 16
# If every guess so far was too high, try the very first value: many zeros are a common tie.
_GUESS_AT_THE_BOTTOM = 4


class Bracket(NamedTuple):
    """Vectors of searches that run side by side. One search may own all of the counts."""

    low: Array
    high: Array
    low_counts: Array
    high_counts: Array


def find_root(
    count: Callable[[Array], Array],
    excess: Callable[[Array], Array],
    bracket: Bracket,
    *,
    to_real: Callable[[Array], Array],
    from_real: Callable[[Array], Array],
    first_high: Array | None = None,
) -> Bracket:
    """Narrows the bracket until an end has no excess, or the ends are neighbours.

    An end with no excess becomes both ends (the high one, if either would do).
    The method is Anderson and Bjorck's false position,
    on the scale of `to_real`; `first_high` stands in for the high end in the first guess.
    """

    def unfinished(b: Bracket) -> Array:
        return (b.low + 1 < b.high) & (excess(b.low_counts) < 0) & (excess(b.high_counts) > 0)

    def narrow(carry: tuple) -> tuple:
        b, low_pull, high_pull, was_high, guesses = carry
        low, high = to_real(b.low), to_real(b.high)
        if first_high is not None:
            high = jnp.where(guesses == 0, jnp.minimum(first_high, high), high)
        aim = low + (high - low) * (low_pull / (low_pull - high_pull)).astype(low.dtype)
        middle = (b.low >> 1) + (b.high >> 1) + (b.low & b.high & 1)
        guess = jnp.where(
            jnp.isfinite(aim) & (guesses < _INTERPOLATED_GUESSES), from_real(aim), middle
        )
        guess = jnp.where((guesses == _GUESS_AT_THE_BOTTOM) & (b.low == bracket.low), b.low, guess)
        guess = jnp.clip(guess, b.low + 1, b.high - 1)

        counts = count(guess)
        error = excess(counts)
        is_high = error > 0
        # An end that stays twice pulls less, or the guesses would creep up from the other side.
        damping = 1 - error / jnp.where(is_high, high_pull, low_pull)
        damping = jnp.where(
            (is_high == was_high) & (guesses > 0), jnp.where(damping > 0.1, damping, 0.5), 1
        )
        narrowed = _choose(
            is_high,
            b._replace(high=guess, high_counts=counts),
            b._replace(low=guess, low_counts=counts),
        )
        return (
            _choose(unfinished(b), narrowed, b),
            jnp.where(is_high, low_pull * damping, error),
            jnp.where(is_high, error, high_pull * damping),
            is_high,
            guesses + 1,
        )

    pulls = excess(bracket.low_counts), excess(bracket.high_counts)
    start = (bracket, *pulls, jnp.zeros(bracket.low.shape, bool), 0)
    b, *_ = lax.while_loop(lambda carry: unfinished(carry[0]).any(), narrow, start)
    at_low = Bracket(b.low, b.low, b.low_counts, b.low_counts)
    at_high = Bracket(b.high, b.high, b.high_counts, b.high_counts)
    return _choose(
        excess(b.high_counts) <= 0, at_high, _choose(excess(b.low_counts) >= 0, at_low, b)
    )


def _choose(condition: Array, a: Bracket, b: Bracket) -> Bracket:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
