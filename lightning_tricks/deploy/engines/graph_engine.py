"""The interface of the engines that run an ONNX graph on the CPU."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

Arrays = Sequence[np.ndarray]
Shapes = tuple[tuple[int, ...], ...]
# Each loaded form holds the weights again. A job has a usual batch and a last one.
KEPT_SHAPES = 4


class GraphEngine:
    """Runs a graph on tensors. It loads the graph on first use, so it can be copied and pickled.

    Args:
        content: A serialised ONNX model with a free batch size.
        dtype: The precision that its float products may have.
    """

    #: The package that it needs, and its name for users.
    name: str
    #: Whether it is faster when loaded for one shape alone.
    specialises = False

    def __init__(self, content: bytes, dtype: torch.dtype = torch.float32) -> None:
        self.content = content
        self.dtype = dtype
        self._loaded: dict[Shapes | None, Callable[[Arrays], Arrays]] = {}

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec(cls.name) is not None

    def load(self, shapes: Shapes | None) -> Callable[[Arrays], Arrays]:
        """Return a function from the graph's inputs to its outputs, for these shapes or for any."""
        raise NotImplementedError

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = [tensor.detach().contiguous().numpy() for tensor in inputs]
        shapes = tuple(array.shape for array in arrays) if self.specialises else None
        if shapes not in self._loaded and len(self._loaded) >= KEPT_SHAPES:
            shapes = None
        if shapes not in self._loaded:
            self._loaded[shapes] = self.load(shapes)
        return [torch.from_numpy(output) for output in self._loaded[shapes](arrays)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": {}}
