import csv
import gc
import json
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from flax import nnx

import cocob_optax as co
import lottery

FIXTURE = Path(__file__).parent / "fixtures" / "run_format_1"
ROUNDS = 4


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    toy.search(out=folder, rounds=ROUNDS)
    return folder


@pytest.fixture(scope="module")
def start(environment):
    def start(folder):
        command = [sys.executable, toy.__file__, str(folder), str(ROUNDS)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
        )

    return start


def assert_same_run(folder, other):
    assert (folder / "results.csv").read_text() == (other / "results.csv").read_text()
    assert lottery.load_results(folder) == lottery.load_results(other)
    chex.assert_trees_all_equal(*(lottery.load_level(f, ROUNDS).weights() for f in (folder, other)))


def trainings(search, **options):
    done = []
    search(**options, on_progress=lambda p: p.result and done.append(p[:3]))
    return done


def test_a_folder_changes_no_result_and_holds_the_table(undisturbed):
    levels = toy.search(rounds=ROUNDS)
    assert lottery.load_results(undisturbed) == [
        r for level in levels for r in level.branches.values()
    ]
    loaded = lottery.load_level(undisturbed, 3, like=levels[0].params)
    chex.assert_trees_all_equal(loaded.weights(), levels[3].weights())
    rows = list(csv.DictReader((undisturbed / "results.csv").read_text().splitlines()))
    assert [(row["level"], row["branch"]) for row in rows[:3]] == [
        ("0", "ticket"),
        ("1", "ticket"),
        ("1", "reinit"),
    ]
    assert float(rows[1]["remaining"]) == 0.75
    assert float(rows[1]["final_test_accuracy"]) == levels[1].metrics["final_test_accuracy"]


def test_real_kills_lose_no_finished_training(undisturbed, start, tmp_path):
    # In training, just as a save starts, and at two moments within a save.
    for line, delay in (
        ("0 0 ticket 10", 0),
        ("0 1 ticket 25", 0),
        ("0 2 ticket 25", 0.03),
        ("0 3 ticket 25", 0.1),
    ):
        finished = {file: file.stat().st_mtime_ns for file in tmp_path.glob("**/result.json")}
        with start(tmp_path) as process:
            assert line in map(str.strip, process.stdout)
            time.sleep(delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert finished == {file: file.stat().st_mtime_ns for file in finished}
    toy.search(out=tmp_path, rounds=ROUNDS)
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_a_failed_write_says_so_and_resumes(undisturbed, start, tmp_path):
    import resource

    with start(tmp_path) as process:
        assert "0 1 ticket 10" in map(str.strip, process.stdout)
        # From now on the kernel cuts writes short, as a full disk would.
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))
        output = process.stdout.read()
    assert process.returncode == 1
    assert "Could not save" in output
    toy.search(out=tmp_path, rounds=ROUNDS)
    assert_same_run(tmp_path, undisturbed)


def test_a_second_process_is_refused(start, tmp_path):
    outputs = []

    def intrude(progress):
        if not outputs:
            with start(tmp_path) as process:
                outputs.append(process.stdout.read())

    toy.own_search(out=tmp_path, rounds=0, on_progress=intrude)
    assert "Another process is running a search" in outputs[0]


def test_more_rounds_trials_and_controls_extend_a_run(tmp_path):
    assert len(trainings(toy.own_search, out=tmp_path, rounds=1, controls=())) == 2
    assert trainings(toy.own_search, out=tmp_path, rounds=1) == [(0, 1, "reinit")]
    assert trainings(toy.own_search, out=tmp_path, rounds=0) == []
    assert len(trainings(toy.own_search, out=tmp_path, rounds=2, trials=2)) == 7
    at_once = toy.own_search(rounds=2, trials=2)
    assert lottery.load_results(tmp_path) == [
        r for level in at_once for r in level.branches.values()
    ]
    chex.assert_trees_all_equal(
        lottery.load_level(tmp_path, 2, trial=1).weights(), at_once[-1].weights()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 30}, r"settings: steps was 25 and is now 30\."),
        (
            {"fraction": 0.3, "seed": 1},
            r"fraction: \* was 0.25 and is now 0.3; seed was 0 and is now 1",
        ),
        ({"exclude": ["output"]}, "prunable: output/kernel was"),
        ({"optimizer": co.cocob(weight_decay=1e-5)}, "optimizer behaves differently"),
        ({"loss": lambda p, b: 1.1 * toy.loss(p, b)[0]}, "loss behaves differently"),
        ({"train_data": (toy.TRAIN[0], 1 - toy.TRAIN[1])}, "train_data was 'crc32"),
        ({"loss": lambda p, b: toy.loss(p, b)[0]}, r"metrics was \['accuracy', 'loss'\]"),
        ({"test_data": [toy.VALIDATION]}, "test_data was .* is now '1 batches, crc32"),
        ({"tags": {"note": Path("a")}}, "tags: note was unset and is now 'a'"),
    ],
)
def test_other_settings_are_refused_by_name(undisturbed, options, message):
    manifest = (undisturbed / "run.json").read_text()
    with pytest.raises(ValueError, match=message):
        toy.search(out=undisturbed, **options)
    assert (undisturbed / "run.json").read_text() == manifest


