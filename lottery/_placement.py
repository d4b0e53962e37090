"""Where arrays lie, and putting stored ones back there, in a model's own containers."""

from typing import Any

import jax
import jax.numpy as jnp

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name

_ADVICE = "Pass the model that it was saved from, split into its parameters and its state."


def devices_of(tree: PyTree) -> frozenset:
    return frozenset(device for leaf in jax.tree.leaves(tree) for device in leaf.devices())


def on_cpu(tree: PyTree) -> bool:
    return all(device.platform == "cpu" for device in devices_of(tree))


def on_one_cpu(tree: PyTree) -> bool:
    return len(devices_of(tree)) == 1 and on_cpu(tree)


def is_spread(leaf: Any) -> bool:
    return getattr(leaf, "sharding", None) is not None and leaf.sharding.num_devices > 1


def raw(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def template(tree: PyTree) -> PyTree:
    """All that `placed_like` needs to know of a tree, without holding its memory."""

    def describe(x: Any) -> jax.ShapeDtypeStruct:
        # Placing an array that was free to move would make jit compile again.
        placed = x.committed if isinstance(x, jax.Array) else hasattr(x, "sharding")
        return jax.ShapeDtypeStruct(
            jnp.shape(x), jax.typeof(x).dtype, sharding=x.sharding if placed else None
        )

    return jax.tree.map(describe, tree)


def placed_like(arrays: dict[Path, Any], like: PyTree) -> PyTree:
    """The arrays on the device, in the containers and with the shardings of a `template`."""

    def place(path: Path, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        array: Any = arrays.get(path)
        if array is not None and _is_key(leaf):
            array = jax.random.wrap_key_data(array, dtype=leaf.dtype)
        if array is None or array.shape != leaf.shape:
            found = "no such leaf" if array is None else f"shape {array.shape}"
            raise ValueError(
                f"The model has {path_name(path)} with shape {leaf.shape}, but what was saved "
                f"has {found}. {_ADVICE}"
            )
        return jax.device_put(array, leaf.sharding, may_alias=False)

    for path in arrays.keys() - leaves_by_path(like).keys():
        raise ValueError(f"What was saved has {path_name(path)}, but the model does not. {_ADVICE}")
    return map_by_path(place, like)


def mask_template(params_like: PyTree, masks: dict[Path, Any]) -> PyTree:
    return map_by_path(lambda path, leaf: leaf if path in masks else None, params_like)


def nested(arrays: dict[Path, Any]) -> PyTree:
    if not arrays or () in arrays:
        return arrays.get(())
    heads = dict.fromkeys(path[0] for path in arrays)
    return {head: nested({p[1:]: x for p, x in arrays.items() if p[0] == head}) for head in heads}


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
