"""Results other than the last iterate, and `eval_params`, which reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cocob_optax._trees import (
    Path,
    PyTree,
    accumulators,
    find_nodes,
    leaves_by_path,
    map_by_path,
    matching_params,
    require_params,
    unboxed,
)


class IterateState(NamedTuple):
    """The mean of the iterates so far, or one of them, beside the inner optimizer's state."""

    count: Array
    iterate: PyTree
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
    return _with_iterate(inner, lambda kept, w, t: kept + (w - kept) / t.astype(w.dtype))


def with_random_iterate(
    inner: optax.GradientTransformation, key: Array
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and keeps for `eval_params` one of `w_1 ... w_T`, drawn uniformly.

    Step `t` replaces the kept weights with probability `1 / t`, so `T` need not be known.
    """

    def keep(kept: Array, w: Array, t: Array) -> Array:
        # The same draw for every leaf: the result is one iterate, not a mixture.
        return jnp.where(jax.random.randint(jax.random.fold_in(key, t), (), 0, t) == 0, w, kept)

    return _with_iterate(inner, keep)


def _with_iterate(
    inner: optax.GradientTransformation, keep: Callable[[Array, Array, Array], Array]
) -> optax.GradientTransformationExtraArgs:
    inner = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> IterateState:
        return IterateState(jnp.zeros((), jnp.int32), accumulators(params), inner.init(params))

    def update(
        updates: PyTree, state: IterateState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, IterateState]:
        require_params(params, "Averaging")
        count = jnp.asarray(optax.safe_increment(state.count))
        iterate = jax.tree.map(
            lambda kept, w: keep(kept, jnp.asarray(w).astype(kept.dtype), count),
            state.iterate,
            params,
        )
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        return updates, IterateState(count, iterate, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def eval_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """The weights to evaluate and ship.

    That is the mean iterate for `kt`, `cocob_bounded` and `with_mean_iterate`, the drawn one for
    `with_random_iterate`, Optax's answer for a schedule-free optimizer, and otherwise `params`.
    The state may lie inside chains and wrappers, and the outermost average wins. Under
    `optax.partition`, each leaf gets its own optimizer's answer.
    """
    weights = leaves_by_path(params)
    answers: dict[Path, Any] = {}
    for state in find_nodes(opt_state, (IterateState, optax.contrib.ScheduleFreeState)):
        averaged = isinstance(state, IterateState)
        kept = leaves_by_path(state.iterate if averaged else state.z)
        own = matching_params(kept, weights)
        if averaged:
            started = unboxed(state.count) > 0
            answers |= {p: jnp.where(started, kept[p].astype(w.dtype), w) for p, w in own.items()}
        else:
            bare = state._replace(b1=unboxed(state.b1), z=kept)
            answer: Any = optax.contrib.schedule_free_eval_params(bare, own)
            answers |= {p: answer[p].astype(w.dtype) for p, w in own.items()}
    return map_by_path(answers.get, params)
