"""How many weights a mask keeps, leaf by leaf."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._sharding import for_every_host
from cocob_optax._trees import PyTree, leaves_by_path
from lottery._counting import count_true
from lottery._pruning import layer_axes, layer_names

# A leaf is flagged when its share is this many times below the whole network's.
_STARVED_RATIO = 20


class LeafCount(NamedTuple):
    kept: int
    total: int


@dataclass(frozen=True)
class Summary:
    """Exact counts of a mask's prunable weights. Printing it gives a table."""

    leaves: dict[str, LeafCount]

    @property
    def kept(self) -> int:
        return sum(leaf.kept for leaf in self.leaves.values())

    @property
    def total(self) -> int:
        return sum(leaf.total for leaf in self.leaves.values())

    @property
    def remaining(self) -> float:
        return self.kept / self.total

    def __str__(self) -> str:
        rows = [*self.leaves.items(), ("total", LeafCount(self.kept, self.total))]
        names, digits = max(len(name) for name, _ in rows), len(f"{self.total:,}")
        lines = []
        for name, (kept, total) in rows:
            share = kept / total if total else 1.0
            starved = kept <= 1 < total or share * _STARVED_RATIO < self.remaining
            counts = f"{kept:>{digits},} / {total:>{digits},}"
            lines.append(f"{name:<{names}}  {counts}  {share:7.2%}" + "  starved" * starved)
        return "\n".join(lines)


def summary(mask: PyTree, *, layer_axis: PyTree = None) -> Summary:
    """Kept and total weights for each prunable leaf, or with `prune`'s `layer_axis` each layer.

    >>> print(summary({"kernel": jnp.array([[True, True], [True, False]]), "bias": None}))
    kernel  3 / 4   75.00%
    total   3 / 4   75.00%
    """
    masks = leaves_by_path(mask)
    if not masks or any(jnp.result_type(keep) != jnp.bool_ for keep in masks.values()):
        raise ValueError("summary takes a mask of boolean arrays, as from full_mask or prune.")
    axes = (None,) * len(masks) if layer_axis is None else layer_axes(layer_axis, mask, masks)
    counts = jax.device_get(list(map(_count_rows, masks.values(), axes, strict=True)))
    leaves = {}
    for (path, keep), axis, rows in zip(masks.items(), axes, counts, strict=True):
        names = layer_names(path, keep, axis)
        for name, kept in zip(names, np.split(rows, len(names)), strict=True):
            leaves[name] = LeafCount(int(kept.sum(dtype=np.int64)), jnp.size(keep) // len(names))
    return Summary(leaves)


@functools.partial(jax.jit, static_argnums=1)
def _count_rows(keep: jax.Array, axis: int | None) -> jax.Array:
    # By row even with no axis, as stacked layers may hold more weights than 32 bits can count.
    return for_every_host(jax.vmap(count_true, axis or 0), jnp.atleast_1d(keep))
