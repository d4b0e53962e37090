"""A whole training step, gradient included, with each optimizer."""

import sys
from pathlib import Path

import jax
import optax
from _networks import MLP, Transformer

import cocob_optax

sys.path.append(str(Path(__file__).parents[1]))
from _common import print_heading, print_race, race

OPTIMIZERS = {"cocob_plus": cocob_optax.cocob_plus(), "Adam": optax.adam(1e-3)}


def compare(name: str, network: MLP | Transformer, inputs: jax.Array, steps: int) -> None:
    params = jax.jit(network.init, static_argnums=2)(jax.random.key(0), inputs, False)

    def loss(params: dict) -> jax.Array:
        return -jax.nn.log_softmax(network.apply(params, inputs, True)).mean()

    def runner(tx: optax.GradientTransformation):
        def step(_: int, carry: tuple) -> tuple:
            updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        run = jax.jit(lambda params: jax.lax.fori_loop(0, steps, step, (params, tx.init(params))))
        return lambda: jax.block_until_ready(run(params))

    times = race({name: runner(tx) for name, tx in OPTIMIZERS.items()}, repeats=5)
    print_race(name, times, steps)


def main() -> None:
    print_heading("jax", "optax")
    key = jax.random.key(1)
    compare("LeNet, batch 60", MLP((300, 100, 10)), jax.random.uniform(key, (60, 784)), 400)
    tokens = jax.random.randint(key, (16, 64), 0, 50)
    compare("Transformer, width 128, 1,024 tokens", Transformer(50, 128), tokens, 24)


if __name__ == "__main__":
    main()
