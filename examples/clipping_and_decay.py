"""COCOB in a chain. Whatever changes the gradient goes before it, and nothing scales it after."""

import jax
import jax.numpy as jnp
import optax

import cocob_optax

tx = optax.chain(
    optax.clip_by_global_norm(1.0),
    cocob_optax.cocob(weight_decay=1.0, mask={"kernel": True, "bias": False}),
)


def loss(params):
    return sum(0.5 * jnp.sum((w - 1) ** 2) for w in params.values())


@jax.jit
def train_step(params, opt_state):
    updates, opt_state = tx.update(jax.grad(loss)(params), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


params = {"kernel": jnp.zeros(()), "bias": jnp.zeros(())}
opt_state = tx.init(params)
for _ in range(500):
    params, opt_state = train_step(params, opt_state)

# The decay is an L2 penalty, so the kernel settles halfway to 1, and the bias at 1.
print(params)
