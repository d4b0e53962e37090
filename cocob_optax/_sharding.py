"""Code that reshapes and contracts arrays, on a mesh with explicit axes."""

from collections.abc import Callable
from typing import Any

import jax

from cocob_optax._trees import PyTree


def with_automatic_axes(function: Callable[..., Any], *args: PyTree, out_like: PyTree) -> Any:
    """`function(*args)`, with the compiler placing the steps that explicit axes would refuse.

    `out_like` is a prefix of the result: an array whose sharding to take, or None to replicate.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((args, out_like)))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(*args)
    specs = jax.tree.map(
        lambda x: jax.P() if x is None else jax.typeof(x).sharding.spec,
        out_like,
        is_leaf=lambda x: x is None,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def for_every_host(function: Callable[..., Any], *args: PyTree) -> Any:
    """`function(*args)`, replicated: a process can read only what lies on its own devices."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
    result = with_automatic_axes(function, *args, out_like=None)
    mesh = next((mesh for mesh in meshes if mesh.auto_axes), None)
    if mesh is None:
        return result
    return jax.lax.with_sharding_constraint(result, jax.NamedSharding(mesh, jax.P()))
