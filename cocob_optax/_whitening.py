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

    input_axes: int
    inputs: int
    outputs_first: bool
    rank: int

    @staticmethod
    def of(path: Path, shape: tuple[int, ...], rank: int) -> Layout:
        if len(shape) < 2:
            return Layout(0, 0, False, 0)
        # The squarest split puts a convolution's window and attention's heads where they belong.
        split = min(range(1, len(shape)), key=lambda i: math.prod(shape[:i]) + math.prod(shape[i:]))
        inputs, outputs = (shape[:split], shape[split:])[:: -1 if outputs_first(path) else 1]
        rank = min(rank, math.prod(inputs) // 2, 2 * math.prod(outputs))
        return Layout(len(inputs), math.prod(inputs), outputs_first(path), rank)

    # Only the small operand is ever reshaped: merging a leaf's axes would gather its shards.
    def axes(self, leaf: Array) -> tuple[list[int], list[int]]:
        """Those of the inputs, and those of the outputs."""
        axes, outputs = list(range(leaf.ndim)), leaf.ndim - self.input_axes
        if self.outputs_first:
            return axes[outputs:], axes[:outputs]
        return axes[: self.input_axes], axes[self.input_axes :]

    def along(self, basis: Array, leaf: Array) -> Array:
        """`basis.T @ matrix`, with the outputs' axes left apart."""
        inputs = self.axes(leaf)[0]
        basis = basis.reshape(*(leaf.shape[axis] for axis in inputs), self.rank)
        return jnp.tensordot(basis, leaf, (list(range(self.input_axes)), inputs))

    def spread(self, basis: Array, along: Array, leaf: Array) -> Array:
        """`basis @ along`, shaped like the leaf."""
        basis = basis.reshape(*(leaf.shape[axis] for axis in self.axes(leaf)[0]), self.rank)
        if self.outputs_first:
            return jnp.tensordot(along, basis, (0, self.input_axes))
        return jnp.tensordot(basis, along, 1)


def no_whitening_yet(layouts: list[Layout]) -> Whitening:
    # Never empty, which Orbax cannot save, nor None, which optax.tree_map_params cannot match.
    matrices = [x for x in layouts if x.rank] or [Layout(1, 1, False, 1)]
    return Whitening(
        jnp.zeros(sum(x.inputs * x.rank for x in matrices), jnp.float32),
        jnp.zeros((len(matrices), 1 + max(x.rank for x in matrices)), jnp.float32),
    )


def whiten(
    grads: list[Array], state: Whitening, layouts: list[Layout], count: Array
) -> tuple[list[Array], Whitening]:
    """The gradients with the same energy, spread more evenly, and the next state."""
    if not any(layout.rank for layout in layouts):
        return grads, state
    step = functools.partial(_whiten, layouts=layouts)
    return with_automatic_axes(step, grads, state, count, out_like=(grads, state))


def _whiten(
    grads: list[Array], state: Whitening, count: Array, layouts: list[Layout]
) -> tuple[list[Array], Whitening]:
    chosen = {i: layout for i, layout in enumerate(layouts) if layout.rank}
    matrices = [grads[i].astype(jnp.float32) for i in chosen]
    inputs, ranks = np.array([(x.inputs, x.rank) for x in chosen.values()]).T

    def unflattened(bases: Array) -> list[Array]:
        parts = jnp.split(bases, np.cumsum(inputs * ranks)[:-1])
        return [part.reshape(-1, rank) for part, rank in zip(parts, ranks, strict=True)]

    def refreshed() -> Array:
        old = unflattened(state.bases)
        new = map(_next_basis, chosen.values(), matrices, old, state.energies, strict=True)
        return jnp.concatenate([basis.ravel() for basis in new])

    flat_bases = lax.cond(count % _REFRESH_EVERY == 0, refreshed, lambda: state.bases)
    bases = unflattened(flat_bases)
    alongs = list(map(Layout.along, chosen.values(), bases, matrices, strict=True))
    now = [
        part
        for along, matrix in zip(alongs, matrices, strict=True)
        for part in (
            jnp.sum(along**2, range(1, along.ndim)),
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
        damped = jnp.expand_dims(damping[: layout.rank], range(1, along.ndim)) * along
        excess = layout.spread(basis, damped, grads[i]).astype(grads[i].dtype)
        whitened[i] = gain.astype(grads[i].dtype) * (grads[i] - excess)
    return whitened, Whitening(flat_bases, energies)


def _next_basis(layout: Layout, grad: Array, basis: Array, energies: Array) -> Array:
    """A power iteration on the past's covariance plus this gradient's."""
    # Any fixed full-rank pattern starts the iteration, and frees it from rows with no gradient.
    row, column = (lax.broadcasted_iota(basis.dtype, basis.shape, axis) + 1 for axis in (0, 1))
    probe = basis + 1e-3 / math.sqrt(len(basis)) * jnp.cos(row * jnp.sqrt(column))
    along = layout.along(probe, grad)
    pulled = jnp.tensordot(grad, along, (layout.axes(grad)[1], list(range(1, along.ndim))))
    return jnp.linalg.qr(basis * energies[None, : layout.rank] + pulled.reshape(basis.shape))[0]


def _evening_out(energies: Array, other_directions: np.ndarray) -> tuple[Array, Array]:
    """What to take from each leading direction to level it with the rest, and a gain to make up."""
    leading, total = energies[:, :-1], energies[:, -1]
    rest = jnp.maximum(total - leading.sum(1), _LEAST_ENERGY * total)
    level = jnp.where(rest == 0, 1, rest / other_directions)[:, None]
    left = jnp.minimum(leading, level).sum(1) + level[:, 0] * other_directions
    return 1 - jnp.sqrt(level / jnp.maximum(leading, level)), jnp.sqrt(total / left)
