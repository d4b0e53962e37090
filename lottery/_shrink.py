"""`shrink`: a network with pruned units as smaller dense arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._trees import Path, PyTree, map_by_path, path_name
from lottery._chains import Link, input_axis, links, output_axis, unit_of_each_input
from lottery._masks import apply_mask, covers, matched_masks
from lottery._structures import Units


class Shrunk(NamedTuple):
    params: PyTree
    state: PyTree
    mask: PyTree  # all True, unless single weights were pruned too
    widths: dict[str, int]  # the units left in each layer that makes them, by the chain's names


def shrink(
    params: PyTree,
    mask: PyTree,
    units: Units,
    forward: Callable[[Shrunk], PyTree],
    state: PyTree = None,
) -> Shrunk:
    """Drops every unit that nothing reads. The narrower network has the same outputs.

    Args:
        params: The weights.
        mask: From `prune(..., structure=units)`. Units that any other mask leaves unread go too.
        units: Which layers feed which.
        forward: From a `Shrunk` to its outputs on a sample batch, in evaluation mode. It is
            called on the wide and the narrow network, which must agree.
        state: BatchNorm statistics, under the same module names as the parameters.

    Raises:
        ValueError: The outputs would change, or there is nothing to drop.

    >>> params = {"a": {"kernel": jnp.array([[1.0, 2.0]])}, "b": {"kernel": jnp.ones((2, 1))}}
    >>> mask = {"a": {"kernel": jnp.array([[False, True]])}, "b": {"kernel": jnp.eye(2, 1) == 0}}
    >>> forward = lambda net: net.params["a"]["kernel"] @ net.params["b"]["kernel"]
    >>> shrink(params, mask, Units(["a", "b"]), forward).widths
    {'a': 1}
    """
    masks = matched_masks(params, mask)
    read = {link: _read_units(link, masks) for link in links(units.chains, params, masks)}
    if all(keep.all() for keep in read.values()):
        raise ValueError(
            "Every unit still has weights that read it, so none can be dropped exactly. Prune "
            "with structure=lottery.Units(...), which removes those weights too."
        )
    widths = {name: link.width for link in read for name in link.modules[: len(link.makers)]}
    wide = Shrunk(apply_mask(params, mask), state, mask, widths)

    expected = _outputs(forward, wide)
    blank = wide._replace(params=apply_mask(params, jax.tree.map(jnp.zeros_like, mask)))
    if not _agree(_outputs(forward, wide), expected) or _agree(_outputs(forward, blank), expected):
        raise ValueError(
            "forward must return outputs that depend on the `params` of its argument, with no "
            "NaN, and the same on each call."
        )

    def fault(chosen: dict[Link, np.ndarray]) -> str | None:
        try:
            same = _agree(_outputs(forward, _narrowed(wide, chosen)), expected)
        except Exception as error:  # each library has its own for a shape that does not fit
            return f"the network no longer runs ({str(error).partition(chr(10))[0]})"
        return None if same else "the outputs change"

    if fault(read):
        suspects = ({link: keep} for link, keep in read.items())
        culprit = next(filter(fault, suspects), read)
        raise ValueError(
            f"Without the pruned units of {path_name(next(iter(culprit)).makers[0])}, "
            f"{fault(culprit)}. Name any BatchNorm in the chain, pass its statistics as `state`, "
            "and build the model from `widths`, in evaluation mode. Units that feed a residual "
            "connection or a LayerNorm cannot be dropped."
        )
    return _narrowed(wide, read)


def _narrowed(wide: Shrunk, read: dict[Link, np.ndarray]) -> Shrunk:
    def cut(path: Path, leaf: Any) -> Any:
        for link, keep in read.items():
            if path in link.readers:
                inputs = keep[unit_of_each_input(path, leaf.shape, link.width)]
                leaf = jnp.take(leaf, np.flatnonzero(inputs), input_axis(path, leaf.ndim))
            if (axis := _unit_axis(link, path, leaf)) is not None:
                leaf = jnp.take(leaf, np.flatnonzero(keep), axis)
        return leaf

    widths = {
        name: int(keep.sum())
        for link, keep in read.items()
        for name in link.modules[: len(link.makers)]
    }
    return Shrunk._make([*(map_by_path(cut, tree) for tree in wide[:3]), wide.widths | widths])


def _outputs(forward: Callable[[Shrunk], PyTree], network: Shrunk) -> list[jax.Array]:
    with jax.default_matmul_precision("highest"):
        return [jnp.asarray(x) for x in jax.tree.leaves(forward(network))]


def _agree(outputs: list[jax.Array], expected: list[jax.Array]) -> bool:
    """Up to the rounding of sums that are taken in another order."""

    def close(a: jax.Array, b: jax.Array) -> bool:
        rounding = 0.03 if b.dtype.itemsize < 4 else 1e-4
        x, y = np.asarray(a, float), np.asarray(b, float)
        return x.shape == y.shape and np.allclose(x, y, 0, rounding * abs(y).max(initial=0))

    return all(close(a, b) for a, b in zip(outputs, expected, strict=True))


def _read_units(link: Link, masks: dict[Path, jax.Array]) -> np.ndarray:
    read = np.zeros(link.width, bool)
    for path in link.readers:
        keep = masks[path]
        others = [axis for axis in range(keep.ndim) if axis != input_axis(path, keep.ndim)]
        read[
            unit_of_each_input(path, keep.shape, link.width)[np.asarray(keep.any(tuple(others)))]
        ] = True
    read[0] |= not read.any()  # Flax builds no layer without units
    return read


def _unit_axis(link: Link, path: Path, leaf: Any) -> int | None:
    """The axis along which a leaf has a part for each of the link's units, if it does."""
    if path in link.makers:
        return output_axis(path, leaf.ndim)
    name = path[1:] if path[:1] == ("batch_stats",) else path
    owned = any(covers(module, name) for module in link.modules)
    return 0 if owned and getattr(leaf, "shape", ())[:1] == (link.width,) else None
