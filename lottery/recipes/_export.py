"""`lottery export`."""

from pathlib import Path
from typing import Literal

import tyro

from lottery._run_folder import RunFolder, load_level
from lottery._ticket_file import save_ticket
from lottery.recipes._runs import share_text


def export(
    folder: tyro.conf.Positional[Path],
    level: int | None = None,
    trial: int | None = None,
    weights: Literal["trained", "initial"] = "trained",
    out: Path | None = None,
) -> None:
    """Write one level of a run as a ticket file.

    Args:
        folder: A run folder.
        level: By default the smallest ticket that matches the dense network.
        trial: By default the best one at that ticket, or with --level the first.
        weights: After training, to use the network; or as rewound, to train it again.
        out: A new file. By default trial_T-level_L-WEIGHTS.safetensors in the run folder.
    """
    if level is None:
        run = RunFolder(folder)
        criterion = run.criterion()
        winner = criterion.smallest_match(run.results("*" if trial is None else trial))
        trial, level = winner.trial, winner.level
    found = load_level(folder, level, trial=trial or 0)
    out = out or folder / f"trial_{found.trial}-level_{level}-{weights}.safetensors"
    if out.exists():
        raise FileExistsError(f"{out} exists. Delete it, or give --out another name.")
    if weights == "trained":
        save_ticket(out, found.trained_params, found.mask, found.trained_state)
    else:
        save_ticket(out, found.params, found.mask, found.state)
    size = out.stat().st_size
    print(f"Wrote level {level}, {share_text(found.remaining)} left, to {out} ({size:,} bytes)")
