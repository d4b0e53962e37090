"""COCOB in a Flax Linen TrainState, with something to log in place of a learning rate."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

import cocob_optax
from lottery.recipes import load_dataset

(inputs, labels), test, _ = load_dataset("digits")
model = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(64), nn.relu, nn.Dense(10)])
params = model.init(jax.random.key(0), inputs)
state = TrainState.create(apply_fn=model.apply, params=params, tx=cocob_optax.cocob())


@jax.jit(donate_argnums=0)
def train_step(state):
    def loss(params):
        logits = state.apply_fn(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


for _ in range(200):
    state = train_step(state)

accuracy = (model.apply(state.params, test.inputs).argmax(-1) == test.labels).mean()
print(f"test accuracy {accuracy:.1%}")
for name, rate in cocob_optax.effective_step_size(state.opt_state, state.params).items():
    print(f"{name}: effective step size {rate:.2f}")
