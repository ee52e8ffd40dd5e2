"""The Kronecker-factored natural gradient (arXiv 1410.7455 and 1503.05671)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_factorable(layer: nn.Module) -> bool:
    """Tell whether a layer's output is one matrix times its input, or times patches of it."""
    if isinstance(layer, nn.Conv2d):
        plain = layer.groups == 1 and layer.padding_mode == "zeros"
        return plain and not isinstance(layer.padding, str)
    return isinstance(layer, nn.Linear)


def input_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return what the weight multiplies, a row for each sample and position, and 1 for a bias."""
    if isinstance(layer, nn.Conv2d):
        geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        inputs = F.unfold(inputs, *geometry).transpose(1, 2)  # type: ignore[arg-type]
    rows = inputs.flatten(0, -2)
    return rows if layer.bias is None else F.pad(rows, (0, 1), value=1)


def output_rows(layer: nn.Module, gradient: Tensor) -> Tensor:
    return (gradient.movedim(1, -1) if isinstance(layer, nn.Conv2d) else gradient).flatten(0, -2)


def second_moment(rows: Tensor) -> Tensor:
    return rows.T @ rows / len(rows)


def damped_inverse(factor: Tensor, damping: float) -> Tensor:
    """Return (factor + damping · I)⁻¹."""
    # On the host, because MPS has no float64.
    damped = factor.cpu().double() + damping * torch.eye(len(factor))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    return inverse.to(factor.dtype).to(factor.device)


def natural_gradient(gradient: Tensor, input_inverse: Tensor, output_inverse: Tensor) -> Tensor:
    """Return G⁻¹ ∇W A⁻¹, at the norm of ∇W as Povey et al. have it, so that rates carry over."""
    natural = output_inverse @ gradient @ input_inverse
    return natural * (gradient.norm() / natural.norm().clamp_min(1e-30))
