"""GPT-2 in Flax, and its weights from a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import safetensors.numpy
from flax.traverse_util import unflatten_dict
lazy from huggingface_hub import snapshot_download


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        mixed = nn.Dense(3 * width, name="attn_c_attn")(nn.LayerNorm(1e-5, name="ln_1")(x))
        by_head = [part.reshape(*x.shape[:-1], self.heads, -1) for part in jnp.split(mixed, 3, -1)]
        attended = jax.nn.dot_product_attention(*by_head, is_causal=True).reshape(x.shape)
        x += nn.Dense(width, name="attn_c_proj")(attended)
        hidden = nn.Dense(4 * width, name="mlp_c_fc")(nn.LayerNorm(1e-5, name="ln_2")(x))
        return x + nn.Dense(width, name="mlp_c_proj")(nn.gelu(hidden))


class GPT2(nn.Module):
    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        places = nn.Embed(self.n_positions, self.n_embd, name="wpe")
        x = words(tokens) + places(jnp.arange(tokens.shape[1]))
        for i in range(self.n_layer):
            x = Block(self.n_head, name=f"h_{i}")(x)
        return words.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


def download(name: str = "distilbert/distilgpt2") -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(name, allow_patterns=files))


def load(folder: Path) -> tuple[GPT2, dict[str, Any]]:
    config = json.loads((folder / "config.json").read_bytes())
    sizes = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    params = {}
    for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items():
        *modules, leaf = name.removeprefix("transformer.").split(".")
        if modules[-1] in ("attn", "lm_head"):  # a stored causal mask, and a copy of wte
            continue
        if modules[0] == "h":
            modules = [f"h_{modules[1]}", "_".join(modules[2:])]
        if leaf == "weight":  # GPT-2's matrices already have Flax's layout
            is_table = modules[0] in ("wte", "wpe")
            leaf = "embedding" if is_table else "scale" if array.ndim == 1 else "kernel"
        params[*modules, leaf] = jnp.asarray(array)
    return GPT2(*(config[size] for size in sizes)), unflatten_dict(params)
