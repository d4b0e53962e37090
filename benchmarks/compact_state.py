"""A masked optimizer step with state for survivors only, beside one with whole leaves."""

import jax
import optax
from _common import print_machine, print_race, race
from optimizer_step import stepper

import cocob_optax
import lottery

MODELS = {"LeNet": [(784, 300), (300, 100), (100, 10)], "8M weights": [(2048, 2048)] * 2}

if __name__ == "__main__":
    print_machine("jax", "optax")
    for model, shapes in MODELS.items():
        params = [{"kernel": jax.random.normal(jax.random.key(0), shape)} for shape in shapes]
        mask = lottery.prune(params, lottery.full_mask(params), 0.95)
        for name, inner in {"cocob": cocob_optax.cocob(), "adam": optax.adam(1e-3)}.items():
            txs = {
                "compact": lottery.masked(inner, mask, compact=True),
                "whole": lottery.masked(inner, mask),
            }
            runs = {kind: stepper(tx, params, 10)[0] for kind, tx in txs.items()}
            print_race(f"{model} at 5%, {name}, in scan", race(runs, repeats=9), "ms a step", 100)
            sizes = (sum(x.nbytes for x in jax.tree.leaves(tx.init(params))) for tx in txs.values())
            print("  state bytes a weight:", *(f"{n / optax.tree.size(params):.2f}" for n in sizes))
