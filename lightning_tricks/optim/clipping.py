"""Gradient clipping in place. No function here waits for an accelerator.

Each takes parameters that have gradients, and returns the norm of those gradients before
clipping and the share that was clipped.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_tricks.core import shards

MIN_WEIGHT_NORM = 1e-3
MIN_GRADIENT_NORM = 1e-6
#: Gradients of about this size are still in a CPU's cache when their norms are known.
CACHED_BYTES = 2**23


def gradient_norms(parameters: Sequence[Tensor]) -> Tensor:
    """Return the norm of each parameter's gradient, in float32 or better."""
    return _norms(_gradients(parameters))


def clip_by_norm_(parameters: Sequence[Tensor], threshold: float) -> tuple[Tensor, Tensor]:
    """Scale all gradients alike so that their joint norm is at most `threshold`."""
    norm = gradient_norms(parameters).norm()
    gradients = [shards.local(gradient) for gradient in _gradients(parameters)]
    torch._foreach_mul_(gradients, (threshold / norm).clamp_(max=1))
    return norm, (norm > threshold).float()


def clip_per_parameter_(parameters: Sequence[Tensor], threshold: float) -> tuple[Tensor, Tensor]:
    """Scale each parameter's gradient so that its norm is at most `threshold`."""
    norms = gradient_norms(parameters)
    gradients = [shards.local(gradient) for gradient in _gradients(parameters)]
    torch._foreach_mul_(gradients, (threshold / norms).clamp_(max=1).unbind())
    return norms.norm(), (norms > threshold).float().mean()


def clip_by_value_(parameters: Sequence[Tensor], threshold: float) -> tuple[Tensor, Tensor]:
    """Clamp each element of each gradient to ±`threshold`."""
    norm = gradient_norms(parameters).norm()
    gradients = _gradients(parameters)
    clipped = torch.stack([shards.whole((g.abs() > threshold).sum()) for g in gradients]).sum()
    for gradient in gradients:
        shards.local(gradient).clamp_(-threshold, threshold)
    return norm, clipped / sum(gradient.numel() for gradient in gradients)


def clip_adaptively_(parameters: Sequence[Any], threshold: float) -> tuple[Tensor, Tensor]:
    """Limit each unit's gradient norm to `threshold` · max(‖weight‖, 1e-3) (arXiv 2102.06171).

    A unit is a row of a matrix or a filter of a convolution, and the whole of a vector.

    >>> weight = torch.tensor([[3.0, 4.0], [30.0, 40.0]], requires_grad=True)
    >>> weight.grad = torch.tensor([[6.0, 8.0], [0.1, 0.2]])
    >>> _ = clip_adaptively_([weight], 0.01)
    >>> weight.grad
    tensor([[0.0300, 0.0400],
            [0.1000, 0.2000]])
    """
    vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    with torch.no_grad():
        results = [_clip_rows_(group, threshold) for group in _cached_groups(matrices)]
        if vectors:
            results.append(_clip_vectors_(vectors, threshold))
    norms = torch.cat([norms for norms, _ in results])
    factors = torch.cat([factors for _, factors in results])
    return norms.norm(), (factors < 1).float().mean()


def _cached_groups(matrices: list[Tensor]) -> list[list[Tensor]]:
    """Split the work so that a CPU reads each gradient from memory once. A GPU takes it whole."""
    groups: list[list[Tensor]] = []
    size = 0
    for matrix in matrices:
        size += matrix.nbytes
        if not groups or (matrix.is_cpu and size > CACHED_BYTES):
            groups.append([])
            size = matrix.nbytes
        groups[-1].append(matrix)
    return groups


def _factors(weight_norms: Tensor, gradient_norms: Tensor, threshold: float) -> Tensor:
    limits = weight_norms.clamp_(min=MIN_WEIGHT_NORM).mul_(threshold)
    clipped = gradient_norms > limits
    return torch.where(clipped, limits.div_(gradient_norms.clamp(min=MIN_GRADIENT_NORM)), 1.0)


def _clip_vectors_(vectors: list[Any], threshold: float) -> tuple[Tensor, Tensor]:
    gradients = _gradients(vectors)
    norms = _norms(gradients)
    factors = _factors(_norms(vectors), norms, threshold)
    torch._foreach_mul_([shards.local(gradient) for gradient in gradients], factors.unbind())
    return norms, factors


def _clip_rows_(matrices: list[Any], threshold: float) -> tuple[Tensor, Tensor]:
    gradients = _gradients(matrices)
    weight_norms = _row_norms(matrices)
    norms = _row_norms([matrix.grad for matrix in matrices])
    factors = _factors(weight_norms, norms, threshold)
    # Looking makes a CPU wait for nothing, and may spare it the writing.
    if factors.is_cpu and factors.min() == 1:
        return norms, factors
    by_matrix = factors.split([len(matrix) for matrix in matrices])
    for matrix, gradient, factor in zip(matrices, gradients, by_matrix, strict=True):
        if matrix.grad.is_sparse:
            factor = factor[matrix.grad.indices()[0]]
        gradient.mul_(shards.replicated(factor.view(-1, *[1] * (gradient.ndim - 1)), gradient))
    return norms, factors


def _gradients(parameters: Sequence[Any]) -> list[Tensor]:
    """Return the gradients, or the stored values of sparse ones."""
    for parameter in parameters:
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]


def _row_norms(matrices: Sequence[Tensor]) -> Tensor:
    rows = [_norm(m.to_dense() if m.is_sparse else m, list(range(1, m.ndim))) for m in matrices]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    if any(tensor.itemsize > 4 or shards.is_sharded(tensor) for tensor in tensors):
        return torch.stack([_norm(tensor) for tensor in tensors])
    return torch.stack(torch._foreach_norm(list(tensors), dtype=torch.float32))


def _norm(tensor: Tensor, axes: list[int] | None = None) -> Tensor:
    dtype = torch.float32 if tensor.itemsize < 4 else None
    return shards.whole(torch.linalg.vector_norm(tensor, dim=axes, dtype=dtype))
