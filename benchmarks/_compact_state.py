"""A masked optimizer step with state for survivors only, beside one with whole leaves."""

import jax
import optax
from _common import print_bytes, print_race, race
from _optimizer_step import STEPS, stepper

import cocob_optax
import lottery

_MODELS = {"266K": [(784, 300), (300, 100), (100, 10)], "8M": [(2048, 2048)] * 2}


def main() -> None:
    for model, shapes in _MODELS.items():
        params = [{"kernel": jax.random.normal(jax.random.key(0), shape)} for shape in shapes]
        mask = lottery.prune(params, lottery.full_mask(params), 0.95)
        for name, inner in {"cocob": cocob_optax.cocob(), "adam": optax.adam(1e-3)}.items():
            txs = {
                "compact": lottery.masked(inner, mask, compact=True),
                "whole state": lottery.masked(inner, mask),
            }
            runs = {kind: stepper(tx, params, "alone")[0] for kind, tx in txs.items()}
            print_race(f"compact `{name}` step, 5% of {model}", race(runs, repeats=9), STEPS)
            if model == "8M":
                states = {kind: jax.tree.leaves(tx.init(params)) for kind, tx in txs.items()}
                size = optax.tree.size(params)
                sizes = {kind: sum(x.nbytes for x in xs) / size for kind, xs in states.items()}
                print_bytes("its state a weight", sizes)