@pytest.mark.parametrize("change", ["evaluation", "state", "metric"])
def test_every_output_of_the_loss_is_compared(tmp_path, change):
    def search(change=None):
        def loss(params, batch, state, training):
            value = toy.loss(params, batch)[0] + (change == "evaluation" and not training)
            momentum = 0.99 if change == "state" else 0.9
            return value, {"size": batch[0].sum() * (1 + (change == "metric"))}, momentum * state

        toy.search(init=lambda key: (toy.init(key), 1.0), loss=loss, out=tmp_path, rounds=0)

    search()
    with pytest.raises(ValueError, match="loss behaves differently"):
        search(change)


def test_a_late_change_of_schedule_is_noticed(tmp_path):
    def search(boundary):
        schedule = optax.piecewise_constant_schedule(0.01, {boundary: 0.1})
        toy.search(
            out=tmp_path, rounds=0, steps=400, eval_every=400, optimizer=optax.adam(schedule)
        )

    search(390)
    with pytest.raises(ValueError, match="optimizer behaves differently"):
        search(380)


def test_nnx_trees_bfloat16_and_keys_come_back_as_they_were(tmp_path):
    def init(key):
        rngs = nnx.Rngs(key)
        model = nnx.Sequential(
            nnx.Linear(5, 8, param_dtype=jnp.bfloat16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )
        return nnx.state(model, nnx.Param, ...)

    options = {
        "init": init,
        "has_state": True,
        "train": lambda job: lottery.Trained(job.params, job.state),
        "rounds": 1,
    }
    in_memory = toy.own_search(**options)[1]
    toy.own_search(**options, out=tmp_path)
    params, state = init(jax.random.key(9))
    loaded = lottery.load_level(tmp_path, 1, like=params, state_like=state)
    chex.assert_trees_all_equal_structs(loaded.params, params)
    chex.assert_trees_all_equal(loaded.weights(), in_memory.weights(), strict=True)
    assert lottery.load_level(tmp_path, 1).params["layers"]["0"]["kernel"].dtype == jnp.bfloat16


def test_host_memory_stays_flat(tmp_path):
    def init(key):
        return toy.init(key) | {"table": np.zeros(250_000, np.float32)}

    used = []

    def measure(progress):
        if progress.result:
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
            if progress.level == 1:
                tracemalloc.start()

    toy.own_search(init=init, out=tmp_path, rounds=6, controls=(), on_progress=measure)
    tracemalloc.stop()
    assert used[2] > 0
    assert used[6] - used[2] < 1_000_000  # each level's arrays take two megabytes


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("precious")
    with pytest.raises(FileExistsError, match="not a run folder"):
        toy.own_search(out=tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("results.csv", "precious")
    ]


def test_loading_errors_name_the_cause(undisturbed, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        lottery.load_level(tmp_path, 0)
    shutil.copytree(undisturbed, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"no level 9.*\[0, 1, 2, 3, 4\]"):
        lottery.load_level(tmp_path, 9)
    with pytest.raises(ValueError, match=r"hidden/.* with shape \(3,\)"):
        lottery.load_level(
            tmp_path, 0, like=jax.tree.map(lambda _: np.ones(3), toy.init(jax.random.key(0)))
        )
    for file in (tmp_path / "trial_0/level_1/ticket/weights").rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ValueError, match="weights is damaged"):
        lottery.load_level(tmp_path, 1)
    (tmp_path / "trial_0/level_2/reinit/result.json").write_text('{"trial"')
    with pytest.raises(ValueError, match=r"reinit/result\.json is damaged"):
        lottery.load_results(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        lottery.load_results(tmp_path)


def test_a_format_1_folder_opens_and_resumes(tmp_path):
    """Every later release must pass this with the fixture as it is."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    dense, level = lottery.load_level(tmp_path, 0), lottery.load_level(tmp_path, 1)
    assert (lottery.summary(level.mask).kept, list(level.branches)) == (42, ["ticket", "reinit"])
    chex.assert_trees_all_equal(level.params, lottery.apply_mask(dense.params, level.mask))
    assert level.metrics["final_test_loss"] == pytest.approx(
        float(toy.loss(level.trained_params, toy.TEST)[0]), 1e-4
    )
    assert sorted(trainings(toy.search, out=tmp_path, rounds=2)) == [
        (0, 2, "reinit"),
        (0, 2, "ticket"),
    ]


def test_a_url_is_no_run_folder(tmp_path):
    with pytest.raises(ValueError, match="is a URL"):
        toy.own_search(out=tmp_path.as_uri())
