"""The network that a Darknet `.cfg` describes."""

import math
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_tricks.layers.box_coding import BoundedBoxCoding, BoxCoding
from lightning_tricks.layers.darknet import ConvBlock, MaxPool
from lightning_tricks.layers.recorded import RecordedModule
from lightning_tricks.layers.yolo_head import CLASSES, OBJECTNESS, YOLOHead
from lightning_tricks.networks.yolo.cfg import MAX_CFG_BYTES, Section, format_cfg, parse_cfg
from lightning_tricks.networks.yolo.sections import LayerBuilder, Shape, check_sections, head_mask
from lightning_tricks.storage.files import read_text

# With even odds at the start, the first steps would do nothing but unlearn them.
OBJECT_PRIOR = 0.01
# The original Darknet writes 0.2.0 into its files, and the fork that made YOLOv4 this.
FORK_VERSION = [0, 2, 5]


class Darknet(RecordedModule):
    """Maps RGB images in [0, 1] to one map of logits for each `[yolo]` section.

    Args:
        cfg: A `.cfg` file, or its text. Checkpoints keep the text.
        num_classes: Resize the heads for so many classes; by default the file's.
        momentum: BatchNorm's. Darknet has 0.01, which is too slow for a short run.

    Attributes:
        layers: One for each section after `[net]`, numbered as Darknet does.
        stride: The number of which an image's sides must be multiples.
        image_size: The height and width in `[net]`.
        header: Version and images seen of the `.weights` file that was read.
    """

    header: Tensor

    def __init__(
        self, cfg: str | Path, num_classes: int | None = None, momentum: float = 0.1
    ) -> None:
        super().__init__()
        text, source = str(cfg), "cfg"
        if "\n" not in text:
            path = Path(cfg).expanduser()
            if path.stat().st_size > MAX_CFG_BYTES:
                raise ValueError(f"{path} is no .cfg file: it has over {MAX_CFG_BYTES:,} bytes.")
            text, source = read_text(path), str(path)
            self.init_args["cfg"] = text
        self._build(parse_cfg(text, source), num_classes, momentum)

    def _build(
        self,
        sections: list[Section],
        num_classes: int | None,
        momentum: float,
        given: list[Shape] | None = None,
    ) -> None:
        if num_classes is not None and num_classes < 1:
            raise ValueError(f"num_classes must be positive, not {num_classes}")
        self.sections, net, given = sections, sections[0], given or []
        self.channels = net.integer("channels", 3)
        self.image_size = net.integer("height", 416), net.integer("width", 416)
        for before, section in pairwise(sections):
            if section.kind == "yolo":
                if before.kind != "convolutional":
                    section.fail("must follow a [convolutional] section")
                if num_classes is not None:
                    section.set(classes=num_classes)
                    before.set(filters=len(head_mask(section)) * (CLASSES + num_classes))

        check_sections(sections[1:], self.channels, given)
        builder = LayerBuilder(self.channels, given, momentum)
        built = [builder.build(section) for section in sections[1:]]
        self.layers = nn.ModuleList(layer for layer, _ in built)
        self.sources = [sources for _, sources in built]
        if not self.heads:
            net.fail("is followed by no [yolo] section, so this is no detector")
        self.stride = int(max(shape.stride for shape in builder.shapes.values()))
        self.num_classes = self._agreed("classes", 20)
        self.box_coding = self._prepare_outputs(bounded=bool(self._agreed("new_coords", 0)))

        self._first = len(given)
        self._last_use = {
            s: i for i, sources in enumerate(self.sources, self._first) for s in sources
        }
        uses = Counter(source for sources in self.sources for source in sources)
        for index, (block, layer) in enumerate(pairwise(self.layers), self._first):
            if isinstance(layer, MaxPool) and isinstance(block, ConvBlock) and uses[index] == 1:
                layer.take_activation(block)
        self.register_buffer("header", torch.tensor([0, 2, 0, 0]))
        self.to(memory_format=torch.channels_last)

    def _agreed(self, key: str, default: int) -> int:
        first, *others = (section for section in self.sections if section.kind == "yolo")
        for section in others:
            if section.integer(key, default, 0) != first.integer(key, default, 0):
                section.fail(f"differs in {key} from the first [yolo] section", key)
        return first.integer(key, default, 0)

    def _prepare_outputs(self, bounded: bool) -> BoxCoding:
        for index, block in self.output_blocks.items():
            # With new_coords, Darknet applies the sigmoid here. We keep logits, for the loss.
            section, wanted = self.sections[index + 1], "logistic" if bounded else "linear"
            if section.text("activation", "logistic") != wanted or block.conv.bias is None:
                section.fail(f"must be {wanted}, without BatchNorm, before this head", "activation")
            block.activation = nn.Identity()
            biases = block.conv.bias.detach().zero_().view(-1, CLASSES + self.num_classes)
            biases[:, OBJECTNESS] = math.log(OBJECT_PRIOR)
            biases[:, CLASSES:] = -math.log(self.num_classes)
        return BoundedBoxCoding() if bounded else BoxCoding()

    @property
    def resize(self) -> Literal["letterbox", "stretch"]:
        """How the Darknet that wrote the weights fits an image to the network.

        The original letterboxes. The YOLOv4 fork stretches, unless `[net]` has `letter_box=1`.
        """
        from_fork = self.header[:3].tolist() == FORK_VERSION
        letterboxes = self.sections[0].integer("letter_box", int(not from_fork), low=0)
        return "letterbox" if letterboxes else "stretch"

    @property
    def heads(self) -> list[YOLOHead]:
        return [layer for layer in self.layers if isinstance(layer, YOLOHead)]

    @property
    def output_blocks(self) -> dict[int, Any]:
        """The convolution before each head, by its place in `layers`."""
        places = [i - 1 for i, layer in enumerate(self.layers) if isinstance(layer, YOLOHead)]
        return {place: self.layers[place] for place in places}

    def cfg_text(self, resize: str | None = None) -> str:
        """Return the `.cfg` of this network, with its present anchors, classes and resizing."""
        sections = [section for section in self.sections if section.kind == "yolo"]
        for section, head in zip(sections, self.heads, strict=True):
            section.set(anchors=[f"{value:.9g}" for value in head.anchors.flatten().tolist()])
        net = Section("net", dict(self.sections[0].options))
        net.set(letter_box=int((resize or self.resize) == "letterbox"))
        return format_cfg([net, *self.sections[1:]])

    def given_maps(self, images: Tensor) -> list[Tensor]:
        """Return the maps that precede the first layer."""
        return []

    def forward(self, images: Tensor) -> list[Tensor]:
        if images.shape[2] % self.stride or images.shape[3] % self.stride:
            raise ValueError(
                f"The sides of the images must be multiples of {self.stride}, not "
                f"{images.shape[2]} and {images.shape[3]}. Change the data's image_size."
            )
        images = images.contiguous(memory_format=torch.channels_last)
        outputs, maps = dict(enumerate([images, *self.given_maps(images)], -1)), []
        for index, (layer, sources) in enumerate(
            zip(self.layers, self.sources, strict=True), self._first
        ):
            outputs[index] = layer(*(outputs[source] for source in sources))
            if isinstance(layer, YOLOHead):
                maps.append(outputs[index])
            outputs = {i: x for i, x in outputs.items() if self._last_use.get(i, -1) > index}
        return maps
