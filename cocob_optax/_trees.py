"""Pytree helpers that see through the boxes Flax puts around arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

type PyTree = Any
type Path = tuple[str, ...]


def plain_path(key_path: jax.tree_util.KeyPath) -> Path:
    """A leaf's path as strings, the same whether or not the leaf sits in a Flax box.

    `nnx.Optimizer` shows an optimizer Variables in `init` and bare arrays in `update`.
    """
    if key_path and key_path[-1] == jax.tree_util.GetAttrKey("value"):
        key_path = key_path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in key_path)


def path_name(path: Path) -> str:
    return "/".join(path) or "<root>"


def outputs_first(path: Path) -> bool:
    """Equinox and PyTorch call a kernel `weight`, and store it the other way round from Flax."""
    return bool(path) and path[-1].startswith("weight")


def leaves_by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    return {plain_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def map_by_path(function: Callable[[Path, Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: function(plain_path(path), leaf), tree)


def find_nodes(tree: PyTree, kind: type | tuple[type, ...]) -> list[Any]:
    """The outermost nodes of a kind, however deep in chains and wrappers."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def unboxed(scalar: PyTree) -> jax.Array:
    """A scalar of an optimizer state, which `nnx.Optimizer` keeps in a Variable."""
    (array,) = jax.tree.leaves(scalar)
    return array


def sharded_like(x: jax.Array, leaf: Any) -> jax.Array:
    """A copy of `x`. Under jit, only an array that depends on a leaf inherits its sharding."""
    if not isinstance(leaf, jax.Array):
        return jnp.array(x)
    return _tied(x, leaf)


@jax.jit
def _tied(x: jax.Array, leaf: jax.Array) -> jax.Array:
    return jnp.where(False, leaf.astype(x.dtype), x)


def accumulators(params: PyTree, fill: jax.typing.ArrayLike = 0.0) -> PyTree:
    """New arrays shaped and sharded like `params`, in float32 or wider so that sums don't stall."""

    def accumulator(path: Path, leaf: Any) -> jax.Array:
        dtype = jnp.result_type(leaf)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"Parameter {path_name(path)} has dtype {dtype}, but coin betting needs real "
                "floating-point weights. Cast it, or leave it out with optax.partition."
            )
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        return sharded_like(jnp.full_like(leaf, fill, wide), leaf)

    return map_by_path(accumulator, params)


def params_with_gradients(grads: PyTree, params: PyTree, optimizer: str) -> PyTree:
    """`params` without the leaves that have no gradient, such as an Equinox model's functions."""
    if params is None:
        raise ValueError(f"{optimizer} needs the weights: call tx.update(grads, state, params).")
    if jax.tree.structure(grads) == jax.tree.structure(params):
        return params
    return map_by_path(matching_params(leaves_by_path(grads), leaves_by_path(params)).get, grads)


def matching_params(
    in_state: dict[Path, jax.Array], params: dict[Path, Any]
) -> dict[Path, jax.Array]:
    """The parameters that an optimizer, or a part of one, looks after."""
    for path, leaf in in_state.items():
        if path not in params or jnp.shape(params[path]) != jnp.shape(leaf):
            raise ValueError(
                f"The optimizer has a leaf {path_name(path)} of shape {jnp.shape(leaf)}, and the "
                "parameters do not. Pass the parameters that its state and gradients are for."
            )
    return {path: jnp.asarray(params[path]) for path in in_state}
