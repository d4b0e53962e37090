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
    path_name,
    sharded_like,
)
from lottery._masks import apply_mask, matched_masks, paths_with_none
from lottery._survivors import SurvivorState, is_element_wise, on_survivors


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
    return jax.tree.map(jnp.array, _held_mask(opt_state))


def rewind(
    saved_params: PyTree, mask: PyTree, tx: optax.GradientTransformation, *, step: int = 0
) -> tuple[PyTree, PyTree]:
    """Masked copies of `saved_params`, and a fresh state of `tx` that holds `mask`.

    Both are safe to donate.

    Args:
        saved_params: The weights to go back to.
        mask: The new mask.
        tx: An optimizer made with `masked`, for any mask of this model.
        step: For late rewinding, the step at which the weights were saved. Schedules move on to
            it; momentum, bias correction and the like start afresh.
    """
    if step < 0:
        raise ValueError(f"step must be zero or positive, but is {step}.")
    params = jax.tree.map(jnp.array, apply_mask(saved_params, mask))
    opt_state = jax.tree.map(jnp.array, tx.init(params))
    new, weights = leaves_by_path(mask), leaves_by_path(params)
    for path in sorted(new.keys() - paths_with_none(_held_mask(opt_state)).keys()):
        raise ValueError(
            f"The mask covers {path_name(path)}, but that leaf's optimizer is not masked, so its "
            "pruned weights would return. Put lottery.masked around the whole optimizer."
        )

    def with_new_mask(state: MaskState) -> MaskState:
        own = jax.tree.unflatten(
            jax.tree.structure(state.mask, is_leaf=lambda node: node is None),
            [
                sharded_like(new[path], weights[path]) if path in new else None
                for path in paths_with_none(state.mask)
            ],
        )
        if isinstance(state.inner_state, SurvivorState):
            _check_within(own, state.mask)
        return state._replace(mask=own)

    opt_state = _map_nodes(lambda node: isinstance(node, MaskState), with_new_mask, opt_state)
    if step and any(map(_is_schedule, jax.tree.leaves(opt_state, _is_schedule))):
        schedules = iter(_schedules_after(tx, params, opt_state, step))
        opt_state = _map_nodes(_is_schedule, lambda _: next(schedules), opt_state)
    return params, opt_state


def _check_within(mask: PyTree, first_mask: PyTree) -> None:
    new = leaves_by_path(mask)
    for path, first in leaves_by_path(first_mask).items():
        if jnp.any(new.get(path, True) & ~first):
            raise ValueError(
                f"The mask keeps weights of {path_name(path)} that this compact optimizer has no "
                "state for. Build it again, with masked(inner, mask, compact=True)."
            )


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


def _held_mask(opt_state: PyTree) -> PyTree:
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


def _is_schedule(node: Any) -> bool:
    # Optax has one such state each for rates, injected hyperparameters and weight decay.
    return "Schedule" in type(node).__name__ and getattr(node, "_fields", ()) == ("count",)


def _map_nodes(matches: Callable[[Any], bool], function: Callable, tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: function(node) if matches(node) else node, tree, is_leaf=matches
    )


@functools.partial(jax.jit, static_argnums=0)
def _schedules_after(
    tx: optax.GradientTransformation, params: PyTree, opt_state: PyTree, steps: int
) -> list[Any]:
    """The schedules' states after some updates. The compiler drops the rest of the work.

    Setting their counts would be wrong under wrappers such as `optax.MultiSteps`.
    """
    update = optax.with_extra_args_support(tx).update
    zeros = optax.tree.zeros_like(params)
    opt_state = jax.lax.fori_loop(
        0, steps, lambda _, state: update(zeros, state, params, value=jnp.zeros(()))[1], opt_state
    )
    return list(filter(_is_schedule, jax.tree.leaves(opt_state, _is_schedule)))
