"""Evens out the few input directions that dominate each weight matrix's gradient.

All matrices share two arrays. They are small, and no part of them is shaped like a
parameter, so `optax.tree_map_params` and sharding rules leave them alone.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cocob_optax._sharding import with_automatic_axes
from cocob_optax._trees import Path, outputs_first

_REFRESH_EVERY = 8  # steps between power iterations
_ENERGY_DECAY = 0.9
_LEAST_ENERGY = 1e-4  # of the mean: what is weaker may be rounding, and is not amplified further


class Whitening(NamedTuple):
    bases: Array  # each matrix's leading directions, as orthonormal columns
    energies: Array  # a row a matrix: its gradient's running energy along each, then in all


class Layout(NamedTuple):
    """A leaf as a matrix with a row for each input. A rank of 0 leaves it alone."""

    inputs: int
    outputs: int
    outputs_first: bool
    rank: int

    @staticmethod
    def of(path: Path, shape: tuple[int, ...], rank: int) -> "Layout":
        if len(shape) < 2:
            return Layout(0, 0, False, 0)
        # The squarest split puts a convolution's window and attention's heads where they belong.
        splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
        inputs, outputs = min(splits, key=sum)[:: -1 if outputs_first(path) else 1]
        return Layout(inputs, outputs, outputs_first(path), min(rank, inputs // 2, 2 * outputs))


def no_whitening_yet(layouts: list[Layout]) -> Whitening | None:
    matrices = [x for x in layouts if x.rank]
    if not matrices:
        return None  # not empty arrays, which Orbax cannot save
    return Whitening(
        jnp.zeros(sum(x.inputs * x.rank for x in matrices), jnp.float32),
        jnp.zeros((len(matrices), 1 + max(x.rank for x in matrices)), jnp.float32),
    )


def whiten(
    grads: list[Array], state: Whitening | None, layouts: list[Layout], count: Array
) -> tuple[list[Array], Whitening | None]:
    """The gradients with the same energy, spread more evenly, and the next state."""
    if state is None:
        return grads, state
    step = functools.partial(_whiten, layouts=layouts)
    return with_automatic_axes(step, grads, state, count, out_like=(grads, state))


def _whiten(
    grads: list[Array], state: Whitening, count: Array, layouts: list[Layout]
) -> tuple[list[Array], Whitening]:
    chosen = {i: layout for i, layout in enumerate(layouts) if layout.rank}
    matrices = [_as_matrix(grads[i], x).astype(jnp.float32) for i, x in chosen.items()]
    inputs, ranks = np.array([(x.inputs, x.rank) for x in chosen.values()]).T

    def unflattened(bases: Array) -> list[Array]:
        parts = jnp.split(bases, np.cumsum(inputs * ranks)[:-1])
        return [part.reshape(-1, rank) for part, rank in zip(parts, ranks, strict=True)]

    def refreshed() -> Array:
        new = map(_next_basis, matrices, unflattened(state.bases), state.energies)
        return jnp.concatenate([basis.ravel() for basis in new])

    flat_bases = lax.cond(count % _REFRESH_EVERY == 0, refreshed, lambda: state.bases)
    bases = unflattened(flat_bases)
    alongs = [basis.T @ matrix for basis, matrix in zip(bases, matrices, strict=True)]
    now = [
        part
        for along, matrix in zip(alongs, matrices, strict=True)
        for part in (
            jnp.sum(along**2, 1),
            np.zeros(ranks.max() - len(along), np.float32),
            jnp.sum(matrix**2)[None],
        )
    ]
    energies = _ENERGY_DECAY * state.energies
    energies += (1 - _ENERGY_DECAY) * jnp.concatenate(now).reshape(energies.shape)

    whitened, factors = list(grads), _evening_out(energies, (inputs - ranks).astype(np.float32))
    for (i, layout), basis, along, damping, gain in zip(
        chosen.items(), bases, alongs, *factors, strict=True
    ):
        excess = basis @ (damping[: layout.rank, None] * along)
        excess = (excess.T if layout.outputs_first else excess).reshape(grads[i].shape)
        whitened[i] = gain.astype(grads[i].dtype) * (grads[i] - excess.astype(grads[i].dtype))
    return whitened, Whitening(flat_bases, energies)


def _as_matrix(grad: Array, layout: Layout) -> Array:
    if layout.outputs_first:
        return grad.reshape(layout.outputs, layout.inputs).T
    return grad.reshape(layout.inputs, layout.outputs)


def _next_basis(grad: Array, basis: Array, energies: Array) -> Array:
    """A power iteration on the past's covariance plus this gradient's."""
    # Any fixed full-rank pattern starts the iteration, and frees it from rows with no gradient.
    row, column = (lax.broadcasted_iota(basis.dtype, basis.shape, axis) + 1 for axis in (0, 1))
    probe = basis + 1e-3 / math.sqrt(len(basis)) * jnp.cos(row * jnp.sqrt(column))
    return jnp.linalg.qr(basis * energies[None, : basis.shape[1]] + grad @ (grad.T @ probe))[0]


def _evening_out(energies: Array, other_directions: np.ndarray) -> tuple[Array, Array]:
    """What to take from each leading direction to level it with the rest, and a gain to make up."""
    leading, total = energies[:, :-1], energies[:, -1]
    rest = jnp.maximum(total - leading.sum(1), _LEAST_ENERGY * total)
    level = jnp.where(rest == 0, 1, rest / other_directions)[:, None]
    left = jnp.minimum(leading, level).sum(1) + level[:, 0] * other_directions
    return 1 - jnp.sqrt(level / jnp.maximum(leading, level)), jnp.sqrt(total / left)
