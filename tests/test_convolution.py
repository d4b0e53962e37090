import jax
import numpy as np
import pytest
from flax import nnx

from lottery.recipes._convolution import convolve


@pytest.mark.parametrize("shape", [(8, 32, 32, 64), (7, 15, 19, 65), (1, 70, 66, 64), (3, 5, 4, 2)])
def test_values_and_gradients_are_those_of_flax(shape):
    images = np.random.default_rng(0).standard_normal(shape, np.float32)

    def results(**settings):
        layer = nnx.Conv(shape[-1], 5, (3, 3), rngs=nnx.Rngs(0), **settings)
        function = jax.value_and_grad(lambda layer, x: (layer(x) ** 3).sum(), argnums=(0, 1))
        return jax.tree.leaves(jax.jit(function)(layer, images))

    for ours, theirs in zip(results(conv_general_dilated=convolve), results(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.usefixtures("on_cpu")
def test_a_sharded_batch_is_not_gathered(axis_type):
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
    with jax.set_mesh(mesh):
        images = jax.device_put(np.ones((8, 16, 16, 64), np.float32), jax.P("batch"))
        kernel = jax.device_put(np.ones((3, 3, 64, 1), np.float32), jax.P())
        gradient = jax.jit(jax.grad(lambda w, x: convolve(x, w).sum()))
        assert "all-gather" not in gradient.lower(kernel, images).compile().as_text()
        taps = np.asarray(gradient(kernel, images))[:, :, 0, 0]
    np.testing.assert_array_equal(taps, 8 * np.outer([15, 16, 15], [15, 16, 15]))
