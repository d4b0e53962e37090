"""An optimizer that keeps state for surviving weights only."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.core import Tracer

import cocob_optax
from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name


class SurvivorState(NamedTuple):
    indices: dict[str, Array]  # for each pruned leaf, its survivors' places in the flattened leaf
    inner_state: PyTree


def on_survivors(
    inner: optax.GradientTransformationExtraArgs, mask: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Only `init` reads `mask`, so one `update` serves every mask, compiled anew for each count."""

    def init(params: PyTree) -> SurvivorState:
        weights = leaves_by_path(params)
        indices = {
            path_name(path): jnp.asarray(_survivors(path, keep))
            for path, keep in leaves_by_path(mask).items()
            if path in weights
        }
        return SurvivorState(indices, inner.init(_gathered(indices, params)))

    def update(
        updates: PyTree, state: SurvivorState, params: PyTree, **extra_args: Any
    ) -> tuple[PyTree, SurvivorState]:
        gather = functools.partial(_gathered, state.indices)
        steps, inner_state = inner.update(
            gather(updates), state.inner_state, gather(params), **extra_args
        )
        weights = leaves_by_path(params)

        def scatter(path: Path, step: Array) -> Array:
            if (index := state.indices.get(path_name(path))) is None:
                return step
            flat = jnp.zeros(weights[path].size, step.dtype).at[index].set(step.ravel(), **_ORDERED)
            return flat.reshape(weights[path].shape)

        return map_by_path(scatter, steps), state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def is_element_wise(
    inner: optax.GradientTransformation, params: PyTree, mask: PyTree, steps: int = 1000
) -> bool:
    """Whether `inner` does on the survivors alone what it does on whole leaves.

    Its state must be shaped like the weights, and it must pass so many steps on a miniature.
    """
    inner = optax.with_extra_args_support(inner)
    shapes = {(), *(jnp.shape(w) for w in jax.tree.leaves(params))}
    if any(x.shape not in shapes for x in jax.tree.leaves(jax.eval_shape(inner.init, params))):
        return False
    rng, prunable = np.random.default_rng(0), leaves_by_path(mask)

    def draw(path: Path, w: Any) -> np.ndarray:
        x = rng.normal(size=(3,) * jnp.ndim(w)).astype(np.float32)
        return x * (np.arange(x.size).reshape(x.shape) % 2 == 0) if path in prunable else x

    weights, steady, wobbly = (map_by_path(draw, params) for _ in range(3))
    keep = map_by_path(lambda path, w: w != 0 if path in prunable else None, weights)

    def update_sums(tx: optax.GradientTransformationExtraArgs) -> Array:
        # The weights stay put, so that rounding cannot grow into a difference.
        def step(i: Array, carry: tuple) -> tuple:
            grads = optax.tree.add_scale(steady, jnp.sin(i.astype(jnp.float32)), wobbly)
            updates, state = tx.update(grads, carry[0], weights, value=jnp.float32(1))
            flat = jnp.concatenate([jnp.ravel(u) for u in jax.tree.leaves(updates)])
            return state, carry[1] + flat.astype(jnp.float32)

        start = tx.init(weights), jnp.zeros(optax.tree.size(weights), jnp.float32)
        state, sums = jax.lax.fori_loop(0, steps, step, start)
        cocob_optax.eval_params(state, weights)  # raises if it keeps an average of the survivors
        return sums

    try:
        both = jax.jit(lambda: [update_sums(inner), update_sums(on_survivors(inner, keep))])
        # A bare compiled call runs at once even when `init` itself is being traced.
        whole, compact = map(np.asarray, both.lower().compile()())
    except (TypeError, ValueError):
        return False
    return bool(abs(whole - compact).max() < 1e-4 * abs(whole).max())


_ORDERED: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "mode": "promise_in_bounds",
}


def _survivors(path: Path, keep: Any) -> np.ndarray:
    if isinstance(keep, Tracer) or keep.size >= 2**31:
        raise ValueError(
            f"compact=True needs the mask of {path_name(path)} outside jit and vmap, as it decides "
            "the state's shapes, and with fewer than 2**31 weights."
        )
    return np.flatnonzero(keep).astype(np.int32)


def _gathered(indices: dict[str, Array], tree: PyTree) -> PyTree:
    def gather(path: Path, x: Any) -> Any:
        if (index := indices.get(path_name(path))) is None:
            return x
        # With as many axes as before, since rules such as "decay only matrices" count them.
        return jnp.ravel(x).at[index].get(**_ORDERED).reshape((1,) * (x.ndim - 1) + index.shape)

    return map_by_path(gather, tree)
