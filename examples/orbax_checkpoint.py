"""Saving and restoring COCOB with Orbax. Its state belongs to its weights, so save both."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import cocob_optax

tx = cocob_optax.cocob()


def start():
    params = {"w": jnp.zeros(3)}
    return {"params": params, "opt_state": tx.init(params)}


def train(run, steps):
    for _ in range(steps):
        grads = jax.grad(lambda p: jnp.sum((p["w"] - 10) ** 2))(run["params"])
        updates, opt_state = tx.update(grads, run["opt_state"], run["params"])
        run = {"params": optax.apply_updates(run["params"], updates), "opt_state": opt_state}
    return run


with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path(folder, "step_10"), train(start(), 10))
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(Path(folder, "step_10"), start())

resumed, uninterrupted = train(restored, 10), train(start(), 20)
print(resumed["params"], uninterrupted["params"])
