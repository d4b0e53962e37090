"""Eight whole trainings in one compiled call."""

import jax
import jax.numpy as jnp
import optax

import cocob_optax

tx = cocob_optax.cocob()
true_weights = jnp.array([1.0, -2.0, 3.0])


def train(key):
    def step(carry, inputs):
        weights, opt_state = carry
        grads = jax.grad(lambda w: jnp.mean((inputs @ w - inputs @ true_weights) ** 2))(weights)
        updates, opt_state = tx.update(grads, opt_state, weights)
        return (optax.apply_updates(weights, updates), opt_state), None

    init_key, data_key = jax.random.split(key)
    weights = jax.random.normal(init_key, (3,))
    batches = jax.random.normal(data_key, (500, 32, 3))
    (weights, _), _ = jax.lax.scan(step, (weights, tx.init(weights)), batches)
    return weights


weights = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 8))
print(weights)
