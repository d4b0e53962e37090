"""Runs the short examples, and every Python block of the README and the docs."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import chex
import numpy as np
import pytest

import cocob_optax
import lottery.recipes
from lottery.recipes._command import main

ROOT = Path(__file__).parent.parent


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def page(name):
    """A page's blocks run in order, and share their names."""
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL):
        exec(compile(block, name, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["linen_train_state", "nnx_optimizer"])
def test_flax_examples_learn_digits(name):
    assert example(name)["accuracy"] > 0.95


def test_clipping_and_decay():
    chex.assert_trees_all_close(
        example("clipping_and_decay")["params"], {"kernel": 0.5, "bias": 1}, atol=1e-3
    )


def test_vmap_over_seeds():
    np.testing.assert_allclose(example("vmap_over_seeds")["weights"], [[1, -2, 3]] * 8, atol=1e-3)


def test_orbax_checkpoint():
    names = example("orbax_checkpoint")
    chex.assert_trees_all_equal(names["resumed"], names["uninterrupted"])


def test_from_optax_contrib():
    ordinary, tiny = example("from_optax_contrib")["results"].values()
    np.testing.assert_allclose([ordinary[1], tiny[1]], ordinary[0], rtol=1e-4)
    assert tiny[0] < tiny[1] / 100


def test_many_devices():
    assert example("many_devices")["main"](steps=200) > 0.85


def test_readme_quick_start():
    ticket = page("README.md")["ticket"]
    assert ticket.remaining < 0.7
    assert ticket.metrics["final_validation_accuracy"] > 0.9


def test_optimizers_page():
    assert page("docs/optimizers.md")["answer"] == pytest.approx(10, abs=0.5)


def test_cocob_plus_page():
    np.testing.assert_allclose(page("docs/cocob-plus.md")["trained"]["kernel"], 5, atol=0.05)


def test_pruning_page():
    names = page("docs/pruning.md")
    assert (
        np.count_nonzero(names["params"]["hidden"]["kernel"])
        + np.count_nonzero(names["params"]["output"]["kernel"])
        == 640
    )
    assert np.count_nonzero(names["model"].kernel[...]) == 25


def test_search_page():
    names = page("docs/search.md")
    assert names["level"].remaining == names["own_levels"][1].remaining == 0.8
    assert names["level"].trained_state["layers_1"]["mean"].any()
    # Predicting zero would score 0.43.
    assert names["nnx_levels"][0].metrics["final_test_loss"] < 0.15


def test_command_page_from_a_recipe_to_its_exported_classifier(monkeypatch, capsys):
    recipe = page("docs/command.md")["recipe"]
    monkeypatch.setitem(sys.modules, "my_module", SimpleNamespace(recipe=recipe))
    monkeypatch.setattr(sys, "path", list(sys.path))
    train, test, _ = lottery.recipes.load_dataset("digits")
    # Far from zero, so that the weights are useless without the run's own scaling.
    x_train, x_test = (split.inputs + 50 for split in (train, test))
    np.savez("own.npz", x_train=x_train, y_train=train.labels, x_test=x_test, y_test=test.labels)
    main("run my_module:recipe --data own.npz --optimizer cocob --rounds 0 --out o".split())  # noqa: SIM905
    main(["export", "o", "--out", "ticket"])
    right = recipe.load_classifier("ticket", (8, 8, 1), 10)(x_test).argmax(-1) == test.labels
    assert right.mean() > 0.9
    assert f"final_test_accuracy {right.mean():.4g}" in capsys.readouterr().out


def test_ticket_files_page():
    names = page("docs/ticket-files.md")
    kernel = names["arrays"]["params", "layer", "kernel"]
    np.testing.assert_array_equal(kernel, names["params"]["layer"]["kernel"])
    assert np.count_nonzero(kernel) == 10


def test_smaller_and_faster_page():
    names = page("docs/smaller-and-faster.md")
    masked = {"params": lottery.apply_mask(names["params"], names["mask"])}
    assert names["small"].widths == {"conv": 4, "hidden": 16}
    wide = names["Net"]().apply(masked, names["images"])
    np.testing.assert_allclose(names["outputs"], wide, atol=1e-6)


def test_every_public_name_is_in_the_docs():
    docs = "".join(file.read_text("utf-8") for file in (ROOT / "docs").glob("*.md"))
    names = [*cocob_optax.__all__, *lottery.__all__, *lottery.recipes.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", docs)] == []
