"""The pretrained-model example, on a tiny made-up checkpoint in GPT-2's format."""

import json
import runpy
from pathlib import Path

import numpy as np
import optax
import safetensors.numpy

import lottery

FOLDER = Path(__file__).parents[1] / "examples" / "distilgpt2"


def test_loads_fine_tunes_prunes_and_saves(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    script, rng = runpy.run_path(str(FOLDER / "prune.py")), np.random.default_rng(0)
    config = {"vocab_size": 5, "n_positions": 64, "n_embd": 8, "n_head": 2, "n_layer": 1}
    shapes = {"wte.weight": (5, 8), "wpe.weight": (64, 8), "h.0.attn.bias": (1, 1, 64, 64)}
    layers = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32)}
    layers |= {"mlp.c_proj": (32, 8), "ln_1": (8,), "ln_2": (8,)}
    for name, shape in ({f"h.0.{n}": s for n, s in layers.items()} | {"ln_f": (8,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    arrays = {f"transformer.{n}": rng.normal(0, 0.3, s).astype("f4") for n, s in shapes.items()}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))

    text = np.arange(260) % 5  # each token gives the next away
    perplexities = script["fine_tune_and_prune"](
        *script["load"](tmp_path), (text, text), optax.adam(0.05), 40, 1, tmp_path
    )
    assert perplexities[0] > 4 and perplexities[-1] < 1.1
    assert lottery.summary(lottery.load_ticket(tmp_path / "level_1.safetensors")[1]).kept == 461
