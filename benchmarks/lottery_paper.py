"""The lottery paper's experiments, as run for docs/lottery-experiments.md.

Each is a `lottery run` in its own folder, so repeating the script resumes it.
"""

from pathlib import Path

import tyro

from lottery.recipes._command import main as lottery

# Larger rounds than the paper's 20%, chosen to land on 21% of the weights and on 2%.
_LENET = "lenet --steps 20000 --rounds 10 --layer-fractions dense 0.325 output 0.1625"
_TRIALS = "--trials 3 --controls reinit random_mask --control-levels 4 8 10"
# A round removes as much as three of the paper's.
_CONV4 = (
    "conv4 --optimizer adam --learning-rate 1e-3 --width 0.25 --steps 2000 --eval-every 250 "
    "--rounds 5 --trials 2 --control-levels 2 4 5 "
    "--layer-fractions conv 0.271 dense 0.488 output 0.271"
)
RUNS = {
    "headline": "lenet --optimizer cocob --rounds 8",
    "adam": f"{_LENET} {_TRIALS} --optimizer adam --rounds 12",
    "cocob": f"{_LENET} {_TRIALS} --optimizer cocob",
    "cocob_plus": f"{_LENET} --rounds 12 --trials 3 --optimizer cocob_plus --controls",
    "one-shot": f"{_LENET} --optimizer adam --method one_shot --controls",
    "continued": f"{_LENET} --optimizer adam --method continue --controls",
    "conv4-reduced": _CONV4,
}


def main(
    runs: tuple[str, ...] = tuple(RUNS),
    mnist: str = "mnist",
    cifar10: str = "cifar10",
    out: Path = Path("runs"),
) -> None:
    for name in runs:
        data = mnist if RUNS[name].startswith("lenet") else cifar10
        lottery(["run", *RUNS[name].split(), "--data", data, "--out", str(out / name)])


if __name__ == "__main__":
    tyro.cli(main)
