"""A first layer that decorrelates small patches (Jordan, arXiv 2404.00498)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: Added to each variance, so that a direction without signal does not become loud noise.
VARIANCE_FLOOR = 5e-4
MAX_FITTED_VALUES = 2**23


class PatchWhitening(nn.Module):
    """A fixed convolution that returns each patch's whitened principal components, and minus them.

    With both signs, an activation after it loses nothing. `Classifier` fits it before the first
    step. In a module of your own, call `fit` once: until then it returns the plain pixels.

    Args:
        in_channels: Channels of the images.
        size: Side of a patch. The output is `size - 1` pixels smaller than the image.
    """

    filters: Tensor
    is_fitted: Tensor

    def __init__(self, in_channels: int = 3, size: int = 2) -> None:
        super().__init__()
        self.size = size
        values = in_channels * size**2
        self.out_channels = 2 * values
        self.register_buffer("filters", self._with_both_signs(torch.eye(values)))
        self.register_buffer("is_fitted", torch.tensor(False))

    def _with_both_signs(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, -rows]).view(self.out_channels, -1, self.size, self.size)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        """Measure the patches of some normalised training images; a few hundred suffice."""
        count = max(1, MAX_FITTED_VALUES // (images[0].numel() * self.size**2))
        patches = F.unfold(images[:count].cpu().double(), self.size).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        scaled = directions / (variances + VARIANCE_FLOOR).sqrt()
        self.filters.copy_(self._with_both_signs(scaled.T))
        self.is_fitted.fill_(True)

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.filters)
