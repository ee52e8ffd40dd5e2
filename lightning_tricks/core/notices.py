"""Telling the user something once in a run, without importing Lightning, which takes seconds."""

import sys
import warnings

from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_only


def tell(message: str) -> None:
    # Importing Lightning sets the rank, and gives its messages a handler.
    if hasattr(rank_zero_only, "rank"):
        rank_zero_info(message)
    else:
        print(message, file=sys.stderr)


def warn(message: str) -> None:
    if getattr(rank_zero_only, "rank", 0) == 0:
        warnings.warn(message, stacklevel=2)
