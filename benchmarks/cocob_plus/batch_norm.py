"""Whether BatchNorm statistics gathered in training suit cocob_plus's averaged weights."""

import tyro
from _scores import SEEDS
from _tasks import Sources, resnet
from _trainer import Trainer
from compare import OURS


def main(cifar10: str = "cifar10") -> None:
    trainer = Trainer(resnet(Sources(cifar10=cifar10)))
    for seed in SEEDS:
        run, weights = trainer.run(OURS["cocob_plus"], None, seed)
        own = trainer.loss_with_own_statistics(weights, seed)
        print(f"seed {seed}: {run.losses[-1]:.4f} as trained, {own:.4f} with statistics renewed")


if __name__ == "__main__":
    tyro.cli(main)
