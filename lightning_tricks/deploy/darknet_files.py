"""Darknet's `.weights` format: a header, and then each convolution's numbers in float32."""

import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.layers.darknet import ConvBlock
from lightning_tricks.layers.yolo_head import CLASSES
from lightning_tricks.networks import Darknet
from lightning_tricks.storage.files import replacing, write_text

NORM_ORDER = "norm.bias", "norm.weight", "norm.running_mean", "norm.running_var"


def load_darknet(
    cfg: str | Path, weights: str | Path | None = None, backbone_only: bool = False
) -> Darknet:
    """Return the network of a `.cfg` with its `.weights`, in evaluation mode.

    Args:
        cfg: The architecture.
        weights: A file of exactly that size; without one the weights are random.
        backbone_only: Accept a file with only the first layers, such as `darknet53.conv.74`.
    """
    state = {}
    if weights is not None:
        # A file of the wrong size is refused before the network takes memory.
        with torch.device("meta"):
            outline = Darknet(cfg)
        state = read_darknet_weights(outline, Path(weights).expanduser(), backbone_only)
    network = Darknet(cfg)
    network.load_state_dict(state, strict=False)
    return network.eval()


def save_darknet(
    network: Darknet, weights: str | Path, cfg: str | Path | None = None, resize: str | None = None
) -> None:
    """Write a network's `.weights` and, on request, the `.cfg` that goes with them.

    Args:
        network: A network without a timm backbone.
        weights: The file for its numbers.
        cfg: The file for its architecture.
        resize: `letterbox` or `stretch`, which the `.cfg` records; by default the network's.
    """
    header, state = network.header.tolist(), network.state_dict()
    layout = _layout(network, network.num_classes)
    with replacing(Path(weights)) as temporary, temporary.open("wb") as file:
        file.write(struct.pack(_header_format(*header[:2]), *header))
        for name in layout:
            file.write(state[name].float().cpu().numpy().astype("<f4").tobytes())
    if cfg is not None:
        write_text(Path(cfg), network.cfg_text(resize))


def read_darknet_weights(
    network: Darknet, path: Path, backbone_only: bool = False, any_classes: bool = False
) -> dict[str, Tensor]:
    """Return a file's tensors under the names that they have in `network`.

    With `any_classes`, the file's size decides how many classes its heads have.
    """
    with path.open("rb") as file:
        start = file.read(20).ljust(20)
    header_format = _header_format(*struct.unpack("<2i", start[:8]))
    offset, size = struct.calcsize(header_format), path.stat().st_size

    def expected_size(classes: int) -> int:
        return offset + 4 * sum(shape.numel() for shape in _layout(network, classes).values())

    classes = network.num_classes
    extra, rest = divmod(size - expected_size(0), expected_size(1) - expected_size(0))
    if any_classes and extra > 0 and rest == 0:
        classes = extra
    layout = _layout(network, classes)
    ends = offset + 4 * np.cumsum([shape.numel() for shape in layout.values()])
    whole_layers = {
        end for end, name in zip(ends, layout, strict=True) if name.endswith("conv.weight")
    }
    if size != ends[-1] and not (backbone_only and size in whole_layers):
        cause = "It is cut short, or belongs to another network."
        if size in whole_layers:
            cause = "If it is meant to hold only the first layers, set backbone_only."
        raise ValueError(f"{path} has {size:,} bytes, but the network needs {ends[-1]:,}. {cause}")

    values = torch.from_numpy(np.fromfile(path, "<f4", offset=offset))
    state = {"header": torch.tensor(struct.unpack_from(header_format, start))}
    for (name, shape), end in zip(layout.items(), (ends - offset) // 4, strict=True):
        if end <= len(values):
            state[name] = values[end - shape.numel() : end].view(shape)
            if name.endswith("running_var") and (state[name] < 0).any():
                raise ValueError(f"{path} belongs to another network: {name} would be negative.")
    return state


def _header_format(major: int, minor: int) -> str:
    """Three version numbers, and a count of images that became 64 bits wide in 0.2."""
    return "<3iq" if 10 * major + minor >= 2 and max(major, minor) < 1000 else "<4i"


def _layout(network: Darknet, classes: int) -> dict[str, torch.Size]:
    """Return the names and shapes of the tensors in the order of the file."""
    if getattr(network, "backbone", None) is not None:
        raise ValueError("Darknet's files cannot hold a timm backbone.")
    layout, outputs = {}, network.output_blocks
    for index, block in enumerate(network.layers):
        if isinstance(block, ConvBlock):
            filters, *rest = block.conv.weight.shape
            if index in outputs:
                filters = filters // (CLASSES + network.num_classes) * (CLASSES + classes)
            for name in ("conv.bias",) if block.norm is None else NORM_ORDER:
                layout[f"layers.{index}.{name}"] = torch.Size([filters])
            layout[f"layers.{index}.conv.weight"] = torch.Size([filters, *rest])
    return layout
