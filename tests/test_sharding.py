"""Eight simulated devices, and two real processes."""

import math
import re
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest
import sharded
import toy
from jax.sharding import AxisType

import cocob_optax as co
import lottery

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
STRUCTURES = {
    "weights": None,
    "units": lottery.Units(["hidden", "output"]),
    "blocks": lottery.Blocks(1, 2),
    "n_of_m": lottery.NOfM(2, 4),
}
SPECS = {"hidden": {"kernel": jax.P(None, "x")}, "output": {"kernel": jax.P("x")}}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    return sharded.mesh_of(request.param)


def model(mesh=None):
    rng = np.random.default_rng(0)
    params = {  # eighths, so that there are many ties and sums are exact
        name: {"kernel": np.float32(rng.integers(-30, 30, shape) / 8)}
        for name, shape in {"hidden": (24, 64), "output": (64, 24)}.items()
    }
    placed = mesh and jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS)
    return jax.device_put(params, placed)


def largest_gather(program):
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather", program)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def assert_sharded_like(tree, params):
    wanted = {w.shape: w.sharding for w in jax.tree.leaves(params)}
    arrays = [x for x in jax.tree.leaves(tree) if x.shape in wanted]
    assert arrays and all(x.sharding.is_equivalent_to(wanted[x.shape], x.ndim) for x in arrays)


def pruner(structure):
    return jax.jit(lambda w: lottery.prune(w, lottery.full_mask(w), 0.3, structure=structure))


def test_a_gather_would_be_seen():
    params = model(mesh := sharded.mesh_of(AxisType.Auto))
    gather = jax.jit(lambda w: w, out_shardings=jax.NamedSharding(mesh, jax.P()))
    assert largest_gather(gather.lower(params).compile().as_text()) == 24 * 64


@pytest.mark.parametrize("name", STRUCTURES)
def test_masks_are_the_same_on_eight_devices_and_nothing_is_gathered(mesh, name):
    params = model(mesh)
    compiled = pruner(STRUCTURES[name]).lower(params).compile()
    assert largest_gather(compiled.as_text()) <= 8 * 24  # a count for each device and row
    assert_sharded_like(compiled(params), params)
    chex.assert_trees_all_equal(
        *jax.device_get([compiled(params), pruner(STRUCTURES[name])(model())])
    )


def test_random_scores_are_the_same_on_eight_devices(mesh):
    scores = [lottery.random_scores(jax.random.key(0), model(x)) for x in (mesh, None)]
    assert_sharded_like(scores[0], model(mesh))
    chex.assert_trees_all_equal(*jax.device_get(scores))


