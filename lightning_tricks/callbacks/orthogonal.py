"""Orthogonal regularization (Brock et al., arXiv 1809.11096)."""

from torch import Tensor, nn

from lightning_tricks.callbacks.penalties import GradientPenalty
from lightning_tricks.core.names import Patterns
from lightning_tricks.losses.orthogonal import orthogonal_gradient


class OrthogonalRegularization(GradientPenalty):
    """Add the gradient of strength · ‖W Wᵀ ⊙ (1 − I)‖² once before each optimizer step.

    It covers the raw matrices and filters, except embeddings, with a row for each output unit.
    This is the true gradient. The authors' PyTorch code applies half of it, so its 1e-4 is a
    strength of 5e-5 here. List it before `GradientClipping` to have the sum clipped.

    Args:
        strength: The paper's β.
        part: Patterns for the submodules to cover; by default all. The paper covers `generator`.
        exclude: Patterns for submodules to leave out.
    """

    spared = nn.Embedding, nn.EmbeddingBag

    def __init__(
        self, strength: float = 1e-4, part: Patterns | None = None, exclude: Patterns = ()
    ) -> None:
        super().__init__(part, exclude)
        if not strength >= 0:
            raise ValueError(f"strength cannot be negative, but is {strength}")
        self.strength = strength

    def of_rows(self, rows: Tensor) -> Tensor:
        return orthogonal_gradient(rows).mul_(self.strength)
