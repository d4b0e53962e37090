"""COCOB in a Flax NNX Optimizer."""

import optax
from flax import nnx

import cocob_optax
from lottery.recipes import load_dataset

train, test, _ = load_dataset("digits")
rngs = nnx.Rngs(0)
model = nnx.Sequential(
    lambda x: x.reshape(len(x), -1),
    nnx.Linear(64, 64, rngs=rngs),
    nnx.relu,
    nnx.Linear(64, 10, rngs=rngs),
)
optimizer = nnx.Optimizer(model, cocob_optax.cocob(), wrt=nnx.Param)


def loss(model, inputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(loss)(model, *batch))


for _ in range(200):
    train_step(model, optimizer, train)

accuracy = (model(test.inputs).argmax(-1) == test.labels).mean()
print(f"test accuracy {accuracy:.1%}")
