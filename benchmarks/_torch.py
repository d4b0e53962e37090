"""PyTorch, set up to do the same work on the same device as JAX."""

import jax
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"

torch.set_flush_denormal(True)  # Adam's moments for pruned weights decay into denormals
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # JAX's defaults
torch.backends.cudnn.benchmark = True


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
