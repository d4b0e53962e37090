"""A run's table and its one-line verdict."""

from rich import box
from rich.table import Table
from rich.text import Text

from lottery._results import Result
from lottery.recipes._runs import Run, band, share_text


def results_table(run: Run) -> Table:
    measures = run.measures()
    if run.judged_by and run.judged_by not in measures:
        measures.insert(1, run.judged_by)
    trials = len({result.trial for result in run.results})
    title = run.name + ("" if run.finished else " (unfinished)")
    caption = "mean ± half the range over trials" if trials > 1 else None
    table = Table(
        title=Text(title),
        caption=caption,
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    for header in ("level", "weights left", "branch", *["trials"] * (trials > 1), *measures):
        table.add_column(
            Text(header.replace("_", "\n").replace("early\n", "early-").replace(" ", "\n")),
            justify="right",
        )
    branches = {branch: run.by_level(branch) for branch in run.branches}
    for level in sorted({result.level for result in run.results}):
        for branch, levels in branches.items():
            if results := levels.get(level):
                cells = [str(level), share_text(results[0].remaining), branch]
                cells += [str(len(results))] * (trials > 1) + [
                    _cell(results, name) for name in measures
                ]
                table.add_row(*cells, style=None if branch == "ticket" else "dim")
    return table


def verdict(run: Run) -> str:
    if run.judged_by is None:
        return "No validation metric was recorded, so no ticket is named."
    tickets = run.by_level("ticket")
    level = run.criterion.smallest_match(run.results).level
    dense = _cell(tickets[0], run.judged_by)
    shared = max(n for n, results in tickets.items() if len(results) == len(tickets[0]))
    limit = f" Judged to level {shared}, which every trial reached." * (shared < max(tickets))
    if level == 0:
        return f"No ticket matches the dense network's validation {run.metric} of {dense}.{limit}"
    return (
        f"Smallest ticket that matches the dense network: level {level}, with "
        f"{share_text(tickets[level][0].remaining)} of the weights (validation {run.metric} "
        f"{_cell(tickets[level], run.judged_by)} against {dense}).{limit}"
    )


def _cell(results: list[Result], measure: str) -> str:
    mean, low, high = band(results, measure)
    percent = measure.endswith("accuracy") and high <= 1
    form = ".2f" if percent else ".0f" if measure.endswith("step") else ".4g"
    scale = 100 if percent else 1
    spread = f"±{scale * (high - low) / 2:{form}}" if len(results) > 1 else ""
    return f"{scale * mean:{form}}{spread}{'%' if percent else ''}"
