"""COCOB against tuned baselines on MNIST, with two hidden layers of `width` ReLUs."""

import math

import jax
from _experiment import Experiment, Setting, main
from _images import classification_task
from _layers import DenseStack, initializers
from flax import nnx


class MLP(nnx.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, width: int, rngs: nnx.Rngs):
        self.dense = DenseStack((math.prod(shape), width, width, classes), initializers(0.1, rngs))

    def __call__(self, images: jax.Array, memory: None, key: jax.Array | None):
        return self.dense(images.reshape(len(images), -1)), memory


EXPERIMENT = Experiment(
    name="mnist-mlp",
    make_task=lambda setting: classification_task(setting, MLP, batch_size=100),
    paper=Setting(data="mnist", width=1000, epochs=40),
    reduced=Setting(data="mnist", width=200, epochs=20, grid="coarse"),
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
