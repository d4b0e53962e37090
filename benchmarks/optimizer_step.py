"""The optimizer's step, jitted and donated, beside optax.contrib.cocob and Adam."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from _common import print_machine, print_race, race

import cocob_optax

MODELS = {
    "25M parameters in 6 leaves": [(2048, 2048)] * 6,
    "28M in 32 leaves, as in a transformer": [
        (768, 2304),
        (768, 768),
        (768, 3072),
        (3072, 768),
        (2304,),
        (768,),
        (3072,),
        (768,),
    ]
    * 4,
    "LeNet, 267K": [(784, 300), (300, 100), (100, 10), (300,), (100,), (10,)],
}


def stepper(tx: optax.GradientTransformation, params: list, length: int) -> tuple[Callable, float]:
    """A function that takes `length` steps (in a scan, if several), and its scratch bytes."""
    grads = jax.tree.map(jnp.sin, params)
    carry = jax.tree.map(jnp.copy, (params, tx.init(params)))

    def steps(carry: tuple, grads: list) -> tuple:
        def step(carry: tuple, _: None) -> tuple:
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return (jax.lax.scan(step, carry, length=length) if length > 1 else step(carry, None))[0]

    compiled = jax.jit(steps, donate_argnums=0).lower(carry, grads).compile()

    def run() -> None:
        nonlocal carry, grads
        carry = jax.block_until_ready(compiled(carry, grads))

    return run, compiled.memory_analysis().temp_size_in_bytes


def main() -> None:
    print_machine("jax", "optax")
    optimizers = {
        "cocob": cocob_optax.cocob(),
        "optax.contrib.cocob": optax.contrib.cocob(),
        "optax.adam": optax.adam(1e-3),
    }
    for model, shapes in MODELS.items():
        params = [jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)]
        size = sum(leaf.size for leaf in params)
        for where, length in (("alone", 1), ("in scan", 10)):
            steppers = {name: stepper(tx, params, length) for name, tx in optimizers.items()}
            times = race({name: run for name, (run, _) in steppers.items()}, repeats=9)
            print_race(f"{model}, {where}", times, "ns a parameter", 1e9 / size / length)
            print(
                "  scratch bytes a parameter:", *(f"{n / size:.1f}" for _, n in steppers.values())
            )


if __name__ == "__main__":
    main()
