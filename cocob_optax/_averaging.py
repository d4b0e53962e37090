"""Results other than the last iterate, and `eval_params`, which reads them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cocob_optax._trees import (
    Path,
    PyTree,
    accumulators,
    leaves_by_path,
    map_by_path,
    matching_params,
    params_with_gradients,
    unboxed,
)


class IterateState(NamedTuple):
    """The mean of the iterates so far, or one of them, beside the inner optimizer's state."""

    count: Array
    iterate: PyTree
    remainder: PyTree  # what rounding has taken from the mean; None for a drawn iterate
    inner_state: PyTree


def with_mean_iterate(
    inner: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and keeps for `eval_params` the mean of `w_1 ... w_T`.

    Those are the weights at which the gradients were taken.

    >>> tx = with_mean_iterate(optax.sgd(1.0))
    >>> state = tx.init(0.0)
    >>> for w in (1.0, 2.0, 6.0):
    ...     _, state = tx.update(0.0, state, w)
    >>> print(eval_params(state, w))
    3.0
    """

    def average(state: IterateState, weights: PyTree, t: Array) -> tuple[PyTree, PyTree]:
        # Kahan's summation. Without it a float32 mean stops moving within 100,000 steps.
        moves = jax.tree.map(
            lambda mean, rest, w: rest + (w - mean - rest) / t.astype(w.dtype),
            state.iterate,
            state.remainder,
            weights,
        )
        means = optax.tree.add(state.iterate, moves)
        return means, optax.tree.sub(moves, optax.tree.sub(means, state.iterate))

    return _with_iterate(inner, average, accumulators)


def with_random_iterate(
    inner: optax.GradientTransformation, key: Array
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and keeps for `eval_params` one of `w_1 ... w_T`, drawn uniformly.

    Step `t` replaces the kept weights with probability `1 / t`, so `T` need not be known.
    """

    def draw(state: IterateState, weights: PyTree, t: Array) -> tuple[PyTree, None]:
        # The same draw for every leaf: the result is one iterate, not a mixture.
        replace = jax.random.randint(jax.random.fold_in(key, t), (), 0, t) == 0
        return optax.tree.where(replace, weights, state.iterate), None

    return _with_iterate(inner, draw, lambda params: None)


def _with_iterate(
    inner: optax.GradientTransformation,
    advance: Callable[[IterateState, PyTree, Array], tuple[PyTree, PyTree]],
    first_remainder: Callable[[PyTree], PyTree],
) -> optax.GradientTransformationExtraArgs:
    inner = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> IterateState:
        count = jnp.zeros((), jnp.int32)
        return IterateState(
            count, accumulators(params), first_remainder(params), inner.init(params)
        )

    def update(
        updates: PyTree, state: IterateState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, IterateState]:
        params = params_with_gradients(updates, params, "Averaging")
        count = jnp.asarray(optax.safe_increment(state.count))
        weights = jax.tree.map(lambda kept, w: jnp.asarray(w, kept.dtype), state.iterate, params)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        return updates, IterateState(count, *advance(state, weights, count), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def eval_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """The weights to evaluate and ship.

    That is the mean iterate for `kt`, `cocob_bounded` and `with_mean_iterate`, the drawn one for
    `with_random_iterate`, Optax's answer for a schedule-free optimizer, and otherwise `params`.
    The state may lie inside chains and wrappers, and the outermost average wins. Under
    `optax.partition`, each leaf gets its own optimizer's answer.
    """
    if any(map(_is_average, jax.tree.leaves(params, _is_average))):
        raise ValueError("params holds an optimizer's state. Call eval_params(opt_state, params).")
    weights = leaves_by_path(params)
    answers: dict[Path, Any] = {}
    for state in filter(None, map(_average_fields, jax.tree.leaves(opt_state, _is_average))):
        kept = leaves_by_path(state["iterate" if "iterate" in state else "z"])
        for path, w in matching_params(kept, weights).items():
            if "iterate" in state:
                answer = jnp.where(_against(state["count"], w) > 0, kept[path].astype(w.dtype), w)
            else:
                fields: Any = dict.fromkeys(optax.contrib.ScheduleFreeState._fields)
                fields |= {"b1": _against(state["b1"], w), "z": kept[path]}
                bare = optax.contrib.ScheduleFreeState(**fields)
                answer = optax.contrib.schedule_free_eval_params(bare, w)
            answers[path] = jnp.asarray(answer, w.dtype)
    return map_by_path(answers.get, params)


def _average_fields(node: Any) -> Mapping[str, Any]:
    """Known by their names, as `nnx.state` and checkpoints turn a state into a dict."""
    fields = node._asdict() if hasattr(node, "_asdict") else node
    kinds = ({"count", "iterate"}, {"b1", "weight_sum", "z"})
    found = isinstance(fields, Mapping) and any(names <= set(fields) for names in kinds)
    return fields if found else {}


def _is_average(node: Any) -> bool:
    return bool(_average_fields(node))


def _against(scalar: PyTree, weight: Array) -> Array:
    """A state's scalar, which `vmap` may have given leading axes, lined up with a weight."""
    array = jnp.asarray(unboxed(scalar))
    return jnp.expand_dims(array, tuple(range(array.ndim, weight.ndim)))
