"""Masks: a boolean array for each prunable leaf, True where a weight survives; None elsewhere."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath

from cocob_optax._trees import (
    Path,
    PyTree,
    leaves_by_path,
    map_by_path,
    path_name,
    plain_path,
    sharded_like,
)

type Prunable = Callable[[KeyPath, Any], bool]

_MATRIX_NAMES = {"kernel", "w", "w_i", "w_h"}  # Flax and Haiku
# Equinox gives these names to embeddings and norm scales too, so their module decides.
_SHARED_NAMES = {"weight", "weight_ih", "weight_hh"}
_MATRIX_MODULES = re.compile("Linear|Dense|Conv|Cell|Attention")


def full_mask(
    params: PyTree, prunable: Prunable | None = None, *, exclude: Iterable[str] = ()
) -> PyTree:
    """The mask of the dense network.

    Args:
        params: Any pytree of weights.
        prunable: `(path, leaf) -> bool`, with paths as in `jax.tree.map_with_path`. By default,
            the weight matrices of dense, convolution, attention and recurrent layers.
        exclude: Leaves or modules to leave out, by name: `"head"`, `"block/0/conv/kernel"`.

    >>> mask = full_mask({"kernel": jnp.ones((1, 2)), "bias": jnp.ones(2)})
    >>> print(mask["kernel"], mask["bias"])
    [[ True  True]] None
    """
    excluded = as_names(exclude)
    check_names("exclude", excluded, params)
    chosen = prunable or (lambda path, leaf: _is_weight_matrix(params, path, leaf))

    def leaf_mask(path: KeyPath, leaf: Any) -> Array | None:
        if not chosen(path, leaf) or any(covers(name, plain_path(path)) for name in excluded):
            return None
        return sharded_like(jnp.ones_like(leaf, bool), leaf)

    mask = jax.tree.map_with_path(leaf_mask, params)
    if not jax.tree.leaves(mask):
        raise ValueError(
            f"Nothing is prunable among {_listed(params)}. Choose the leaves yourself, "
            "as in prunable=lambda path, leaf: leaf.ndim >= 2."
        )
    return mask


def apply_mask(params: PyTree, mask: PyTree) -> PyTree:
    """A copy of `params`, safe to donate, with each pruned weight set to zero."""
    keep = matched_masks(params, mask)

    def copy(path: Path, w: Any) -> Any:
        if path in keep:
            return jnp.where(keep[path], w, 0)
        return jnp.copy(w) if isinstance(w, Array) else w

    return map_by_path(copy, params)


def matched_masks(params: PyTree, mask: PyTree) -> dict[Path, Array]:
    """The mask's arrays by path, each checked against its weights."""
    weights, masks = leaves_by_path(params), leaves_by_path(mask)
    for path, keep in masks.items():
        if path not in weights:
            problem = f"is not among the parameters ({_listed(params)})"
        elif jnp.shape(keep) != jnp.shape(weights[path]):
            problem = f"has shape {jnp.shape(keep)}, but its weights {jnp.shape(weights[path])}"
        elif jnp.result_type(keep) != jnp.bool_:
            problem = f"has dtype {jnp.result_type(keep)}, not bool"
        else:
            continue
        raise ValueError(
            f"Mask leaf {path_name(path)} {problem}. Start from full_mask(params) of this model."
        )
    listed = paths_with_none(mask)
    for key_path, leaf in jax.tree.leaves_with_path(params):
        path = plain_path(key_path)
        unlisted = listed.keys().isdisjoint(path[: n + 1] for n in range(len(path)))
        if unlisted and (mask is None or _is_weight_matrix(params, key_path, leaf)):
            raise ValueError(
                f"The mask has no entry for {path_name(path)}, not even None. "
                "Start from full_mask(params) of this model."
            )
    return masks


def paths_with_none(tree: PyTree) -> dict[Path, Any]:
    """Like `leaves_by_path`, but None counts as a leaf."""
    return leaves_by_path(tree, is_leaf=lambda node: node is None)


def as_names(names: Iterable[str]) -> list[Any]:
    """A lone name is one name, not its letters."""
    return [names] if isinstance(names, str) else list(names)


def covers(name: str, path: Path) -> bool:
    """Whether `name` is the leaf at `path`, a module that holds it, or "*"."""
    return name == "*" or f"{path_name(path)}/".startswith(f"{name}/")


def check_names(option: str, names: Iterable[str], params: PyTree) -> None:
    paths = paths_with_none(params)
    for name in names:
        if not any(covers(name, path) for path in paths):
            raise ValueError(f"{option} names {name!r}, which is not among {_listed(params)}.")


def _listed(params: PyTree, most: int = 12) -> str:
    names = [path_name(path) for path in leaves_by_path(params)]
    return ", ".join(names[:most] + ["..."] * (len(names) > most)) or "no leaves"


def _is_weight_matrix(params: PyTree, key_path: KeyPath, leaf: Any) -> bool:
    path = plain_path(key_path)
    if not path or getattr(leaf, "ndim", 0) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return False
    name = path[-1]
    if name not in _SHARED_NAMES or not isinstance(key_path[-1], GetAttrKey):
        return name in _MATRIX_NAMES
    owner_path = key_path[: len(path) - 1]
    nodes = jax.tree.leaves_with_path(
        params,
        is_leaf=lambda at, _: at == owner_path or at != owner_path[: len(at)],
        is_leaf_takes_path=True,
    )
    owner = dict(nodes)[owner_path]
    return any(_MATRIX_MODULES.search(kind.__name__) for kind in type(owner).__mro__)
