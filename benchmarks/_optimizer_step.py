"""The `cocob` step, jitted and donated, beside optax.contrib.cocob and a plain copy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from _common import print_bytes, print_race, race

import cocob_optax

STEPS = 4 if jax.default_backend() == "cpu" else 40  # a timed call takes so many
# Square matrices: (how many, their side). They make a network too, for the training step.
_MODELS = {
    "1M": [(4, 512), (64, 128)],
    "25M": [(6, 2048), (96, 512)],
    "100M": [(6, 4096), (100, 1024)],
}
_ARRAYS_MOVED = 12  # the step must read seven arrays and write five


def repeated(step: Callable, carry: object, *inputs: object) -> tuple[Callable[[], None], int]:
    """A function that calls `step` STEPS times on its own copy of `carry`, and its peak bytes."""
    carry = jax.tree.map(jnp.copy, carry)
    compiled = jax.jit(step, donate_argnums=0).lower(carry, *inputs).compile()

    def run() -> None:
        nonlocal carry
        for _ in range(STEPS):
            carry = compiled(carry, *inputs)
        jax.block_until_ready(carry)

    memory = compiled.memory_analysis()
    return run, memory.argument_size_in_bytes + memory.temp_size_in_bytes


def stepper(tx: optax.GradientTransformation, params: list, where: str) -> tuple[Callable, int]:
    def alone(carry: tuple, grads: list) -> tuple:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def loss(params: list, x: jax.Array) -> jax.Array:
        for w in params:
            x = x + jnp.tanh(x @ w)
        return jnp.mean(x**2)

    def training(carry: tuple, x: jax.Array) -> tuple:
        return alone(carry, jax.grad(loss)(carry[0], x))

    # Whole steps, since XLA would hoist the work on a fixed gradient out of the loop.
    def in_scan(carry: tuple, x: jax.Array) -> tuple:
        return jax.lax.scan(lambda c, _: (training(c, x), None), carry, length=2)[0]

    carry = params, tx.init(params)
    if where == "alone":
        return repeated(alone, carry, jax.tree.map(jnp.sin, params))
    batch = jax.random.normal(jax.random.key(0), (8, len(params[0])))
    return repeated(in_scan if where == "in scan" else training, carry, batch)


def compare(model: str, leaves: int, side: int, where: str) -> None:
    keys = jax.random.split(jax.random.key(0), leaves)
    params = [jax.random.normal(key, (side, side)) / side for key in keys]
    optimizers = {"cocob": cocob_optax.cocob(), "optax.contrib.cocob": optax.contrib.cocob()}
    steppers = {name: stepper(tx, params, where) for name, tx in optimizers.items()}
    runs = {name: run for name, (run, _) in steppers.items()}
    if where == "alone" and model == "100M" and leaves < 10:
        same_bytes = params * (_ARRAYS_MOVED // 2)
        runs["a copy of as many bytes"] = repeated(lambda xs: [-x for x in xs], same_bytes)[0]
    work = f"`cocob` step, {model} in {leaves} leaves, {where}"
    print_race(work, race(runs, repeats=5), STEPS * (2 if where == "in scan" else 1))
    if model == "100M" and leaves < 10:
        size = optax.tree.size(params)
        print_bytes("its peak memory a parameter", {k: n / size for k, (_, n) in steppers.items()})


def main() -> None:
    for model, layouts in _MODELS.items():
        for leaves, side in layouts:
            for where in ("alone", "in a training step"):
                compare(model, leaves, side, where)
    compare("25M", 6, 2048, "in scan")
