"""Ticket files: exact, small, atomic, and wary of what they read."""

import json
import os
import zlib
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import lottery
from lottery.recipes._command import main

FIXTURES = Path(__file__).parent / "fixtures"
FIXTURE = FIXTURES / "ticket_format_1.safetensors"
DTYPES = (
    "bool int4 int8 uint16 int32 int64 float8_e4m3fn float16 bfloat16 float32 float64 complex64"
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("tickets") / "ticket.safetensors"


def test_format_1_opens():
    params, mask = lottery.load_ticket(FIXTURE)
    assert params["layer"]["kernel"].tolist() == [[0, 2, 0], [4, 0, 6], [0, 8, 0]]
    assert mask["layer"]["kernel"].ravel().tolist() == [False, True] * 4 + [False]
    assert (params["layer"]["bias"].tolist(), params["layer"]["bias"].dtype) == (
        [0.5],
        jnp.bfloat16,
    )
    assert mask["layer"]["bias"] is None
    assert lottery.load_ticket_state(FIXTURE)["mean"].tolist() == [7]


@settings(max_examples=100)
@given(st.sampled_from(DTYPES.split()), st.sampled_from([(), (0, 2), (3, 7)]), st.integers(0, 99))
def test_every_bit_of_every_dtype_returns(file, dtype, shape, seed):
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    top = {"bool": 2, "int4": 16}.get(dtype.name, 256)  # other bits hold NaNs and -0.0 too
    raw = rng.integers(0, top, (*shape, dtype.itemsize), np.uint8)
    weights, keep = raw.view(dtype).reshape(shape), np.asarray(rng.random(shape) < 0.5)
    params = {"a/b": [{"kernel": weights}], "": weights}
    lottery.save_ticket(file, params, {"a/b": [{"kernel": keep}], "": None})
    loaded, mask = lottery.load_ticket(file, like=params)
    assert [x.dtype for x in jax.tree.leaves(loaded)] == [dtype] * 2
    assert np.asarray(loaded[""]).tobytes() == raw.tobytes()
    assert np.asarray(loaded["a/b"][0]["kernel"]).tobytes() == (raw * keep[..., None]).tobytes()
    np.testing.assert_array_equal(mask["a/b"][0]["kernel"], keep)


def test_nnx_and_equinox_models(file):
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1)))
    _, params, state = nnx.split(model, nnx.Param, ...)
    for tree in (eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(0)), params):
        mask = jax.tree.map(lambda keep: keep.at[0].set(False), lottery.full_mask(tree))
        lottery.save_ticket(file, tree, mask, state)
        assert eqx.tree_equal(
            lottery.load_ticket(file, tree), (lottery.apply_mask(tree, mask), mask)
        )
    assert eqx.tree_equal(lottery.load_ticket_state(file, state), state)


@pytest.mark.usefixtures("on_cpu")
def test_plain_numbers_and_the_shardings_of_shapes(file):
    lottery.save_ticket(file, {"kernel": np.ones((4, 1), "f4")}, {"kernel": None}, {"step": 7})
    assert lottery.load_ticket_state(file, {"step": 0}) == {"step": 7}
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    like = {"kernel": jax.ShapeDtypeStruct((4, 1), "f4", sharding=sharding)}
    assert lottery.load_ticket(file, like)[0]["kernel"].sharding == sharding


def test_a_twentieth_of_the_weights_takes_under_a_tenth_of_the_space(file):
    weights = np.random.default_rng(0).random((784, 300), np.float32)
    lottery.save_ticket(file, {"kernel": weights}, {"kernel": weights < 0.05})
    assert file.stat().st_size < weights.nbytes / 12


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "t").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        lottery.save_ticket(tmp_path / "t", *lottery.load_ticket(FIXTURE))
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("t", "old")]


@settings(max_examples=400)
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(0, 255))
def test_damage_is_refused_or_harmless(file, at, change):
    content = bytearray(FIXTURE.read_bytes())
    content[at] ^= change
    file.write_bytes(content if change else content[:at])
    try:
        loaded = lottery.load_ticket(file)
    except ValueError as error:
        assert str(file) in str(error)
    else:
        chex.assert_trees_all_equal(loaded, lottery.load_ticket(FIXTURE))


def rewritten(file, metadata=(), **kernel):
    """The fixture with another header, and a checksum that fits it."""
    tensors = safetensors.numpy.load_file(FIXTURE)
    with safetensors.safe_open(FIXTURE, "numpy") as opened:
        old = opened.metadata()
    leaves = json.dumps(
        [x | kernel if "kernel" in x["path"] else x for x in json.loads(old["leaves"])]
    )
    content = b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    new = {"leaves": leaves, "crc32": f"{zlib.crc32(leaves.encode() + content):08x}"}
    safetensors.numpy.save_file(tensors, file, old | new | dict(metadata))
    return file


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [10**9, 10**9]}, "layer/kernel claims 1,000,000,000,000,000,000 weights"),
        ({"shape": [-3, -3]}, "layer/kernel claims"),
        ({"dtype": "object"}, "damaged"),
        ({"metadata": {"version": "2"}}, "version '2'.*Upgrade"),
        ({"metadata": {"format": "pt"}}, "a safetensors file, but not a ticket"),
    ],
)
def test_bad_headers(file, change, message):
    with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
        lottery.load_ticket(rewritten(file, **change))


def test_another_model_and_a_missing_file():
    with pytest.raises(ValueError, match=r"format_1.*layer/kernel with shape \(2, 3\).*\(3, 3\)"):
        lottery.load_ticket(FIXTURE, {"layer": {"kernel": np.ones((2, 3)), "bias": np.ones(1)}})
    with pytest.raises(FileNotFoundError, match="fixtures is not a file"):
        lottery.load_ticket(FIXTURES)


def test_export(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = FIXTURES / "run_format_1"
    level = lottery.load_level(run, 1)
    for weights, expected in {"trained": level.trained_params, "initial": level.params}.items():
        command = ["export", str(run), "--level", "1", "--weights", weights]
        main([*command, "--out", str(tmp_path / weights)])
        chex.assert_trees_all_equal(lottery.load_ticket(tmp_path / weights), (expected, level.mask))
    with pytest.raises(SystemExit, match="initial exists"):
        main(["export", str(run), "--out=~/initial"])
    with pytest.raises(SystemExit, match=r"Trial 5 .* has no level"):
        main(["export", str(run), "--trial", "5"])
