"""`prune`: checks what the user asked for, and hands it to the selection."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name
from lottery._counting import MAX_LAYER_SIZE
from lottery._grouping import Leaves
from lottery._layers import depth
from lottery._masks import check_names, covers, matched_masks, paths_with_none
from lottery._round import Plan, pruning_round
from lottery._selection import Findings
from lottery._structures import Structure, tilings

Scope = Literal["global", "layer"]


def prune(
    params: PyTree,
    mask: PyTree,
    fraction: PyTree,
    *,
    scope: Scope = "global",
    structure: Structure | None = None,
    scores: PyTree = None,
    layer_axis: PyTree = None,
    strict: bool = True,
) -> PyTree:
    """A new mask without the `round(fraction * survivors)` smallest surviving weights.

    Ties go in order of leaf, then of index. Each layer keeps its largest survivor. Under `jit`
    and `vmap` only structure is checked: a NaN weight ranks above every number, and a count
    that cannot be met removes as many weights as it can.

    Args:
        params: The weights.
        mask: The current mask.
        fraction: The share of survivors to remove, in [0, 1). With `scope="layer"` it may differ
            by layer: a tree shaped like the parameters, or names: `{"*": 0.2, "head": 0.1}`.
        scope: "global" ranks all layers together; "layer" ranks each by itself.
        structure: Remove whole `Units`, `Slices` or `Blocks`, which are then what is ranked and
            counted, or keep to an `NOfM` pattern.
        scores: Rank by these, lowest first, instead of by magnitude. Shaped like the parameters.
        layer_axis: The axis along which leaves stack their layers, as under `scan`: an integer
            for all leaves, or by name: `{"blocks": 0}`. None means not stacked.
        strict: If False, a count that cannot be met removes as many weights as it can.

    >>> params = {"kernel": jnp.array([[3.0, -1.0], [0.5, 2.0]])}
    >>> prune(params, {"kernel": jnp.ones((2, 2), bool)}, 0.5)["kernel"].tolist()
    [[True, False], [False, True]]
    """
    masks, fractions, axes = check_request(params, mask, fraction, scope, layer_axis)
    fractions, axes = (dict(zip(masks, x, strict=True)) for x in (fractions, axes))
    given, magnitude = leaves_by_path(params if scores is None else scores), scores is None
    for path, keep in masks.items():
        if path not in given or jnp.shape(given[path]) != keep.shape:
            raise ValueError(f"scores needs a leaf {path_name(path)} of shape {keep.shape}.")
    tiles = tilings(structure, params, masks, axes) if structure else ()
    plan = Plan.of(axes, structure, tiles, pooled=scope == "global", magnitude=magnitude)
    weights, ranked = ({path: x[path] for path in masks} for x in (leaves_by_path(params), given))
    outcome = pruning_round(plan, weights, ranked, masks, plan.fraction_rows(masks, fractions.get))
    if not isinstance(outcome.findings.unmet, Tracer):
        findings, past_pattern = jax.device_get(outcome[1:])
        layers = [
            name for path, axis in plan.ranked for name in layer_names(path, masks[path], axis)
        ]
        _check_scores(findings, layers, magnitude=magnitude and plan.spared is None)
        if strict:
            _check_count(findings, layers, fraction, scope)
            _check_pattern(past_pattern, fraction, structure)
    return map_by_path(outcome.masks.get, mask)


def check_request(
    params: PyTree, mask: PyTree, fraction: PyTree, scope: str, layer_axis: PyTree
) -> tuple[dict[Path, Array], list[Any], tuple[int | None, ...]]:
    """Each prunable leaf's mask, fraction and layer axis, or an error. Reads no weights."""
    if scope not in ("global", "layer"):
        raise ValueError(f'scope must be "global" or "layer", but is {scope!r}.')
    masks = {path: keep for path, keep in matched_masks(params, mask).items() if keep.size}
    if not masks:
        raise ValueError("The mask has nothing prunable. Start from full_mask(params).")
    if scope == "global" and not jax.tree_util.all_leaves([fraction]):
        raise ValueError('A fraction for each layer needs scope="layer".')
    fractions = _by_leaf("fraction", fraction, params, masks)
    return (
        masks,
        [_checked_fraction(f, path) for path, f in zip(masks, fractions, strict=True)],
        layer_axes(layer_axis, params, masks),
    )


