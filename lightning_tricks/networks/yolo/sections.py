"""Turning the sections of a `.cfg` into layers."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from lightning_tricks.layers.darknet import (
    ACTIVATIONS,
    ConvBlock,
    MaxPool,
    Product,
    Route,
    Shortcut,
)
from lightning_tricks.layers.yolo_head import CLASSES, YOLOHead
from lightning_tricks.networks.yolo.cfg import Section

MAX_PARAMETERS = 1_000_000_000
MAX_CHANNELS = 2**16
# Options that only Darknet's own training, suppression or display read.
IGNORED_OPTIONS = """
    assisted_excitation beta_nms burnin_update cbn clip cls_normalizer counters_per_class
    delta_normalizer dont_update dropblock dropblock_size_abs dropblock_size_rel focal_loss
    grad_centr iou_loss iou_normalizer iou_thresh iou_thresh_kind jitter label_smooth_eps
    learning_rate max max_delta nms_kind obj_normalizer objectness_smooth onlyforward random resize
    show_details stopbackward stream train_only_bn truth_thresh uc_normalizer wait_stream
    """
IGNORED = frozenset(IGNORED_OPTIONS.split())
# Options that change nothing at these values.
NEUTRAL = {"scale": "1", "alpha": "1", "beta": "1", "weights_type": "none"} | dict.fromkeys(
    ("antialiasing", "binary", "xnor", "flipped", "coordconv", "maxpool_depth", "scale_wh"), "0"
)


@dataclass(frozen=True)
class Shape:
    channels: int
    stride: float  # 0 for a single position


Built = tuple[nn.Module, list[int], Shape]


class LayerBuilder:
    """Builds one layer after another, each by the method named after its section.

    Args:
        channels: Channels of the images.
        given: Maps that precede the first layer, and are numbered like layers.
        momentum: BatchNorm's.
    """

    KINDS = (
        *("convolutional", "maxpool", "avgpool", "upsample", "route", "shortcut"),
        *("scale_channels", "sam", "dropout", "yolo"),
    )

    def __init__(self, channels: int, given: list[Shape], momentum: float) -> None:
        self.shapes = dict(enumerate([Shape(channels, 1), *given], -1))
        self.momentum, self.parameters = momentum, 0

    @property
    def last(self) -> int:
        return len(self.shapes) - 2

    def build(self, section: Section) -> tuple[nn.Module, list[int]]:
        """Return a section's layer, and the numbers of the layers whose outputs it takes."""
        if section.kind not in self.KINDS:
            section.fail(f"is not supported. These are: {', '.join(self.KINDS)}")
        layer, sources, shape = getattr(self, section.kind)(section, self.shapes[self.last])
        for key, value in section.options.items():
            if key not in section.read | IGNORED and NEUTRAL.get(key) != value.removesuffix(".0"):
                section.fail("is not supported, and may change the result", key)
        if shape.channels > MAX_CHANNELS:
            section.fail(f"makes a map of more than {MAX_CHANNELS:,} channels")
        if 0 < shape.stride < 1:
            section.fail("makes a map that is larger than the image")
        self.shapes[self.last + 1] = shape
        return layer, sources

    def _activation(self, section: Section, default: str) -> nn.Module:
        if (name := section.text("activation", default)) not in ACTIVATIONS:
            section.fail(f"is not supported. These are: {', '.join(ACTIVATIONS)}", "activation")
        return ACTIVATIONS[name]()

    def _sources(self, section: Section, key: str, also: list[int]) -> list[int]:
        sources = [n if n >= 0 else self.last + 1 + n for n in section.integers(key)]
        if not all(-1 <= source <= self.last for source in sources):
            section.fail(f"must name earlier layers, and this is layer {self.last + 1}", key)
        if len({self.shapes[source].stride for source in sources + also}) > 1:
            section.fail("joins maps of different sizes", key)
        return also + sources

    def convolutional(self, section: Section, shape: Shape) -> Built:
        filters, size, stride, groups, dilation = (
            section.integer(key, 1) for key in ("filters", "size", "stride", "groups", "dilation")
        )
        padding = section.integer("padding", 0, low=0)
        padding = size // 2 if section.integer("pad", 0, low=0) else padding
        normalised = section.integer("batch_normalize", 0, low=0)
        if shape.channels % groups or filters % groups:
            section.fail(f"does not divide {shape.channels} inputs and {filters} filters", "groups")
        self.parameters += filters * shape.channels // groups * size**2
        if self.parameters > MAX_PARAMETERS:
            section.fail(f"takes the network past {MAX_PARAMETERS:,} parameters")
        conv = nn.Conv2d(
            shape.channels,
            filters,
            size,
            stride,
            padding * dilation,
            dilation,
            groups,
            not normalised,
        )
        norm = nn.BatchNorm2d(filters, momentum=self.momentum) if normalised else None
        block = ConvBlock(conv, norm, self._activation(section, "logistic"))
        return block, [self.last], Shape(filters, shape.stride * stride)

    def maxpool(self, section: Section, shape: Shape) -> Built:
        size = section.integer("size", stride := section.integer("stride", 1))
        layer = MaxPool(size, stride, section.integer("padding", size - 1, low=0))
        return layer, [self.last], replace(shape, stride=shape.stride * stride)

    def avgpool(self, section: Section, shape: Shape) -> Built:
        return nn.AdaptiveAvgPool2d(1), [self.last], replace(shape, stride=0)

    def upsample(self, section: Section, shape: Shape) -> Built:
        factor = section.integer("stride", 2, high=64)
        layer = nn.Upsample(scale_factor=factor)
        return layer, [self.last], replace(shape, stride=shape.stride / factor)

    def route(self, section: Section, shape: Shape) -> Built:
        sources, groups = self._sources(section, "layers", []), section.integer("groups", 1)
        widths = [self.shapes[source].channels for source in sources]
        if any(width % groups for width in widths):
            section.fail(f"does not divide {widths} channels", "groups")
        layer = Route(groups, section.integer("group_id", 0, 0, groups - 1))
        return layer, sources, replace(self.shapes[sources[0]], channels=sum(widths) // groups)

    def shortcut(self, section: Section, shape: Shape) -> Built:
        sources = self._sources(section, "from", [self.last])
        return Shortcut(self._activation(section, "linear")), sources, shape

    def scale_channels(self, section: Section, shape: Shape) -> Built:
        source, *more = self._sources(section, "from", [])
        scaled = self.shapes[source]
        if more or shape not in (scaled, replace(scaled, stride=0)):
            section.fail("must name one layer with the shape of the gates", "from")
        return Product(self._activation(section, "linear")), [self.last, source], scaled

    sam = scale_channels

    def dropout(self, section: Section, shape: Shape) -> Built:
        return nn.Dropout(section.number("probability", 0.2, high=1)), [self.last], shape

    def yolo(self, section: Section, shape: Shape) -> Built:
        count = section.integer("num", 1)
        # Darknet reads no further, so many files in use have spare anchors.
        anchors = section.numbers("anchors")[: 2 * count]
        if len(anchors) != 2 * count or min(anchors) <= 0:
            section.fail(f"must be num={count} pairs of positive numbers", "anchors")
        mask = head_mask(section)
        if not all(0 <= index < count for index in mask):
            section.fail(f"must pick from the first num={count} anchors", "mask")
        needed = len(mask) * (CLASSES + section.integer("classes", 20))
        if shape.channels != needed:
            section.fail(f"needs filters={needed} before it, not {shape.channels}", "classes")
        section.integer("new_coords", 0, 0, 1)
        threshold, reach = section.number("ignore_thresh", 0.5), section.number("scale_x_y", 1, 1)
        head = YOLOHead(torch.tensor(anchors).view(-1, 2), mask, threshold, reach)
        return head, [self.last], shape


def check_sections(sections: list[Section], channels: int, given: list[Shape]) -> None:
    """Raise what building the layers would raise, before any of them takes memory."""
    builder = LayerBuilder(channels, given, momentum=0)
    with torch.device("meta"):
        for section in sections:
            builder.build(section)


def head_mask(section: Section) -> list[int]:
    return section.integers("mask", ",".join(map(str, range(section.integer("num", 1)))))
