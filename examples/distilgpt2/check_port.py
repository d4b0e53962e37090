"""Compares the Flax port's logits with the original's. Needs torch and transformers."""

import jax
import numpy as np
import torch
import transformers
from _gpt2 import download, load

folder = download()
model, params = load(folder)
tokens = np.random.default_rng(0).integers(0, model.vocab_size, (2, 32))
with torch.no_grad():
    expected = transformers.GPT2LMHeadModel.from_pretrained(folder)(torch.from_numpy(tokens)).logits
logits = jax.jit(model.apply)({"params": params}, tokens)
print(
    f"Logits up to {expected.abs().max():.0f} differ by {abs(logits - expected.numpy()).max():.1e}"
)
np.testing.assert_allclose(logits, expected, atol=1e-2)
