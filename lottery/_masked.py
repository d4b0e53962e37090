"""Training under a mask, which lives in the optimizer's state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cocob_optax._trees import (
    PyTree,
    find_nodes,
    leaves_by_path,
    map_by_path,
    params_with_gradients,
    sharded_like,
)
from lottery._element_wise import is_element_wise
from lottery._masks import apply_mask, matched_masks
from lottery._survivors import on_survivors


class MaskState(NamedTuple):
    mask: PyTree
    inner_state: PyTree


def masked(
    inner: optax.GradientTransformation, mask: PyTree, *, compact: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Wraps any optimizer so that pruned weights stay exactly zero.

    `inner` sees masked gradients and parameters. A pruned weight's update is `-params`, so it
    is zero after one step even if it was never zeroed. Put the whole chain inside.

    `mask` is only the first mask: `rewind` puts later ones in the state, so that one compiled
    step serves every round.

    With `compact`, an element-wise optimizer keeps state for this mask's survivors only. The
    results are the same, but the state's shapes, and so the compiled step, belong to the mask.

    >>> params = {"kernel": jnp.array([[1.0, 1.0]])}
    >>> tx = masked(optax.sgd(0.5), {"kernel": jnp.array([[True, False]])})
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> optax.apply_updates(params, updates)["kernel"].tolist()
    [[0.5, 0.0]]
    """
    whole = optax.with_extra_args_support(inner)
    inner = on_survivors(whole, mask) if compact else whole

    def init(params: PyTree) -> MaskState:
        own_mask = _copy_for(params, mask)
        if compact and not is_element_wise(whole, params, mask):
            raise ValueError(
                "compact=True needs an optimizer that treats each weight by itself and keeps no "
                "average, such as cocob, Adam or SGD. This one would train differently without "
                "whole matrices, so leave compact out."
            )
        return MaskState(own_mask, inner.init(apply_mask(params, own_mask)))

    def update(
        updates: PyTree, state: MaskState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, MaskState]:
        params = params_with_gradients(updates, params, "lottery.masked")
        grads = _where_pruned(lambda w: 0, state.mask, updates, params)
        updates, inner_state = inner.update(
            grads, state.inner_state, apply_mask(params, state.mask), **extra_args
        )
        updates = _where_pruned(jnp.negative, state.mask, updates, params)
        return updates, MaskState(state.mask, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def get_mask(opt_state: PyTree) -> PyTree:
    """A copy of the mask that an optimizer state holds, however deep in chains and wrappers."""
    # The state's own arrays would be deleted by donation, and overwritten by `nnx.update`.
    return jax.tree.map(jnp.array, held_mask(opt_state))


def _where_pruned(
    fill: Callable[[Array], Any], mask: PyTree, updates: PyTree, params: PyTree
) -> PyTree:
    """Sets the pruned entries of `updates` to `fill(params)`."""
    keep = matched_masks(updates, mask)

    def step(updates: PyTree, params: PyTree) -> PyTree:
        weights = leaves_by_path(params)
        return map_by_path(lambda path, u: _select(keep[path], u, fill(weights[path])), updates)

    routed = optax.masked(optax.stateless(step), map_by_path(lambda path, _: path in keep, updates))
    return routed.update(updates, routed.init(params), params)[0]


def _select(keep: Array, update: Array, fill: Any) -> Array:
    # Promote rather than round: a rounded `-params` would not cancel the weight.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.where(keep, update, fill)


def _copy_for(params: PyTree, mask: PyTree) -> PyTree:
    """A copy of the mask (states get donated) in the containers that `params` uses."""
    weights = leaves_by_path(params, is_leaf=_is_hole)
    # Leaves that optax.partition gave to another optimizer are holes. optax.tree_map_params
    # passes a placeholder with no leaves at all.
    holes = [path for path, w in weights.items() if _is_hole(w)] if weights else [()]
    own = map_by_path(
        lambda path, keep: None if any(path[: len(hole)] == hole for hole in holes) else keep, mask
    )
    keep = matched_masks(params, own)

    return map_by_path(
        lambda path, w: sharded_like(keep[path], w) if path in keep else None, params
    )


def held_mask(opt_state: PyTree) -> PyTree:
    states = find_nodes(opt_state, MaskState)
    if not states:
        raise ValueError("This optimizer holds no mask. Build it with lottery.masked(inner, mask).")
    return functools.reduce(_fill_holes, (state.mask for state in states))


def _is_hole(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _fill_holes(mask: PyTree, other: PyTree) -> PyTree:
    """Under optax.partition, each state holds only its own leaves' masks."""
    if _is_hole(mask):
        return other
    if _is_hole(other) or mask is None or jax.tree_util.all_leaves([mask]):
        return mask
    return jax.tree.map(_fill_holes, mask, other, is_leaf=lambda node: node is not mask)
