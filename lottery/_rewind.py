"""Going back to saved weights, with a fresh optimizer state that holds the new mask."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cocob_optax._trees import (
    PyTree,
    leaves_by_path,
    path_name,
    sharded_like,
)
from lottery._masked import MaskState, held_mask
from lottery._masks import apply_mask, paths_with_none
from lottery._survivors import SurvivorState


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
    for path in sorted(new.keys() - paths_with_none(held_mask(opt_state)).keys()):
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
