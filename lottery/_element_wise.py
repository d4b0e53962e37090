"""Whether an optimizer can do without the pruned weights' state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import cocob_optax
from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path
from lottery._survivors import on_survivors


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
    except TypeError, ValueError:
        return False
    return bool(abs(whole - compact).max() < 1e-4 * abs(whole).max())
