"""Pooling on MPS, whose backward pass aborts or errs in channels-last layout (pytorch 175190)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def poolable(features: Tensor) -> Tensor:
    """Return a map in a layout in which its device can pool it."""
    return features.contiguous() if features.is_mps else features


class SafePooling(TorchFunctionMode):
    """Applies `poolable` before each pooling, in other people's networks too."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and "_pool2d" in getattr(func, "__name__", ""):
            args = [poolable(args[0]), *args[1:]]
        return func(*args, **(kwargs or {}))
