"""One round of pruning as one compiled program: grouping, selection, and back to the weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cocob_optax._sharding import with_automatic_axes
from cocob_optax._trees import Path, sharded_like
from lottery._counting import digit_rows
from lottery._grouping import Leaves, live_tiles, spare_highest, tile_scores, without_dead_tiles
from lottery._layers import depth
from lottery._selection import Findings, drop_lowest
from lottery._structures import NOfM, Structure, Tiling


class Plan(NamedTuple):
    """All that is fixed before any weight is read."""

    ranked: tuple[tuple[Path, int | None], ...]  # in order, each leaf with its layer axis
    tiles: tuple[Tiling, ...]
    spared: int | None  # how many weights of each tile must stay, if tiles do not go whole
    pooled: bool
    magnitude: bool

    @staticmethod
    def of(
        layer_axes: dict[Path, int | None],
        structure: Structure | None,
        tiles: tuple[Tiling, ...],
        *,
        pooled: bool,
        magnitude: bool,
    ) -> Plan:
        leads = {tiling.paths[0] for tiling in tiles} if structure else layer_axes
        ranked = tuple((path, axis) for path, axis in layer_axes.items() if path in leads)
        spared = structure.n if isinstance(structure, NOfM) else None
        return Plan(ranked, tiles, spared, pooled, magnitude)

    def fraction_rows(self, masks: Leaves, fraction_of: Callable[[Path], Any]) -> Any:
        layers = (path for path, axis in self.ranked for _ in range(depth(masks[path], axis)))
        return digit_rows(list(map(fraction_of, layers)))


class Outcome(NamedTuple):
    masks: Leaves
    findings: Findings
    past_pattern: Leaves  # whether the count called for a weight that had to stay


@functools.partial(jax.jit, static_argnums=0)
def pruning_round(
    plan: Plan, like: Leaves, scores: Leaves, masks: Leaves, fractions: Array
) -> Outcome:
    """`fractions` has a row of `digits` for each ranked layer. New masks are sharded as `like`."""
    step, out_like = functools.partial(_round, plan), Outcome._make([like, None, None])
    outcome = with_automatic_axes(step, scores, masks, fractions, out_like=out_like)
    return outcome._replace(masks=jax.tree.map(sharded_like, outcome.masks, like))


def _round(plan: Plan, scores: Leaves, masks: Leaves, fractions: Array) -> Outcome:
    paths, axes = zip(*plan.ranked, strict=True)

    def select(scores: Leaves, live: Leaves, magnitude: bool) -> tuple[Leaves, Findings]:
        arrays = ([tree[path] for path in paths] for tree in (scores, live))
        kept, findings = drop_lowest(
            next(arrays), next(arrays), fractions, axes, pooled=plan.pooled, magnitude=magnitude
        )
        return dict(zip(paths, kept, strict=True)), findings

    if not plan.tiles:
        return Outcome(*select(scores, masks, plan.magnitude), {})
    if plan.spared is not None:
        scores, spared = spare_highest(scores, masks, plan.tiles, plan.magnitude, plan.spared)
        kept, findings = select(scores, masks, False)
        past = {path: jnp.any(spared[path] & ~kept[path]) for path in paths}
        return Outcome({path: kept[path] | spared[path] for path in paths}, findings, past)
    means = tile_scores(scores, masks, plan.tiles, plan.magnitude)
    live, findings = select(means, live_tiles(masks, plan.tiles), plan.magnitude)
    return Outcome(without_dead_tiles(masks, live, plan.tiles), findings, {})
