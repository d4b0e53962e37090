"""Scores other than magnitude, for `prune(..., scores=...)`. The lowest go first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from cocob_optax._sharding import with_automatic_axes
from cocob_optax._trees import PyTree, sharded_like


def random_scores(key: Array, params: PyTree) -> PyTree:
    """Independent uniform scores, sharded like the parameters, and the same on any mesh."""
    leaves, structure = jax.tree.flatten(params)
    keys = jax.random.split(key, len(leaves))
    return structure.unflatten(map(_uniform_like, keys, leaves, strict=True))


@jax.jit
def _uniform_like(key: Array, leaf: Array) -> Array:
    def draw(key: Array, leaf: Array) -> Array:
        return sharded_like(jax.random.uniform(key, leaf.shape), leaf)

    return with_automatic_axes(draw, key, leaf, out_like=leaf)


def snip_scores(loss: Callable[[PyTree], Array], params: PyTree) -> PyTree:
    """SNIP (Lee et al., 2019): `|w * d loss / d w|`, where `loss(params)` is taken on some data.

    >>> print(snip_scores(lambda w: w @ jnp.array([3.0, 1.0]), jnp.array([-1.0, 2.0])))
    [3. 2.]
    """
    return sensitivity(params, jax.grad(loss)(params))


def sensitivity(params: PyTree, grads: PyTree) -> PyTree:
    return jax.tree.map(lambda w, grad: jnp.abs(w * grad), params, grads)


def synflow_scores(forward: Callable[[PyTree], Array], params: PyTree) -> PyTree:
    """SynFlow (Tanaka et al., 2020): the flow through each weight, with all weights made positive.

    `forward(params)` is the network's output, in evaluation mode, for an input of ones. Score
    masked weights, and prune in small steps, scoring again after each.
    """
    return snip_scores(lambda positive: jnp.sum(forward(positive)), jax.tree.map(jnp.abs, params))
