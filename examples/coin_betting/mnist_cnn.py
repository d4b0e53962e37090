"""COCOB against tuned baselines on MNIST, with convolutions of `width` and 2 `width` filters."""

import jax
from _experiment import Experiment, Setting, main
from _images import classification_task
from _layers import ConvStack, DenseStack, initializers, max_pool
from flax import nnx


def pool(images: jax.Array) -> jax.Array:
    # ReLU and max commute, and in this order the ReLU has a quarter of the work.
    return nnx.relu(max_pool(images, 2))


class CNN(nnx.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, width: int, rngs: nnx.Rngs):
        options = initializers(0.1, rngs)
        self.convs = ConvStack(shape, (width, 2 * width), pool, options)
        self.dense = DenseStack((self.convs.features, 32 * width, classes), options)

    def __call__(self, images: jax.Array, memory: None, key: jax.Array | None):
        return self.dense(self.convs(images), dropout_key=key), memory


EXPERIMENT = Experiment(
    name="mnist-cnn",
    make_task=lambda setting: classification_task(setting, CNN, batch_size=100),
    paper=Setting(data="mnist", width=32, epochs=40),
    reduced=Setting(data="mnist", width=8, epochs=8, train_size=20_000, grid="coarse"),
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
