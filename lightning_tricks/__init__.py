"""Training tricks for PyTorch Lightning. Importing this package alone loads nothing."""

from typing import TYPE_CHECKING

from lightning_tricks.core.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_tricks.experiments.ablate.study import ablate
    from lightning_tricks.experiments.compare.study import compare
    from lightning_tricks.inference.loading import load
    from lightning_tricks.runs.run import Run

__all__ = ["Run", "ablate", "compare", "load"]

__getattr__ = lazy_names(
    __name__,
    {
        "Run": "runs.run",
        "ablate": "experiments.ablate.study",
        "compare": "experiments.compare.study",
        "load": "inference.loading",
    },
)
