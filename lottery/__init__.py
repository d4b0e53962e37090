"""Masks, pruning and the search for winning tickets (Frankle and Carbin, 2019), in any model."""

from lottery._find_tickets import find_tickets
from lottery._jobs import DivergedError, Job, Trained
from lottery._masked import MaskState, get_mask, masked, rewind
from lottery._masks import apply_mask, full_mask
from lottery._pruning import prune
from lottery._results import Level, Result, winning_ticket
from lottery._run_folder import load_level, load_results
from lottery._scores import random_scores, snip_scores, synflow_scores
from lottery._search import Progress
from lottery._summary import Summary, summary

__all__ = [
    "DivergedError",
    "Job",
    "Level",
    "MaskState",
    "Progress",
    "Result",
    "Summary",
    "Trained",
    "apply_mask",
    "find_tickets",
    "full_mask",
    "get_mask",
    "load_level",
    "load_results",
    "masked",
    "prune",
    "random_scores",
    "rewind",
    "snip_scores",
    "summary",
    "synflow_scores",
    "winning_ticket",
]
