"""The `lottery` command: picks a subcommand, and turns errors into messages."""

import logging
import sys
from collections.abc import Sequence

lazy import tyro

lazy from lottery.recipes._export import export
lazy from lottery.recipes._report import report
lazy from lottery.recipes._run import run

_EXTRA = {"filelock", "flax", "matplotlib", "orbax", "pooch", "rich", "sklearn", "tyro"}


def main(args: Sequence[str] | None = None) -> None:
    # Orbax logs a traceback for each error that it raises, and we report those ourselves.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"run": run, "report": report, "export": export},
            prog="lottery",
            description="Find winning lottery tickets, report on them and export them.",
            args=args,
        )
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        sys.exit(
            f"lottery: the command needs {error.name}. Install cocob-optax with its recipes "
            'extra: pip install ".[recipes]" in a checkout.'
        )
    except (ValueError, OSError) as error:
        sys.exit(f"lottery: {error}")
    except KeyboardInterrupt:
        print("lottery: interrupted. The same command resumes a run.", file=sys.stderr)
        sys.exit(130)
