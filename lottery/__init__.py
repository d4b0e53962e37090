"""Masks, pruning and the search for winning tickets (Frankle and Carbin, 2019), in any model."""

from lottery._find_tickets import find_tickets
from lottery._jobs import DivergedError, Job, Trained
from lottery._masked import MaskState, get_mask, masked
from lottery._masks import apply_mask, full_mask
from lottery._pruning import prune
from lottery._results import Level, Result, winning_ticket
from lottery._rewind import rewind
from lottery._run_folder import load_level, load_results
from lottery._scores import random_scores, snip_scores, synflow_scores
from lottery._search import Progress
from lottery._shrink import Shrunk, shrink
from lottery._structures import Blocks, NOfM, Slices, Units
from lottery._summary import Summary, summary
from lottery._ticket_file import load_ticket, load_ticket_state, save_ticket

__all__ = [
    "Blocks",
    "DivergedError",
    "Job",
    "Level",
    "MaskState",
    "NOfM",
    "Progress",
    "Result",
    "Shrunk",
    "Slices",
    "Summary",
    "Trained",
    "Units",
    "apply_mask",
    "find_tickets",
    "full_mask",
    "get_mask",
    "load_level",
    "load_results",
    "load_ticket",
    "load_ticket_state",
    "masked",
    "prune",
    "random_scores",
    "rewind",
    "save_ticket",
    "shrink",
    "snip_scores",
    "summary",
    "synflow_scores",
    "winning_ticket",
]
