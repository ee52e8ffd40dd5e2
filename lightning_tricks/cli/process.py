"""Settings of the whole process, which only our own command may touch."""

import ctypes
import importlib
import logging
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from lightning_tricks.cli.arguments import with_config_paths
from lightning_tricks.cli.config_texts import named_classes
from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES
from lightning_tricks.storage.trust import TRUST_VARIABLE, is_known, trusted_by_environment

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the kernel, to be faulted in again each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def prepare_process(trusted: Sequence[str] = ()) -> None:
    """Tune the allocator, note whom to trust, and silence what our users cannot act on."""
    if trusted:
        os.environ[TRUST_VARIABLE] = ",".join([os.environ.get(TRUST_VARIABLE, ""), *trusted])
    keep_freed_memory()
    # Data in memory needs no workers, and a resumed run is meant to find its folder in use.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    warnings.filterwarnings("ignore", ".*smaller than the logging interval")
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
    warnings.filterwarnings("ignore", ".*not supported by the model summary")
    warnings.filterwarnings("ignore", ".*callbacks used to create the checkpoint")
    warnings.filterwarnings("ignore", "Unable to serialize instance")
    # That is how the detector's hook is meant to run.
    warnings.filterwarnings("ignore", "You have overridden `on_before_batch_transfer` in `Light")
    # Lightning itself calls these deprecated functions.
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    warnings.filterwarnings("ignore", r"(?s).*(deprecated in v4|JsonargparseDeprecationWarning)")
    for package in LIGHTNING_PACKAGES:
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(_is_no_advertisement)


def users_names(args: Sequence[str]) -> list[str]:
    """Return what the user names or trusts, and make it importable from the current folder.

    The folder joins the path only then: it may be a stranger's run, with any `.py` file in it.
    """
    names = [*trusted_by_environment(), *named_classes(with_config_paths(args))]
    for name in names:
        steps = name.split(".")
        places = [Path(*steps[:depth]) for depth in range(1, len(steps) + 1)]
        is_here = any(Path(f"{place}.py").is_file() or any(place.glob("*.py")) for place in places)
        is_trusted_folder = len(steps) == 1 and Path(name).is_dir()
        if (
            (is_here or is_trusted_folder)
            and not is_known(name)
            and str(Path.cwd()) not in sys.path
        ):
            sys.path.insert(0, str(Path.cwd()))
            importlib.invalidate_caches()
    return names


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip:" not in record.getMessage()
