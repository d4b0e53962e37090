"""COCOB against tuned baselines on CIFAR-10, with two convolutions of `width` filters."""

import jax
import jax.numpy as jnp
import numpy as np
from _experiment import Experiment, Setting, main
from _images import classification_task
from _layers import ConvStack, DenseStack, initializers, max_pool
from flax import nnx


def whiten(images: jax.Array) -> jax.Array:
    """Gives each image mean 0 and variance 1. The floor keeps a blank image at 0."""
    centred = images - images.mean((1, 2, 3), keepdims=True)
    return centred / jnp.maximum(images.std((1, 2, 3), keepdims=True), 1e-4)


def local_response_norm(images: jax.Array) -> jax.Array:
    """x / (1 + 0.001 * the mean of x^2 over the 9 channels around it) ^ 0.75."""
    channels = np.arange(images.shape[-1])
    neighbours = (abs(channels[:, None] - channels) <= 4).astype(np.float32)
    inverse_root = jax.lax.rsqrt(1 + 0.001 / 9 * (images**2 @ neighbours))
    return images * inverse_root * jnp.sqrt(inverse_root)  # Faster than a general power.


def pool_and_normalize(images: jax.Array) -> jax.Array:
    return local_response_norm(nnx.relu(max_pool(images, 3)))


class CNN(nnx.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, width: int, rngs: nnx.Rngs):
        options = initializers(0.05, rngs)
        self.convs = ConvStack(shape, (width, width), pool_and_normalize, options)
        self.dense = DenseStack((self.convs.features, 6 * width, 3 * width, classes), options)

    def __call__(self, images: jax.Array, memory: None, key: jax.Array | None):
        return self.dense(self.convs(whiten(images))), memory


EXPERIMENT = Experiment(
    name="cifar10-cnn",
    make_task=lambda setting: classification_task(setting, CNN, batch_size=128),
    paper=Setting(data="cifar10", width=64, epochs=40),
    reduced=Setting(data="cifar10", width=16, epochs=6, train_size=10_000, grid="coarse"),
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
