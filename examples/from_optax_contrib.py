"""Moving from optax.contrib.cocob: change the call, and drop `learning_rate` and `eps`.

`alpha`, `weight_decay` and `mask` mean the same. The states differ, so start a new one.
"""

import jax
import jax.numpy as jnp
import optax

import cocob_optax

before = optax.contrib.cocob(learning_rate=1.0, alpha=100, eps=1e-8)
after = cocob_optax.cocob(alpha=100)


def minimise(tx, loss_scale):
    w = jnp.zeros(())
    opt_state = tx.init(w)
    for _ in range(30):
        updates, opt_state = tx.update(
            jax.grad(lambda w: loss_scale * (w - 3) ** 2)(w), opt_state, w
        )
        w = optax.apply_updates(w, updates)
    return float(w)


# They agree on ordinary gradients. On tiny ones the epsilon holds the old optimizer back.
results = {scale: (minimise(before, scale), minimise(after, scale)) for scale in (1.0, 1e-12)}
print(results)