@pytest.mark.parametrize("inner", [co.cocob(), co.cocob_plus()], ids=["cocob", "cocob_plus"])
def test_a_masked_step_gathers_nothing(mesh, inner):
    params = model(mesh)
    mask = jax.tree.map(lambda w: np.asarray(w) > 0, params)  # from the host, as from a file
    tx = lottery.masked(inner, mask)

    def step(params, opt_state):
        updates, opt_state = tx.update(params, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    carry = lottery.rewind(params, mask, tx)
    compiled = jax.jit(step).lower(*carry).compile()
    assert largest_gather(compiled.as_text()) <= (24 + 64) * 8  # cocob_plus's bases
    assert_sharded_like((carry, compiled(*carry)), params)


@pytest.mark.parametrize("name", ["kernel", "weight"])
def test_cocob_plus_gathers_no_leaf_that_is_sharded_on_an_inner_axis(name):
    inner = jax.NamedSharding(sharded.mesh_of(AxisType.Auto), jax.P(None, None, "x"))
    params = {name: jax.device_put(np.ones((3, 3, 64, 128), np.float32), inner)}
    tx = co.cocob_plus()
    program = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    assert largest_gather(program) <= 3 * 3 * 64 * 8


def test_a_mask_follows_the_weights_whatever_the_scores(mesh):
    params = model(mesh)
    mask = jax.jit(lottery.full_mask)(params)
    pruned = lottery.prune(params, jax.device_get(mask), 0.3, scores=jax.device_get(params))
    assert_sharded_like((mask, pruned), params)


@pytest.mark.parametrize("name", STRUCTURES)
def test_prune_lowers_for_accelerators(name):
    program = jax.export.export(pruner(STRUCTURES[name]), platforms=["tpu", "cuda"])(model())
    assert not re.search("f64|callback", program.mlir_module())


@pytest.mark.parametrize("name", ["weights", "units", "n_of_m"])
def test_a_search_in_memory_keeps_every_array_sharded(mesh, name):
    def train(job):
        assert_sharded_like((job.params, job.mask), model(mesh))
        masks.append(jax.device_get(job.mask))
        return lottery.Trained(job.params, None, {"validation_loss": 0.0})

    masks, options = [], {"rounds": 1, "controls": ["random_mask"], "structure": STRUCTURES[name]}
    level = lottery.find_tickets(lambda key: model(mesh), train=train, **options)[1]
    assert_sharded_like(level.weights(), model(mesh))
    assert level.branches["random_mask"].leaves == level.branches["ticket"].leaves
    assert not np.array_equal(masks[1]["output"]["kernel"], masks[2]["output"]["kernel"])


def test_a_search_with_explicit_axes_and_its_folder_on_other_devices(tmp_path):
    options = {"rounds": 1, "controls": (), "out": tmp_path}
    with jax.set_mesh(mesh := sharded.mesh_of(AxisType.Explicit)):
        level = sharded.search(mesh, optimizer=co.cocob_plus(), **options)[1]
        assert level.remaining == 0.75 and level.metrics["final_test_loss"] < 0.5
    smaller = sharded.shardings(sharded.mesh_of(AxisType.Auto, 2))
    like = jax.device_put(sharded.init(jax.random.key(0)), smaller)
    loaded = lottery.load_level(tmp_path, 1, like=like).weights()
    assert_sharded_like(loaded, like)
    plain = lottery.load_level(tmp_path, 1).weights()
    chex.assert_trees_all_equal(*jax.device_get([loaded, plain, level.weights()]))
    like["output"]["kernel"] = like["output"]["kernel"][:, :1]
    with pytest.raises(ValueError, match=r"output/kernel with shape \(296, 1\)"):
        lottery.load_level(tmp_path, 1, like=like)


def test_trials_and_controls_take_a_device_each():
    def train(job):
        used[job.trial, job.level, job.branch] = job.params["output"]["kernel"].device.id
        return toy.doubling_train(job)

    used, options = {}, {"trials": 2, "rounds": 1}
    spread = toy.own_search(train=train, devices=jax.devices()[:4], **options)
    assert [used[trial, 1, branch] for branch in ("ticket", "reinit") for trial in (0, 1)] == [
        0,
        1,
        2,
        3,
    ]
    assert spread == toy.own_search(**options)


def test_devices_change_no_result():
    assert toy.search(devices=jax.devices()[1:3], rounds=1) == toy.search(rounds=1)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_trial_costs_no_other_its_work(failing):
    def train(job):
        if job.trial == failing:
            raise job.diverged("as it was told to")
        job.report_step(1)
        return toy.doubling_train(job)

    with pytest.raises(lottery.DivergedError) as caught:
        toy.own_search(train=train, devices=jax.devices()[:2], trials=2, rounds=1)
    assert [(x.trial, x.level) for x in caught.value.levels] == [(1 - failing, 0), (1 - failing, 1)]


def test_devices_are_refused_for_a_sharded_model_or_placed_data():
    with pytest.raises(ValueError, match="one model on each"):
        toy.search(train_data=jax.device_put(toy.TRAIN, jax.devices()[0]), devices=jax.devices())
    with pytest.raises(ValueError, match="one model on each"):
        sharded.search(sharded.mesh_of(AxisType.Auto), devices=jax.devices())


def test_two_processes_survive_a_kill(tmp_path, environment):
    def start():
        with socket.create_server(("localhost", 0)) as free:
            port = free.getsockname()[1]
        command = [sys.executable, sharded.__file__, tmp_path, str(port)]
        pipes = {"stdout": subprocess.PIPE, "text": True, "env": environment}
        return [subprocess.Popen([*command, process], **pipes) for process in "01"]

    def finish(processes):
        try:
            return [process.communicate(timeout=200)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()

    processes = start()
    next(line for line in processes[1].stdout if line == "0 1 ticket\n")
    for process in processes:
        process.kill()
    finish(processes)
    for output in finish(start()):
        assert "0 1 ticket" not in output and "0 2 ticket" in output and "kept 1166" in output
    # One process sums in another order, so only the masks are exactly the same.
    alone = sharded.search(sharded.mesh_of(AxisType.Auto))[2]
    resumed = lottery.load_level(tmp_path, 2)
    chex.assert_trees_all_equal(*jax.device_get([resumed.mask, alone.mask]))
    weights = jax.device_get([resumed.trained_params, alone.trained_params])
    chex.assert_trees_all_close(*weights, atol=1e-4)
