"""Evens out the few input directions that dominate each weight matrix's gradient.

All matrices share two flat arrays. They are small, and no part of them is shaped like a
parameter, so `optax.tree_map_params` and sharding rules leave them alone.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cocob_optax._trees import Path

_REFRESH_EVERY = 8  # steps between power iterations
_ENERGY_DECAY = 0.9
_LEAST_ENERGY = 1e-4  # of the mean: what is weaker may be rounding, and is not amplified further


class Whitening(NamedTuple):
    bases: Array  # each matrix's leading directions, as orthonormal columns
    energies: Array  # its gradient's running energy along each of them, then in all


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
        # Equinox and PyTorch call it `weight`, and store it the other way round.
        outputs_first = bool(path) and path[-1].startswith("weight")
        inputs, outputs = min(splits, key=sum)[:: -1 if outputs_first else 1]
        return Layout(inputs, outputs, outputs_first, min(rank, inputs // 2, 2 * outputs))


def no_whitening_yet(layouts: list[Layout]) -> Whitening:
    return Whitening(*(jnp.zeros(sum(sizes), jnp.float32) for sizes in _sizes(layouts)))


def whiten(
    grads: list[Array], state: Whitening, layouts: list[Layout], count: Array
) -> tuple[list[Array], Whitening]:
    """The gradients with the same energy, spread more evenly, and the next state."""
    if not any(layout.rank for layout in layouts):
        return grads, state
    step = functools.partial(_whiten, layouts=layouts)
    if any(jax.typeof(g).sharding.mesh.explicit_axes for g in grads):
        # Products over an explicitly sharded axis are refused, unless the compiler may place them.
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (grads, state))
        step = jax.sharding.auto_axes(step, out_sharding=shardings)
    return step(grads, state, count)


def _sizes(layouts: list[Layout]) -> tuple[list[int], list[int]]:
    return [x.inputs * x.rank for x in layouts], [x.rank + bool(x.rank) for x in layouts]


def _whiten(
    grads: list[Array], state: Whitening, count: Array, layouts: list[Layout]
) -> tuple[list[Array], Whitening]:
    def parts(state: Whitening) -> list[tuple[int, Array, Array, Array]]:
        flat = (
            jnp.split(x, np.cumsum(n)[:-1]) for x, n in zip(state, _sizes(layouts), strict=True)
        )
        return [
            (i, _as_matrix(grads[i], x), basis.reshape(x.inputs, x.rank), energies)
            for i, (x, basis, energies) in enumerate(zip(layouts, *flat, strict=True))
            if x.rank
        ]

    bases = lax.cond(
        count % _REFRESH_EVERY == 0,
        lambda: jnp.concatenate([_next_basis(*part).ravel() for _, *part in parts(state)]),
        lambda: state.bases,
    )
    whitened, all_energies = list(grads), []
    for i, *part in parts(state._replace(bases=bases)):
        matrix, energies = _even_out(*part)
        matrix = matrix.T if layouts[i].outputs_first else matrix
        whitened[i] = matrix.reshape(grads[i].shape).astype(grads[i].dtype)
        all_energies.append(energies)
    return whitened, Whitening(bases, jnp.concatenate(all_energies))


def _as_matrix(grad: Array, layout: Layout) -> Array:
    if layout.outputs_first:
        return grad.reshape(layout.outputs, layout.inputs).T
    return grad.reshape(layout.inputs, layout.outputs)


def _next_basis(grad: Array, basis: Array, energies: Array) -> Array:
    """A power iteration on the past's covariance plus this gradient's."""
    grad = grad.astype(basis.dtype)
    # Any fixed full-rank pattern starts the iteration, and frees it from rows with no gradient.
    row, column = (lax.broadcasted_iota(basis.dtype, basis.shape, axis) + 1 for axis in (0, 1))
    probe = basis + 1e-3 / math.sqrt(len(basis)) * jnp.cos(row * jnp.sqrt(column))
    return jnp.linalg.qr(basis * energies[None, :-1] + grad @ (grad.T @ probe))[0]


def _even_out(grad: Array, basis: Array, energies: Array) -> tuple[Array, Array]:
    """Damps each leading direction to the mean energy of the others."""
    inputs, rank = basis.shape
    along = basis.T @ grad.astype(basis.dtype)
    now = jnp.append(jnp.sum(along**2, 1), jnp.sum(grad.astype(basis.dtype) ** 2))
    energies = _ENERGY_DECAY * energies + (1 - _ENERGY_DECAY) * now
    leading, total = energies[:-1], energies[-1]
    rest = jnp.maximum(total - leading.sum(), _LEAST_ENERGY * total) / (inputs - rank)
    rest = jnp.where(rest == 0, 1, rest)
    damping = 1 - jnp.sqrt(rest / jnp.maximum(leading, rest))
    gain = jnp.sqrt(total / (jnp.minimum(leading, rest).sum() + rest * (inputs - rank)))
    # Term by term, so that it fuses with the step instead of filling a matrix of its own.
    excess = sum(basis[:, i : i + 1] * (damping[i] * along[i : i + 1]) for i in range(rank))
    return gain.astype(grad.dtype) * (grad - jnp.asarray(excess, grad.dtype)), energies
