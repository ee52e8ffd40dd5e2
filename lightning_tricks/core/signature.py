"""Signatures of users' code, whose annotations may name what only a type checker imports."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature. An annotation that cannot be evaluated is a `ForwardRef` in it."""
    if sys.version_info < (3, 14):  # For benchmarks.gpu_check: see target-version.
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def takes_batch_index(step: Callable[..., Any]) -> bool:
    """Tell whether a module's `training_step` or the like takes more than the batch."""
    return len(signature(step).parameters) > 1
