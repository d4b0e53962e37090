"""Fine-tunes distilgpt2 on the Penn Treebank with no learning rate, prunes it, and saves tickets.

uv run --with huggingface_hub --with tokenizers examples/distilgpt2/prune.py
"""

import resource
from pathlib import Path

import jax
import numpy as np
import optax
import tyro
from _gpt2 import GPT2, download, load
from rich.progress import track
lazy from tokenizers import Tokenizer

import cocob_optax
import lottery
from lottery.recipes import load_ptb

LENGTH, BATCH_SIZE = 64, 2


def fine_tune_and_prune(
    model: GPT2,
    params: dict,
    texts: tuple[np.ndarray, np.ndarray],
    optimizer: optax.GradientTransformation,
    steps: int,
    rounds: int,
    out: Path,
) -> list[float]:
    """Each round removes 40% of the matrices' weights, and trains on. Returns the perplexities."""
    size = BATCH_SIZE * (LENGTH + 1)
    train, held_out = (text[: len(text) // size * size].reshape(-1, LENGTH + 1) for text in texts)
    mask = lottery.full_mask(params)
    tx = lottery.masked(optimizer, mask)

    @jax.jit
    def loss(params: dict, rows: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: dict, opt_state: optax.OptState, rows: jax.Array) -> tuple:
        updates, opt_state = tx.update(jax.grad(loss)(params, rows), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def perplexity(params: dict) -> float:
        batches = held_out.reshape(-1, BATCH_SIZE, LENGTH + 1)
        return float(np.exp(np.mean([loss(params, rows) for rows in batches], dtype=float)))

    rng, perplexities = np.random.default_rng(0), []
    for level in range(rounds + 1):
        mask = lottery.prune(params, mask, 0.4) if level else mask
        params, opt_state = lottery.rewind(params, mask, tx)
        before = perplexity(params)
        for _ in track(range(steps), f"level {level}", transient=True):
            batch = rng.choice(train, BATCH_SIZE)
            params, opt_state = jax.block_until_ready(step(params, opt_state, batch))
        params = cocob_optax.eval_params(opt_state, params)
        del opt_state
        perplexities += [before, perplexity(params)]
        file = out / f"level_{level}.safetensors"
        lottery.save_ticket(file, params, mask)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # kilobytes on Linux
        print(
            f"level {level}: {lottery.summary(mask).remaining:.0%} left, perplexity {before:.1f} "
            f"before and {perplexities[-1]:.1f} after training, {file.stat().st_size / 1e6:.0f} MB "
            f"on disk, peak memory {peak:.1f} GB",
            flush=True,
        )
    return perplexities


def main(
    data: str = "ptb",
    model_folder: Path | None = None,
    steps: int = 60,
    rounds: int = 2,
    held_out_tokens: int = 2080,
    cocob_alpha: float | None = None,
    out: Path = Path("runs/distilgpt2"),
) -> None:
    """Fine-tune, prune and save.

    Args:
        data: The name ptb, or a folder of its three files.
        model_folder: A GPT-2 in Hugging Face's format. By default distilgpt2 is downloaded.
        steps: For each level.
        rounds: Of pruning.
        held_out_tokens: How much of the validation text to evaluate on.
        cocob_alpha: Train with cocob at this alpha, in place of cocob_plus.
        out: A new folder for the ticket files.
    """
    out.mkdir(parents=True)
    folder, corpus = model_folder or download(), load_ptb(data)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def tokens(words: np.ndarray) -> np.ndarray:
        text = " ".join(corpus.vocabulary[word] for word in words).replace(" <eos>", " .")
        return np.array(tokenizer.encode(text).ids, np.int32)

    texts = tokens(corpus.train), tokens(corpus.validation)[:held_out_tokens]
    optimizer = cocob_optax.cocob(alpha=cocob_alpha) if cocob_alpha else cocob_optax.cocob_plus()
    fine_tune_and_prune(*load(folder), texts, optimizer, steps, rounds, out)


if __name__ == "__main__":
    tyro.cli(main)
