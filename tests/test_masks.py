import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lottery

KEY = jax.random.key(0)


def prunable_names(params, **options):
    return set(lottery.summary(lottery.full_mask(params, **options)).leaves)


def test_linen_attention_biases_and_embeddings_are_left_alone():
    model = nn.Sequential([nn.Embed(5, 4), nn.LayerNorm(), nn.MultiHeadAttention(2)])
    params = jax.eval_shape(model.init, KEY, np.zeros((1, 3), int))["params"]
    assert params["layers_2"]["query"]["bias"].ndim == 2
    assert prunable_names(params) == {
        f"layers_2/{n}/kernel" for n in ("query", "key", "value", "out")
    }


def test_stacked_norm_scales_and_haiku_names():
    stacked = jnp.ones((3, 4))
    params = {
        "norm": {"scale": stacked},
        "mlp/~/linear": {"w": stacked, "b": stacked},
        "w": stacked[0],
    }
    assert prunable_names(params) == {"mlp/~/linear/w"}


def test_nnx_state():
    model = nnx.eval_shape(
        lambda: nnx.Sequential(
            nnx.Embed(5, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        )
    )
    assert prunable_names(nnx.state(model)) == {"layers/1/kernel"}


def test_equinox_weights_go_by_their_module():
    def build():
        return {
            "embed": eqx.nn.Embedding(5, 4, key=KEY),
            "norm": eqx.nn.LayerNorm((3, 4)),
            "conv": eqx.nn.Conv2d(2, 3, 3, key=KEY),
            "cell": eqx.nn.GRUCell(2, 3, key=KEY),
            "mlp": eqx.nn.MLP(2, 2, 3, 0, key=KEY),
        }

    expected = {"conv/weight", "cell/weight_ih", "cell/weight_hh", "mlp/layers/0/weight"}
    assert prunable_names(eqx.filter_eval_shape(build)) == expected


PARAMS = {name: {"kernel": jnp.ones((2, 2)), "table": jnp.ones((2, 2))} for name in ("a", "ab")}


def test_a_predicate_and_exclusions_choose_the_leaves():
    assert prunable_names(PARAMS, prunable=lambda path, _: path[-1].key == "table") == {
        "a/table",
        "ab/table",
    }
    assert prunable_names(PARAMS, exclude=["a"]) == {"ab/kernel"}


def test_apply_mask_zeroes_even_nan_and_keeps_the_dtype():
    params = {"kernel": jnp.array([[np.nan, 2]], jnp.bfloat16), "bias": jnp.ones(2)}
    result = lottery.apply_mask(params, {"kernel": np.array([[False, True]]), "bias": None})
    assert result["kernel"].dtype == jnp.bfloat16
    assert result["kernel"].tolist() == [[0, 2]] and result["bias"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lottery.full_mask({"bias": jnp.ones(2)}), "Nothing is prunable among bias"),
        (lambda: lottery.full_mask(PARAMS, exclude="head"), "exclude names 'head'.*a/kernel"),
        (lambda: lottery.apply_mask(PARAMS, {"c": np.ones(2, bool)}), "leaf c is not among"),
        (
            lambda: lottery.apply_mask(PARAMS, {"a": {"kernel": np.ones(2, bool)}}),
            r"a/kernel has shape \(2,\)",
        ),
        (lambda: lottery.apply_mask(PARAMS, PARAMS), "a/kernel has dtype float32"),
        (
            lambda: lottery.apply_mask(PARAMS, lottery.full_mask({"a": PARAMS["a"]})),
            "no entry for ab/kernel",
        ),
        (lambda: lottery.apply_mask(PARAMS, None), "no entry for a/kernel"),
        (lambda: lottery.summary(PARAMS), "boolean arrays"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_summary_shows_a_starved_layer_of_a_stack():
    stack = np.ones((5, 2, 5), bool)
    stack[1:, 1] = stack[0, 1, 1:] = False
    counts = lottery.summary({"kernel": stack, "w": stack}, layer_axis={"kernel": 1})
    assert counts.leaves == {"kernel[0]": (25, 25), "kernel[1]": (1, 25), "w": (26, 50)}
    assert ["starved" in line for line in str(counts).splitlines()] == [False, True, False, False]
