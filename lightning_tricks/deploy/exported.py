"""What a module offers for export."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn


@dataclass
class Exported:
    """What a module's optional `exported(data)` returns.

    Attributes:
        network: What an ONNX file computes.
        inputs: Examples of its arguments, by name.
        outputs: Names for its results; by default `output`, numbered if there are several.
        metadata: Facts that go into the file as JSON.
        weights: The module whose `state_dict` a safetensors file holds; by default `network`.
        writers: Further formats by suffix. One may write other files beside its path.
        refusals: For a suffix that cannot hold this module, the reason.
        context: Entered while a file is written.
        extend_onnx: Takes the checked `onnx.ModelProto`, and returns the one to write.
        forward_through: Given a function that runs the graph, returns a stand-in for the module's
            `forward`. With it, an int8 graph can be validated.
    """

    network: nn.Module
    inputs: Mapping[str, Tensor]
    outputs: Sequence[str] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    weights: nn.Module | None = None
    writers: dict[str, Callable[[Path], None]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    extend_onnx: Callable[[Any], Any] | None = None
    forward_through: Callable[[Callable[..., list[Tensor]]], Callable[..., Any]] | None = None
