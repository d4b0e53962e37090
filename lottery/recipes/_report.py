"""`lottery report`."""

from pathlib import Path

import rich.console
import tyro

from lottery.recipes._runs import read_runs
from lottery.recipes._tables import results_table, verdict
lazy from lottery.recipes._plots import save_figures


def report(folders: tyro.conf.Positional[list[Path]], out: Path | None = None) -> None:
    """Print the table and draw the figures of one run, or of several side by side.

    Args:
        folders: Run folders, finished or not.
        out: A new or empty folder for the figures. By default they go in the run folder, or for
            several runs in the first one's comparison/.
    """
    if not folders:
        raise ValueError("Name a run folder: lottery report DIR.")
    runs = read_runs(folders)
    if out is None:
        out = folders[0] / "comparison" if len(folders) > 1 else folders[0]
    elif out.exists() and any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty. Give --out a new or empty folder.")
    console = rich.console.Console()
    for run in runs:
        table = results_table(run)
        # Rich would fit a narrow terminal by cutting the numbers short.
        needed = console.measure(table, options=console.options.update_width(1000)).maximum
        rich.console.Console(width=max(console.width, needed)).print(table)
        console.out(verdict(run), highlight=False)
    out.mkdir(parents=True, exist_ok=True)
    names = ", ".join(file.name for file in save_figures(runs, out))
    console.out(f"Figures in {out}: {names}", highlight=False)
