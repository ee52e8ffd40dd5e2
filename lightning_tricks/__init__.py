"""Training tricks for PyTorch Lightning. Importing this package alone loads nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_tricks.experiments.ablate.study import ablate
    from lightning_tricks.experiments.compare.study import compare
    from lightning_tricks.inference.predictor import load
    from lightning_tricks.runs.run import Run

__all__ = ["Run", "ablate", "compare", "load"]

_HOMES = {
    "Run": "runs.run",
    "ablate": "experiments.ablate.study",
    "compare": "experiments.compare.study",
    "load": "inference.predictor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
