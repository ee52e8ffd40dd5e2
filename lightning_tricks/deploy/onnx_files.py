"""Writing ONNX, and checking it against ONNX Runtime."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.core.signature import signature
from lightning_tricks.core.tf32 import without_tf32
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.deploy.folding import fold
from lightning_tricks.layers import BoxCoding
from lightning_tricks.layers.yolo_head import CLASSES, OBJECTNESS, Predictions
from lightning_tricks.networks import Darknet
from lightning_tricks.storage.files import replacing

TOLERANCE = 1e-3
#: Rows of example inputs: two to trace a free batch size, and one more to check it.
EXAMPLES = 3


class Decoded(nn.Module):
    """Returns every prediction's box in input pixels and its class scores, before suppression."""

    def __init__(self, network: Darknet, coding: BoxCoding | None = None) -> None:
        super().__init__()
        self.network, self.coding = network, coding or network.box_coding

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        found = Predictions.of(self.network(images), self.network.heads, images.shape[2:])
        scores = found.logits[..., OBJECTNESS:].sigmoid()
        return self.coding(found.logits, found.priors), scores[..., :1] * scores[
            ..., CLASSES - OBJECTNESS :
        ]


class Tempered(nn.Module):
    """Divides a classifier's logits by its temperature."""

    def __init__(self, network: nn.Module, temperature: float) -> None:
        super().__init__()
        self.network = network
        self.temperature = temperature

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images) / self.temperature


class ByKeyword(nn.Module):
    """Passes its arguments on to a network under their names."""

    def __init__(self, network: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.names = names

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(**dict(zip(self.names, inputs, strict=True)))


def _with_enough_rows(example: Tensor) -> Tensor:
    return example[torch.arange(max(EXAMPLES, len(example))) % len(example)]


def _takes_any_number(network: nn.Module) -> bool:
    first = next(iter(signature(network.forward).parameters.values()))
    return first.kind is first.VAR_POSITIONAL


def checked_graph(
    network: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str] = ()
) -> Any:
    """Return an `onnx.ModelProto` with a free batch size, unless ONNX Runtime disagrees with it."""
    folded = fold(network).cpu().float().to(memory_format=torch.contiguous_format)
    examples = tuple(_with_enough_rows(example.cpu()) for example in inputs.values())
    device = next(network.parameters()).device
    with torch.no_grad(), preserved_buffers_and_modes(network), without_tf32():
        results = tree_leaves(network.eval()(*(example.to(device) for example in examples)))
    expected = [result for result in results if isinstance(result, Tensor)]
    if not outputs:
        numbered = [f"output_{index}" for index in range(len(expected))]
        outputs = numbered if len(expected) > 1 else ["output"]
    free_batch: Any = [{0: torch.export.Dim("batch")}] * len(examples)
    if _takes_any_number(network):
        free_batch = [tuple(free_batch)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            folded,
            tuple(example[:2].contiguous() for example in examples),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=free_batch,
            dynamo=True,
            verbose=False,
        )
    assert program
    # The exporter notes, on each node, the files and lines of this machine that made it.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    model = program.model_proto

    feed = {name: example.numpy() for name, example in zip(inputs, examples, strict=True)}
    for name, ours, theirs in zip(
        outputs, expected, onnx_session(model.SerializeToString()).run(None, feed), strict=True
    ):
        ours = ours.cpu().float()
        error = (ours - torch.from_numpy(theirs).float()).norm() / ours.norm().clamp_min(1e-9)
        if not error <= TOLERANCE:
            raise ValueError(
                f"ONNX Runtime's {name} are off by {error:.2g}, so nothing is written."
            )
    return model


def save_onnx(
    network: nn.Module,
    path: str | Path,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str] = (),
    metadata: Mapping[str, str] | None = None,
    extend: Callable[[Any], Any] | None = None,
) -> None:
    """Write a folded network with a free batch size, unless ONNX Runtime gives other results.

    Args:
        network: Any module. It is left as it is.
        path: The file.
        inputs: Its arguments by name, with any number of rows.
        outputs: Names for its results; by default `output`, numbered if there are several.
        metadata: Text to store in the file.
        extend: Takes the checked `onnx.ModelProto`, and returns the one to write.
    """
    write_graph(checked_graph(network, inputs, outputs), path, metadata, extend)


def write_graph(
    model: Any,
    path: str | Path,
    metadata: Mapping[str, str] | None = None,
    extend: Callable[[Any], Any] | None = None,
) -> None:
    for key, value in (metadata or {}).items():
        model.metadata_props.add(key=key, value=value)
    if extend:
        model = extend(model)
    with replacing(Path(path)) as temporary:
        temporary.write_bytes(model.SerializeToString())
