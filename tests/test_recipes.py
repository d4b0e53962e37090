import jax
import numpy as np
import pytest
from flax import nnx

import lottery
from lottery.recipes import Dataset, Examples, Recipe, get_recipe


def images(shape, count=20):
    rng = np.random.default_rng(0)
    examples = Examples(
        rng.random((count, *shape), np.float32), np.arange(count, dtype=np.int32) % 10
    )
    return Dataset(examples, examples)


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("lenet", (28, 28, 1), 784 * 300 + 300 * 100 + 100 * 10),
        ("conv2", (32, 32, 3), 9 * (3 * 64 + 64 * 64) + 16 * 16 * 64 * 256 + 256 * 266),
        ("conv4", (32, 32, 3), 9 * (67 * 64 + 192 * 128) + 8 * 8 * 128 * 256 + 256 * 266),
        ("conv6", (32, 32, 3), 2_261_184),
        # Its 3x3 convolutions only.
        (
            "resnet20",
            (32, 32, 3),
            9 * (16 * (3 + 6 * 16) + 32 * (16 + 5 * 32) + 64 * (32 + 5 * 64)),
        ),
    ],
)
def test_prunable_weight_counts(name, shape, weights):
    arguments = get_recipe(name).arguments(images(shape))
    params, _ = jax.eval_shape(arguments["init"], jax.random.key(0))
    mask = jax.eval_shape(lambda: lottery.full_mask(params, exclude=arguments["exclude"]))
    assert sum(leaf.size for leaf in jax.tree.leaves(mask)) == weights


def test_validation_is_held_out_of_the_training_set():
    arguments = get_recipe("lenet").arguments(images((2,), count=30_000))
    train, validation = (
        {*map(bytes, arguments[f"{n}_data"].inputs)} for n in ("train", "validation")
    )
    assert (len(train), len(validation), len(train & validation)) == (25_000, 5_000, 0)


def test_unscaled_features_are_standardized():
    train, test, _ = images((3,), count=500)
    train = train._replace(inputs=train.inputs * np.float32([1e4, 1, 0]))
    inputs = get_recipe("lenet").arguments(Dataset(train, test))["train_data"].inputs
    np.testing.assert_allclose([inputs.mean(0), inputs.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-4)


def test_a_model_with_the_wrong_arguments_is_named():
    with pytest.raises(ValueError, match=r"must take \(shape, classes, width, rngs\)"):
        Recipe(lambda rngs: None, 1)
    recipe = Recipe(lambda shape, classes, width, rngs: nnx.Linear(3, classes, rngs=rngs), 1)
    with pytest.raises(ValueError, match=r"Linear must be callable as \(inputs, training"):
        recipe.arguments(images((3,)))


def test_resnets_sgd_follows_the_papers_schedule():
    tx = lottery.masked(get_recipe("resnet20").optimizer("sgd", 30_000), {"w": np.ones(1, bool)})
    for step, rate in ((19_999, 0.1), (20_000, 0.01), (25_000, 0.001)):
        params, state = lottery.rewind({"w": np.zeros(1)}, {"w": np.ones(1, bool)}, tx, step=step)
        assert tx.update({"w": np.ones(1)}, state, params)[0]["w"] == pytest.approx(-rate)


def test_resnet_trains_and_gathers_batch_statistics():
    recipe = get_recipe("resnet20")
    arguments = recipe.arguments(images((4, 4, 3), count=25), width=0.125) | {
        "steps": 2,
        "test_data": None,
    }
    (dense,) = lottery.find_tickets(**arguments, optimizer=recipe.optimizer("sgd", 2), rounds=0)
    assert not dense.state["stem"]["norm"]["mean"][...].any()
    assert dense.trained_state["stem"]["norm"]["mean"][...].all()