def layer_axes(
    layer_axis: PyTree, params: PyTree, masks: dict[Path, Array]
) -> tuple[int | None, ...]:
    axes = _by_leaf("layer_axis", layer_axis, params, masks)
    return tuple(_checked_axis(axis, *leaf) for leaf, axis in zip(masks.items(), axes, strict=True))


def layer_names(path: Path, keep: Array, axis: int | None) -> list[str]:
    name = path_name(path)
    return [name] if axis is None else [f"{name}[{i}]" for i in range(keep.shape[axis])]


def by_name(option: PyTree) -> dict[str, Any]:
    """One value, a tree of values or a table of names, as a table of names."""
    entries = {} if option is None else paths_with_none(option)
    return {"/".join(path) or "*": value for path, value in entries.items()}


def _by_leaf(name: str, option: PyTree, params: PyTree, masks: dict[Path, Array]) -> list[Any]:
    """For each leaf, the value under the longest name that covers it, or None."""
    table = by_name(option)
    check_names(name, table, params)
    names = sorted(table, key=lambda name: (name == "*", -len(name)))
    return [next((table[name] for name in names if covers(name, path)), None) for path in masks]


def _checked_fraction(fraction: Any, path: Path) -> Any:
    if fraction is None:
        raise ValueError(
            f"fraction has no value for {path_name(path)}. Give it one (0 removes nothing), or a "
            'default under "*".'
        )
    if jnp.shape(fraction) == () and isinstance(fraction, Tracer):
        return fraction
    value = np.asarray(fraction)
    if value.shape or value.dtype.kind not in "iuf" or not 0 <= value < 1:
        raise ValueError(
            f"fraction must be a number from 0 up to but not including 1, but is {fraction!r} "
            f"for {path_name(path)}. To remove 20%, pass 0.2."
        )
    return float(str(value[()]))  # by way of its text, so that a float32 0.2 is 0.2


def _checked_axis(axis: int | None, path: Path, keep: Array) -> int | None:
    if axis is not None and not (isinstance(axis, int) and -keep.ndim <= axis < keep.ndim):
        raise ValueError(
            f"layer_axis is {axis!r} for {path_name(path)}, which has shape {keep.shape}. "
            "It must be one of that leaf's axes, as a Python integer."
        )
    size = math.prod(keep.shape) // depth(keep, axis)
    if size > MAX_LAYER_SIZE:
        raise ValueError(
            f"{path_name(path)} has {size:,} weights in a layer, and the limit is "
            f"{MAX_LAYER_SIZE:,}. If it stacks several layers, pass layer_axis."
        )
    return None if axis is None else axis % keep.ndim


def _check_scores(findings: Findings, layers: list[str], *, magnitude: bool) -> None:
    survivors, lowest, highest = (np.asarray(found) for found in findings[:3])
    bad = ~np.isfinite(highest) if magnitude else np.isnan(lowest) | np.isnan(highest)
    for index in np.flatnonzero(bad & (survivors > 0)):
        what = "a NaN or infinite weight" if magnitude else "a NaN score"
        raise ValueError(
            f"{layers[index]} has {what} among its survivors, so they cannot be ranked. "
            "If training diverged, prune the weights from before it did."
        )


def _check_count(findings: Findings, layers: list[str], fraction: PyTree, scope: Scope) -> None:
    for index in np.flatnonzero(findings.unmet):
        counts = np.asarray(findings.survivors, np.int64)
        where = f"the {counts.sum()} survivors"
        if scope == "layer":
            where = f"the {counts[index]} survivors of {layers[index]}"
        raise ValueError(
            f"A fraction of {fraction} of {where} cannot be removed, as each layer keeps one "
            "weight at least. Use a smaller fraction, or strict=False."
        )


def _check_pattern(past_pattern: Leaves, fraction: PyTree, structure: Any) -> None:
    for path in (path for path, past in past_pattern.items() if past):
        raise ValueError(
            f"A fraction of {fraction} would take {path_name(path)} past {structure}. "
            "Use a smaller fraction, or strict=False to stop at that pattern."
        )
