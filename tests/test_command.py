import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toy

import lottery
from lottery.recipes._command import main

FIXTURE = Path(__file__).parent / "fixtures" / "run_format_1"
FIGURES = {"tickets.png", "curves.png", "layers.png"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def rows(folder):
    return list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))


def figures(folder):
    return {
        file.name for file in Path(folder).glob("*.png") if file.read_bytes().startswith(b"\x89PNG")
    }


def test_run_on_digits_then_resume_then_refuse(capsys):
    command = ["run", "--steps", "300", "--rounds", "2", "--tolerance", "0.02"]
    main(command)
    table = rows("runs/lenet-digits-cocob_plus")
    # 19,200 and 30,000 weights lose 20% twice, and 1,000 lose 10% twice.
    assert float(table[-1]["remaining"]) == (12_288 + 19_200 + 810) / 50_200
    assert [row["branch"] for row in table] == ["ticket", "ticket", "reinit", "ticket", "reinit"]
    assert all(float(row["early_stop_test_accuracy"]) > 0.94 for row in table)
    assert figures("runs/lenet-digits-cocob_plus") == FIGURES
    assert (
        "Smallest ticket that matches the dense network: level 2, with 64.3%"
        in capsys.readouterr().out
    )

    main(command)
    assert " left  validation" not in capsys.readouterr().out  # no training ran
    with pytest.raises(SystemExit, match="optimizer was 'cocob_plus' and is now 'adam'"):
        main([*command, "--optimizer", "adam", "--out", "runs/lenet-digits-cocob_plus"])
    assert rows("runs/lenet-digits-cocob_plus") == table


def test_run_a_conv_net_on_an_npz_with_the_users_own_score():
    images = np.random.default_rng(0).integers(0, 256, (25, 5, 5, 3), np.uint8)
    np.savez(
        "own.npz", x_train=images, y_train=np.arange(25) % 3, x_test=images[:5], y_test=np.zeros(5)
    )
    Path("own_scores.py").write_text("def signed(trained, start, key):\n    return start\n")
    options = "--width 0.05 --steps 2 --rounds 1 --score own_scores:signed --exclude output"
    options += " --layer-fractions dense/1 0.5 --controls"
    main(f"run conv2 --data own.npz {options} --out o".split())
    level = lottery.load_level("o", 1)
    assert list(level.branches) == ["ticket"]
    assert level.branches["ticket"].leaves == {
        "conv/0/kernel": [73, 81],
        "conv/1/kernel": [73, 81],
        "dense/0/kernel": [125, 156],
        "dense/1/kernel": [85, 169],
    }
    start, keep = (
        lottery.load_level("o", 0).params["dense"]["1"]["kernel"],
        level.mask["dense"]["1"]["kernel"],
    )
    assert start[keep].min() > start[~keep].max()


def test_report_on_python_runs_side_by_side_one_unfinished(capsys):
    def interrupt(progress):
        if progress[:2] == (1, 1):
            raise KeyboardInterrupt

    shutil.copytree(FIXTURE, "first")
    name = "[bold]$a^^$"
    with pytest.raises(KeyboardInterrupt):
        toy.own_search(out=name, trials=2, rounds=4, on_progress=interrupt)
    main(["report", "first", name])
    output = capsys.readouterr().out
    assert f"{name} (unfinished)" in " ".join(output.split())
    assert "Judged to level 0, which every trial reached." in output.splitlines()[-2]
    assert figures("first/comparison") == FIGURES
    with pytest.raises(SystemExit, match="not empty"):
        main(["report", "first", "--out", "first"])


def test_a_narrow_terminal_cuts_no_number_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    toy.own_search(out="trials", trials=2, rounds=1)
    main(["report", "trials"])
    assert (
        capsys.readouterr().out.count("100.00±0.00%") == 5
    )  # three rows, and twice in the verdict


def test_report_on_a_run_with_no_metrics(capsys):
    toy.own_search(out="bare", rounds=1, train=lambda job: lottery.Trained(job.params))
    main(["report", "bare"])
    assert "No validation metric" in capsys.readouterr().out
    assert figures("bare") == {"layers.png"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run alexnet", "one of lenet, conv2, conv4, conv6, resnet20, but is 'alexnet'"),
        ("run nowhere:recipe", "Could not import nowhere:recipe"),
        ("run os:getcwd", "must be a Recipe"),
        ("run --optimizer adamw", "one of cocob_plus, cocob, adam, sgd"),
        ("run --learning-rate 0.1", "cocob_plus has no learning rate"),
        ("run --data mnsit", "not a known data set"),
        ("run --data .", "no data set in"),
        ("run --fraction 80", "pass 0.2"),
        ("run --exclude head", "names 'head'"),
        ("run --steps 0", "steps must be"),
        ("run --width 1e9", "at most 16"),
        ("run --optimizer sgd --learning-rate 1e30 --width 0.1", "diverged in trial 0, level 0"),
        ("report .", "not a run folder"),
    ],
)
def test_bad_input_exits_with_a_message(command, message):
    with pytest.raises(SystemExit, match=message):
        main(command.split())


def test_the_library_needs_no_extras_and_the_command_says_what_to_install():
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys('tyro flax orbax rich matplotlib filelock'.split()))\n"
        "from lottery.recipes._command import main\n"
        "main(['run'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "[recipes]" in result.stderr and "Traceback" not in result.stderr


def test_importing_loads_no_heavy_library():
    script = "import sys, lottery.recipes._run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "lottery._checkpoints" in loaded
    assert not {"flax", "matplotlib", "orbax", "pooch", "safetensors", "sklearn"} & set(loaded)
