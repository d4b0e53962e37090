"""`shrink`: a network with pruned units as smaller dense arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name
from lottery._chains import Link, along, input_axis, links, output_axis, unit_of_each_input
from lottery._masks import apply_mask, covers, matched_masks
from lottery._structures import Units


class Shrunk(NamedTuple):
    params: PyTree
    state: PyTree
    mask: PyTree  # all True, unless single weights were pruned too
    widths: dict[str, int]  # the units left in each layer that makes them, by the chain's names


def shrink(
    params: PyTree, mask: PyTree, units: Units, forward: Callable[..., PyTree], state: PyTree = None
) -> Shrunk:
    """Drops every unit that nothing reads. The narrower network has the same outputs.

    Args:
        params: The weights.
        mask: From `prune(..., structure=units)`. Units that any other mask leaves unread go too.
        units: Which layers feed which.
        forward: `params -> outputs` of the wide network on a sample batch, in evaluation mode.
            It checks that the dropped units reach the outputs by no other way.
        state: BatchNorm statistics, under the same module names as the parameters.

    Raises:
        ValueError: The outputs would change, or there is nothing to drop.

    >>> params = {"a": {"kernel": jnp.array([[1.0, 2.0]])}, "b": {"kernel": jnp.ones((2, 1))}}
    >>> mask = {"a": {"kernel": jnp.array([[False, True]])}, "b": {"kernel": jnp.eye(2, 1) == 0}}
    >>> forward = lambda p: p["a"]["kernel"] @ p["b"]["kernel"]
    >>> shrink(params, mask, Units(["a", "b"]), forward).widths
    {'a': 1}
    """
    masks = matched_masks(params, mask)
    params = apply_mask(params, mask)
    read = {link: _read_units(link, masks) for link in links(units.chains, params, masks)}
    if all(keep.all() for keep in read.values()):
        raise ValueError(
            "Every unit still has weights that read it, so none can be dropped exactly. Prune "
            "with structure=lottery.Units(...), which removes those weights too."
        )
    _check_unread(params, read, forward)

    def narrowed(path: Path, leaf: Any) -> Any:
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
    return Shrunk(*(map_by_path(narrowed, tree) for tree in (params, state, mask)), widths)


def _read_units(link: Link, masks: dict[Path, jax.Array]) -> np.ndarray:
    read = np.zeros(link.width, bool)
    for path in link.readers:
        keep = masks[path]
        others = [axis for axis in range(keep.ndim) if axis != input_axis(path, keep.ndim)]
        read[unit_of_each_input(path, keep.shape, link.width)[np.asarray(keep.any(others))]] = True
    read[0] |= not read.any()  # Flax builds no layer without units
    return read


def _unit_axis(link: Link, path: Path, leaf: Any) -> int | None:
    """The axis along which a leaf has a part for each of the link's units, if it does."""
    if path in link.makers:
        return output_axis(path, leaf.ndim)
    name = path[1:] if path[:1] == ("batch_stats",) else path
    owned = any(covers(module, name) for module in link.modules)
    return 0 if owned and getattr(leaf, "shape", ())[:1] == (link.width,) else None


def _check_unread(params: PyTree, read: dict[Link, np.ndarray], forward: Callable) -> None:
    """Gives the units to be dropped other values. The outputs must not notice."""
    rng = np.random.default_rng(0)

    def outputs(disturbed: dict[Link, np.ndarray]) -> list[np.ndarray]:
        def disturb(path: Path, leaf: Any) -> Any:
            for link, keep in disturbed.items():
                if (axis := _unit_axis(link, path, leaf)) is not None:
                    # Positive biases and scales get past any ReLU.
                    spread = (link.width / leaf.size) ** 0.5
                    noise = rng.normal(0 if path in link.makers else 3, spread, leaf.shape)
                    kept = along(jnp.asarray(keep), axis, leaf.ndim)
                    leaf = jnp.where(kept, leaf, noise.astype(leaf.dtype))
            return leaf

        results = leaves_by_path(forward(map_by_path(disturb, params))).values()
        return [np.asarray(x, float) for x in results]

    def unchanged(disturbed: dict[Link, np.ndarray]) -> bool:
        pairs = zip(outputs(disturbed), expected, strict=True)
        return all(np.allclose(a, b, rtol=1e-6, atol=0) for a, b in pairs)

    expected = outputs({})
    if not expected or not unchanged({}):
        raise ValueError(
            "forward must return the network's outputs, with no NaN, and the same on each call."
        )
    if not unchanged(read):
        link = next((link for link in read if not unchanged({link: read[link]})), next(iter(read)))
        raise ValueError(
            f"The pruned units of {path_name(link.makers[0])} still reach the outputs, as through "
            "a residual connection, a LayerNorm or a second reader, so dropping them would change "
            "the network. Leave that layer's outputs out of the chains."
        )
