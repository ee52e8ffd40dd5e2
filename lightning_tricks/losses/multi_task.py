"""Adding up the named terms of a loss."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_tricks.layers.recorded import RecordedModule


class WeightedSum(RecordedModule):
    """Σ weight · term, with a weight of 1 for each term that is not named."""

    def __init__(self, weights: dict[str, float] | None = None) -> None:
        super().__init__()
        self.weights = dict(weights or {})

    def forward(self, terms: Mapping[str, Tensor]) -> Tensor:
        if unknown := [name for name in self.weights if name not in terms]:
            raise ValueError(
                f"There are weights for {sorted(unknown)}, but the terms are {[*terms]}."
            )
        return torch.stack([self.weighted(name, term) for name, term in terms.items()]).sum()

    def weighted(self, name: str, term: Tensor) -> Tensor:
        return self.weights.get(name, 1.0) * term


class UncertaintyWeightedSum(WeightedSum):
    """Σ exp(−s) · term + s, which learns the weights of the named terms (arXiv 1705.07115).

    They start at the given values, and settle at the inverse of each term.
    """

    def __init__(self, weights: dict[str, float]) -> None:
        super().__init__(weights)
        starts = {name: -torch.tensor(float(weight)).log() for name, weight in weights.items()}
        self.log_variances = nn.ParameterDict(starts)

    def weighted(self, name: str, term: Tensor) -> Tensor:
        if name not in self.weights:
            return term
        return term * (-self.log_variances[name]).exp() + self.log_variances[name]
