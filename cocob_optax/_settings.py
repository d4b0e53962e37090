"""An optimizer's arguments: checked, and spread over the leaves of the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from cocob_optax._trees import PyTree, leaves_by_path, path_name


def check_range(name: str, setting: Any, *, zero_allowed: bool = False) -> None:
    wanted = "zero or positive" if zero_allowed else "positive"
    for path, leaf in leaves_by_path(setting, is_leaf=lambda node: node is None).items():
        if isinstance(leaf, Tracer):
            continue
        where = "/".join((name, *path))
        if callable(leaf):
            raise TypeError(
                f"{where} must be a number. For a schedule, use optax.inject_hyperparams."
            )
        value = np.asarray(leaf, float)
        if not np.all(np.isfinite(value) & (value >= 0 if zero_allowed else value > 0)):
            raise ValueError(f"{where} must be finite and {wanted}, but is {leaf}.")


def per_leaf(name: str, prefix: PyTree, params: PyTree) -> list[Any]:
    """Matched by path, as `nnx.Optimizer` takes the parameters out of their boxes."""
    table = leaves_by_path(prefix, is_leaf=lambda node: node is None)
    if () in table and not np.shape(table[()]):
        return [table[()]] * len(jax.tree.leaves(params))
    values = []
    for path, weight in leaves_by_path(params).items():
        owner = next((path[:n] for n in range(len(path), -1, -1) if path[:n] in table), None)
        if owner is None:
            raise ValueError(f"{name} has no value for {path_name(path)}. Give every leaf one.")
        own, wanted = np.shape(table[owner]), np.shape(weight)
        sizes = zip(own[::-1], wanted[::-1], strict=False)
        if len(own) > len(wanted) or any(a not in (1, b) for a, b in sizes):
            raise ValueError(
                f"{name} has shape {own} for {path_name(path)}, whose shape is {wanted}. "
                "Pass a number, or an array that broadcasts to that shape."
            )
        values.append(table[owner])
    return values


def decay_per_leaf(weight_decay: ArrayLike, mask: PyTree) -> Callable[[PyTree], list[Any]]:
    """A function from the parameters to each leaf's decay, or None where it has none."""
    check_range("weight_decay", weight_decay, zero_allowed=True)
    if any(np.ndim(flag) for flag in jax.tree.leaves(mask)):
        raise ValueError(
            "mask holds arrays, but it chooses the leaves to decay, with one boolean for each. "
            "To keep pruned weights at zero, use lottery.masked(optimizer, mask)."
        )

    def decay_by_leaf(params: PyTree) -> PyTree:
        if isinstance(weight_decay, int | float) and weight_decay == 0:
            return None
        if mask is None:
            return weight_decay
        # An Equinox module of booleans is callable too, but it is not a leaf.
        decayed = mask(params) if callable(mask) and jax.tree_util.all_leaves([mask]) else mask
        return jax.tree.map(lambda flag: weight_decay if flag else None, decayed)

    return lambda params: per_leaf("The weight decay's mask", decay_by_leaf(params), params)
