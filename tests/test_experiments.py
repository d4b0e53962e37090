"""The coin-betting paper's experiments, run briefly on made-up data."""

import csv
import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.image import imread

from lottery.recipes import Examples

SCRIPTS = Path(__file__).parents[1] / "examples" / "coin_betting"
sys.path.insert(0, str(SCRIPTS))

import cifar10_cnn  # noqa: E402
import figure1  # noqa: E402
import mnist_cnn  # noqa: E402
import mnist_mlp  # noqa: E402
import ptb_lstm  # noqa: E402
from _experiment import main  # noqa: E402
from _layers import drop_half, max_pool  # noqa: E402
from _report import describe, plot, summary  # noqa: E402
from _sweep import LADDERS, OPTIMIZERS, Run, best_run, first_rates, is_bracketed, tune  # noqa: E402
from _training import Epoch, Task, train  # noqa: E402


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noisy 7x7 images with a bright top or bottom, and a text that repeats one sentence."""
    folder = tmp_path_factory.mktemp("data")
    labels = np.arange(640) % 2
    images = np.random.default_rng(0).integers(0, 60, (640, 7, 7), np.uint8)
    images[labels == 0, :3] += 190
    images[labels == 1, 4:] += 190
    np.savez(folder / "images.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    flat = images.reshape(640, -1)
    np.savez(folder / "flat.npz", x_train=flat, y_train=labels, x_test=flat, y_test=labels)
    for split, lines in {"train": 1000, "valid": 1, "test": 100}.items():
        (folder / f"ptb.{split}.txt").write_text("to be or not to be to to\n" * lines)
    return folder


def run_script(script, source, out, options):
    args = ["reduced", "--data", str(source), "--out", str(out), "--width", "8", *options.split()]
    main(script.EXPERIMENT, script.__doc__, args)
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("script", "source", "cost_without_inputs"),
    [
        (mnist_cnn, "images.npz", math.log(2)),
        (cifar10_cnn, "images.npz", math.log(2)),
        # The entropy of 4 "to", 2 "be" and three other tokens.
        (ptb_lstm, ".", math.log(9) - (4 * math.log(4) + 2 * math.log(2)) / 9),
    ],
)
def test_cocob_learns_in_each_script(data, tmp_path, script, source, cost_without_inputs):
    rows = run_script(script, data / source, tmp_path, "--epochs 20 --baselines")
    assert [(row["optimizer"], int(row["epoch"])) for row in rows] == [
        ("cocob", epoch) for epoch in range(1, 21)
    ]
    assert float(rows[-1]["test_cost"]) < 0.8 * cost_without_inputs
    assert imread(tmp_path / "curves.png").std() > 0
    assert json.loads((tmp_path / "setting.json").read_text())["epochs"] == 20


def test_the_mlp_script_brackets_every_baseline_and_compiles_each_once(data, tmp_path, caplog):
    with jax.log_compiles():
        rows = run_script(mnist_mlp, data / "images.npz", tmp_path, "--epochs 1")
    for baseline in ["adagrad", "rmsprop", "adadelta", "adam"]:
        own = [row for row in rows if row["optimizer"] == baseline]
        cost_at = {float(row["rate"]): float(row["training_cost"]) for row in own}
        assert min(cost_at) < min(cost_at, key=cost_at.get) < max(cost_at)
    assert caplog.text.count("Compiling jit(_gradients)") == 1
    assert caplog.text.count("Compiling jit(_update)") == 5


@pytest.mark.parametrize(
    ("script", "make_model", "parameters"),
    [
        (mnist_mlp, lambda *a: mnist_mlp.MLP((28, 28, 1), 10, *a), 785_000 + 1_001_000 + 10_010),
        (
            mnist_cnn,
            lambda *a: mnist_cnn.CNN((28, 28, 1), 10, *a),
            26 * 32 + 801 * 64 + (7 * 7 * 64 + 1) * 1024 + 10_250,
        ),
        (
            cifar10_cnn,
            lambda *a: cifar10_cnn.CNN((32, 32, 3), 10, *a),
            76 * 64 + 1601 * 64 + (8 * 8 * 64 + 1) * 384 + 385 * 192 + 1930,
        ),
        (
            ptb_lstm,
            lambda *a: ptb_lstm.LanguageModel(10_000, *a),
            650 * 10_000 + 2 * 1301 * 2600 + 651 * 10_000,
        ),
    ],
)
def test_the_paper_settings_have_the_papers_sizes(script, make_model, parameters):
    model = nnx.eval_shape(lambda: make_model(script.EXPERIMENT.paper.width, nnx.Rngs(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model))) == parameters


@pytest.mark.parametrize(
    ("script", "source", "options", "message"),
    [
        (mnist_mlp, "nowhere", "", "nowhere is not a known data set"),
        (mnist_mlp, "images.npz", "--epochs 0", "--epochs is 0"),
        (mnist_mlp, "images.npz", "--seed -1", "--seed is -1"),
        (mnist_mlp, "images.npz", "--train-size 99", "one batch takes 100"),
        (mnist_cnn, "flat.npz", "", "needs images"),
        (ptb_lstm, ".", "--train-size 700", "one batch takes 701"),
    ],
)
def test_bad_input_exits_before_writing(data, tmp_path, script, source, options, message):
    with pytest.raises(SystemExit, match=message):
        run_script(script, data / source, tmp_path / "out", options)
    assert not (tmp_path / "out").exists()


def test_existing_results_are_kept(data, tmp_path):
    (tmp_path / "results.csv").write_text("precious")
    command = [sys.executable, SCRIPTS / "mnist_mlp.py", "paper", "--data", data / "images.npz"]
    done = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "already exists" in done.stderr
    assert "Traceback" not in done.stderr
    assert (tmp_path / "results.csv").read_text() == "precious"


def test_figure1_has_the_papers_iterates(tmp_path, capsys):
    figure1.main(out=tmp_path)
    printed = capsys.readouterr().out
    assert "0.00, 0.32, 0.61, 1.04, 1.73," in printed
    assert "peaks at 4.8" in printed
    assert imread(tmp_path / "figure1.png").std() > 0


class Bias(nnx.Module):
    """Two logits that ignore the input."""

    def __init__(self):
        self.logits = nnx.Param(jnp.zeros(2))

    def __call__(self, inputs, memory, key):
        return jnp.zeros((*inputs.shape, 2)) + self.logits[...], memory


@pytest.mark.parametrize(("max_norm", "gap"), [(None, 3.0), (0.1, 0.1 * math.sqrt(2))])
def test_one_step_matches_hand_arithmetic(max_norm, gap):
    # Sequences of 3 zeros give the gradient (-1.5, 1.5). The test set ends in a short batch.
    zeros = np.zeros((2, 3), np.int32)
    test = Examples(np.zeros(3), np.array([0, 0, 1]))
    task = Task(Bias(), Examples(zeros, zeros), test, batch_size=2, max_gradient_norm=max_norm)
    (epoch,) = train(task, optax.sgd, 1.0, epochs=1, seed=0)
    right, wrong = math.log1p(math.exp(-gap)), math.log1p(math.exp(gap))
    assert epoch[1:4] == pytest.approx((right, (2 * right + wrong) / 3, 1 / 3), rel=1e-5)


def test_a_seed_fixes_a_run_and_divergence_ends_it(data):
    setting = dataclasses.replace(mnist_mlp.EXPERIMENT.reduced, data=data / "images.npz", width=8)
    task = mnist_mlp.EXPERIMENT.make_task(setting)

    def costs(rate, seed):
        history = train(task, OPTIMIZERS["adam"], rate, epochs=3, seed=seed)
        return [epoch.training_cost for epoch in history]

    assert costs(0.01, seed=0) == costs(0.01, seed=0) != costs(0.01, seed=1)
    assert np.isnan(costs(1e30, seed=0)).tolist() == [True]


def fake_run(rate, *costs):
    return Run("adam", rate, [Epoch(n, cost, cost, 0.5, 1.0) for n, cost in enumerate(costs, 1)])


def test_the_papers_grid():
    assert first_rates("adam", "paper") == [
        *(0.00001, 0.000025, 0.00005, 0.000075, 0.0001, 0.00025, 0.0005, 0.00075, 0.001),
        *(0.0025, 0.005, 0.0075, 0.01, 0.02, 0.05, 0.075, 0.1),
    ]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["paper", "coarse"]), st.floats(-7, 2), st.floats(1, 5))
def test_tuning_brackets_the_best_rate_and_goes_no_further(grid, best_exponent, stable_decades):
    def run_at(rate):
        distance = math.log10(rate) - best_exponent
        return fake_run(rate, abs(distance) if distance < stable_decades else math.nan)

    start = first_rates("adam", grid)
    runs = tune(run_at, start, LADDERS[grid])
    rates = [run.rate for run in runs]
    assert rates == sorted(set(rates))
    assert rates[0] < 10**best_exponent < rates[-1]
    assert is_bracketed(runs)
    assert rates[-1] == start[-1] or best_run(runs).rate == rates[-2]


def test_a_sweep_that_always_diverges_ends_and_says_so():
    runs = tune(lambda rate: fake_run(rate, math.nan), [0.1, 0.25, 0.5], [0.05, 0.1, 1.0])
    assert [run.rate for run in runs] == [0.05, 0.1, 0.25, 0.5]
    assert describe(runs[0], "error") == "adam 0.05: diverged"
    sweeps = [[fake_run(None, 1.0)], runs]
    assert "grid's edge" in list(summary(sweeps, "perplexity").columns[0].cells)[1]
    assert len(plot(sweeps, "perplexity", "").axes) == 3


def test_a_run_is_judged_by_its_best_epoch():
    run = fake_run(0.1, 3.0, 1.0, 2.0, math.nan)
    assert run.best.epoch == 2
    assert describe(run, "error").endswith("(diverged in epoch 4)")


@pytest.mark.parametrize("window", [2, 3])
def test_max_pool_matches_flax(window):
    images = np.random.default_rng(0).normal(size=(2, 6, 7, 3)).astype(np.float32)
    expected = nnx.max_pool(images, (window, window), (2, 2), "SAME")
    np.testing.assert_array_equal(jax.jit(max_pool, static_argnums=1)(images, window), expected)


def test_dropout_zeroes_half_and_doubles_the_rest():
    dropped = np.asarray(drop_half(jnp.ones(10_000), jax.random.key(0)))
    assert set(dropped.tolist()) == {0, 2}
    assert dropped.mean() == pytest.approx(1, abs=0.04)


def test_local_response_norm_matches_its_formula():
    x = np.random.default_rng(0).normal(0, 50, 12).astype(np.float32)
    sums = np.array([np.sum(x[max(i - 4, 0) : i + 5] ** 2) for i in range(12)])
    result = jax.jit(cifar10_cnn.local_response_norm)(x)
    np.testing.assert_allclose(result, x / (1 + 0.001 / 9 * sums) ** 0.75, rtol=1e-5)


def test_whitening_is_per_image_and_safe_for_a_blank_one():
    images = np.array([[1, 5], [30, 10], [7, 7]], np.float32).reshape(3, 2, 1, 1)
    result = jax.jit(cifar10_cnn.whiten)(images).reshape(3, 2)
    np.testing.assert_allclose(result, [[-1, 1], [1, -1], [0, 0]], atol=1e-6)


def test_the_lstm_layer_matches_flaxs_cell():
    layer, cell = ptb_lstm.LSTMLayer(3, nnx.Rngs(0)), nnx.OptimizedLSTMCell(3, 3, rngs=nnx.Rngs(0))
    cell.dense_i.kernel, cell.dense_h.kernel = layer.input.kernel, layer.recurrent
    cell.dense_h.bias = layer.input.bias
    steps = np.random.default_rng(0).normal(0, 20, (4, 2, 3)).astype(np.float32)
    state = (steps[0], steps[1])
    expected = jax.lax.scan(lambda state, x: cell(state, x), state, steps)
    np.testing.assert_allclose(layer(state, steps)[1], expected[1], atol=1e-5)


def test_text_batches_continue_one_another():
    inputs, labels = ptb_lstm.to_sequences(np.arange(1500), "text")
    assert inputs.shape == (40, 35)
    assert [*inputs[1], *inputs[21]] == list(range(70, 140))
    np.testing.assert_array_equal(labels, inputs + 1)


def test_a_small_vocabulary_keeps_the_commonest_words(data):
    setting = ptb_lstm.TextSetting(data=data, width=8, epochs=1, vocabulary_size=3)
    assert ptb_lstm.make_task(setting).train.inputs[0, :9].tolist() == [0, 1, 2, 2, 0, 1, 0, 0, 2]
