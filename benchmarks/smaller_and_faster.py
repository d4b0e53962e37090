"""One trained Conv-4, dense and with half of it pruned in three ways: size, speed and accuracy.

Every version, the dense one too, trains on for a third of `steps` after the pruning.
"""

import functools
import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import tyro
from _common import print_heading, print_race, race

import cocob_optax
import lottery
from lottery.recipes import get_recipe, load_dataset


def main(data: str = "cifar10", width: float = 1.0, steps: int = 900) -> None:
    recipe = get_recipe("conv4")
    problem = recipe.arguments(load_dataset(data), width=width)
    (params, state), rng = problem["init"](jax.random.key(0)), np.random.default_rng(0)
    forward = jax.jit(functools.partial(problem["forward"], state=state))
    train, test, full = problem["train_data"], problem["test_data"], lottery.full_mask(params)
    tx = lottery.masked(cocob_optax.cocob_plus(), full)

    def rows(split: tuple, chosen: np.ndarray | slice) -> tuple:
        return jax.device_put(jax.tree.map(lambda x: x[chosen], split))

    @jax.jit
    def step(params: dict, opt_state: optax.OptState, batch: tuple) -> tuple:
        loss = lambda p: problem["loss"](p, batch, state, jax.random.key(0), True)[0]  # noqa: E731
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def trained(params: dict, mask: dict, steps: int) -> dict:
        params, opt_state = lottery.rewind(params, mask, tx)
        for chosen in rng.integers(len(train.labels), size=(steps, recipe.batch_size)):
            params, opt_state = step(params, opt_state, rows(train, chosen))
        return cocob_optax.eval_params(opt_state, params)

    params = trained(params, full, steps)
    # The first convolution has three inputs, which no run of four fits.
    fitting = lottery.full_mask(params, exclude=["conv/0"])
    two_of_four = lottery.prune(params, fitting, 0.5, structure=lottery.NOfM(2, 4))
    two_of_four["conv"][0] = full["conv"][0]
    masks = {
        "shrunk": lottery.prune(params, full, 0.5, scope="layer", structure=recipe.units),
        "dense": full,
        "unstructured": lottery.prune(params, full, 0.5),
        "2:4": two_of_four,
    }
    versions = {name: (trained(params, mask, steps // 3), mask) for name, mask in masks.items()}
    sample = rows(test, slice(64))
    small = lottery.shrink(
        *versions["shrunk"], recipe.units, lambda net: forward(net.params, sample)
    )
    versions["shrunk"] = small.params, small.mask

    with tempfile.TemporaryDirectory() as folder:
        for name, (params, mask) in versions.items():
            lottery.save_ticket(file := Path(folder, "ticket"), params, mask)
            line = f"{name}: {lottery.summary(mask).kept:,} weights, {file.stat().st_size:,} bytes"
            if steps:
                parts = (rows(test, slice(i, i + 500)) for i in range(0, len(test.labels), 500))
                right = np.concatenate([forward(params, x).argmax(-1) == x.labels for x in parts])
                line += f", test accuracy {right.mean():.1%}"
            print(line)
    print_heading("jax")
    for size in (1024, 64, 1):
        pairs = zip(versions.items(), itertools.repeat(rows(test, slice(size))))
        calls = {
            name: lambda p=params, x=batch: forward(p, x).block_until_ready()
            for (name, (params, _)), batch in pairs
        }
        print_race(f"Inference on {size}", race(calls, repeats=15))


if __name__ == "__main__":
    tyro.cli(main)
