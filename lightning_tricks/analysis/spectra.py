"""The largest singular values of a network's weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_tricks.core.names import plain_name

RAW_WEIGHT_NAMES = (".weight", ".weight_orig", ".parametrizations.weight.original")


def layer_weights(network: nn.Module, parts: Iterable[nn.Module]) -> dict[str, Tensor]:
    """Return the raw matrices and filters within some parts, by the name of their layer."""
    inside = {parameter for part in parts for parameter in part.parameters()}
    weights: dict[str, Tensor] = {}
    for name, parameter in network.named_parameters():
        # Some gains are shaped (C, 1, 1, 1) to broadcast.
        is_gain = parameter.numel() == max(parameter.shape, default=1) and "weight" not in name
        if parameter in inside and parameter.ndim > 1 and not is_gain:
            suffix = next(filter(name.endswith, RAW_WEIGHT_NAMES), "")
            weights[plain_name(name.removesuffix(suffix))] = parameter
    return weights


def top_singular_values(weight: Tensor, count: int = 3) -> Tensor:
    """Return the largest singular values of a weight with one row for each output unit."""
    matrix = weight.detach().flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
    with torch.autocast(matrix.device.type, enabled=False):
        gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    if not gram.isfinite().all():
        return gram.new_full((min(count, len(gram)),), torch.nan)
    return torch.linalg.eigvalsh(gram).flip(0)[:count].clamp_min(0).sqrt()
