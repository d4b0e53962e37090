"""`lottery export`."""

from pathlib import Path
from typing import Literal

import tyro

from cocob_optax._trees import map_by_path
from lottery._placement import nested
from lottery._run_folder import RunFolder, load_level
from lottery._stores import Address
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
        weights: After the last step, to use the network; or as rewound, to train it again.
        out: A new file. By default trial_T-level_L-WEIGHTS.safetensors in the run folder.
    """
    run = RunFolder(folder)
    criterion = run.criterion()
    if level is None and (results := run.results("*" if trial is None else trial)):
        winner = criterion.smallest_match(results)
        trial, level = winner.trial, winner.level
    found = load_level(folder, level or 0, trial=trial or 0)
    name = f"trial_{found.trial}-level_{found.level}-{weights}.safetensors"
    out = (out or folder / name).expanduser()
    if out.exists():
        raise FileExistsError(f"{out} exists. Delete it, or give --out another name.")
    # From the host's arrays, which JAX has not rounded to 32 bits.
    host = run.arrays(Address(found.trial, found.level, "ticket"))
    prefix = "trained_" * (weights == "trained")
    params = nested(host[f"{prefix}params"])
    mask = map_by_path(lambda path, _: host["mask"].get(path), params)
    save_ticket(out, params, mask, nested(host[f"{prefix}state"]))
    left, size = share_text(found.remaining), out.stat().st_size
    print(f"Wrote level {found.level}, {left} left, to {out} ({size:,} bytes)")
    if prefix:
        # A ticket is judged at its early-stop step, which may have been better.
        final = [
            f"{name} {x:.4g}" for name, x in found.metrics.items() if name.startswith("final_")
        ]
        print("These are the weights after the last step.", *final, sep="\n  ")
