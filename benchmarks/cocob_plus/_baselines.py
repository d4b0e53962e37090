"""What cocob_plus is measured against. All but the COCOBs warm up for 5% of a known length."""

from typing import Any

import jax
import optax
from _trainer import MakeOptimizer
from optax import contrib

import cocob_optax


def _cosine(rate: Any, steps: int) -> optax.Schedule:
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps)
    return lambda step: rate * shape(step)


def _schedule_free(rate: Any, steps: int) -> optax.GradientTransformation:
    warm_up = optax.linear_schedule(0.0, 1.0, steps // 20)
    schedule = lambda step: rate * warm_up(step)  # noqa: E731
    return contrib.schedule_free(optax.adamw(schedule, b1=0.0, weight_decay=0.0), schedule)


def _muon(rate: Any, steps: int) -> optax.GradientTransformation:
    """On every kernel, convolutions and attention too. Adam takes the rest, at the same rate."""

    def axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        inputs = 1 if name.split("/")[-2] in ("query", "key", "value") else leaf.ndim - 1
        dimensions = tuple(range(inputs)), tuple(range(inputs, leaf.ndim))
        return contrib.MuonDimensionNumbers(*dimensions)

    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, leaf: axes(path, leaf) if path[-1].key == "kernel" else None, params
        )

    return contrib.muon(
        _cosine(rate, steps), muon_weight_dimension_numbers=kernels, consistent_rms=0.2
    )


TUNED: dict[str, MakeOptimizer] = {
    "adam": lambda rate, steps: optax.adam(_cosine(rate, steps)),
    "schedule_free": _schedule_free,
    "muon": _muon,
}
UNTUNED: dict[str, MakeOptimizer] = {
    "prodigy": lambda _, steps: contrib.prodigy(_cosine(1.0, steps), safeguard_warmup=True),
    "mechanic": lambda _, steps: contrib.mechanize(optax.adam(_cosine(1.0, steps))),
    "contrib_cocob": lambda *_: contrib.cocob(),
    "cocob": lambda *_: cocob_optax.cocob(),
}
