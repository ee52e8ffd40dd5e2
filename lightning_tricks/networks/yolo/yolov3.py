"""YOLOv3, tiny and SPP, written as Darknet's sections."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from lightning_tricks.layers.yolo_head import CLASSES
from lightning_tricks.networks.yolo.backbone import TimmBackbone
from lightning_tricks.networks.yolo.cfg import Section, format_cfg, parse_cfg
from lightning_tricks.networks.yolo.darknet import Darknet
from lightning_tricks.networks.yolo.sections import Shape

ANCHORS = (
    *((10, 13), (16, 30), (33, 23)),
    *((30, 61), (62, 45), (59, 119)),
    *((116, 90), (156, 198), (373, 326)),
)
TINY_ANCHORS = (10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319)
DARKNET53 = (64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)


class Plan:
    """Collects sections. Each method returns the number of the layer that it added last."""

    def __init__(self, given: int, width: float, heads: list[dict[str, Any]]) -> None:
        self.sections = [Section("net").set(width=416, height=416, channels=3)]
        self.last, self.width, self.heads = given - 1, width, iter(heads)

    def add(self, kind: str, **options: Any) -> int:
        self.sections.append(Section(kind).set(**options))
        self.last += 1
        return self.last

    def conv(self, filters: int, size: int, stride: int = 1) -> int:
        shape = {"filters": max(1, round(filters * self.width)), "size": size, "stride": stride}
        return self.add("convolutional", batch_normalize=1, **shape, pad=1, activation="leaky")

    def head(self, filters: int) -> int:
        self.conv(filters, 3)
        options = next(self.heads)
        outputs = len(options["mask"]) * (CLASSES + options["classes"])
        self.add("convolutional", filters=outputs, size=1, stride=1, pad=1, activation="linear")
        return self.add("yolo", **options)

    def join(self, coarse: int, filters: int, fine: int) -> int:
        self.add("route", layers=coarse)
        self.conv(filters, 1)
        return self.add("route", layers=[self.add("upsample", stride=2), fine])

    def darknet53(self) -> list[int]:
        self.conv(32, 3)
        taps = []
        for filters, blocks in DARKNET53:
            self.conv(filters, 3, stride=2)
            for _ in range(blocks):
                self.conv(filters // 2, 1)
                self.conv(filters, 3)
                self.add("shortcut", **{"from": -3}, activation="linear")
            taps.append(self.last)
        return taps[2:]

    def tiny_backbone(self) -> list[int]:
        taps = []
        for filters in 16, 32, 64, 128, 256, 512:
            taps.append(self.conv(filters, 3))
            self.add("maxpool", size=2, stride=2 if filters < 512 else 1)
        return [taps[4], self.conv(1024, 3)]

    def tiny_neck(self, taps: list[int]) -> None:
        branch = self.conv(256, 1)
        self.head(512)
        self.join(branch, 128, taps[0])
        self.head(256)

    def neck(self, taps: list[int], pyramid: bool) -> None:
        branch = None
        for filters, tap in zip((512, 256, 128), reversed(taps), strict=True):
            if branch is not None:
                self.join(branch, filters, tap)
            for index in range(5):
                branch = self.conv(2 * filters, 3) if index % 2 else self.conv(filters, 1)
                if pyramid and (filters, index) == (512, 2):
                    self.pyramid_pooling(branch)
            self.head(2 * filters)

    def pyramid_pooling(self, source: int) -> int:
        pooled = [source]
        for size in 5, 9, 13:
            if self.last != source:
                self.add("route", layers=source)
            pooled.insert(0, self.add("maxpool", size=size, stride=1))
        self.add("route", layers=pooled)
        return self.conv(512, 1)


class YOLOv3(Darknet):
    """YOLOv3 with the layers of the authors' `.cfg` files, so that their `.weights` fit.

    Args:
        num_classes: Kinds of object.
        variant: Three heads on Darknet-53, the same with pyramid pooling, or two on a small net.
        backbone: Name of a timm model to carry the variant's neck and heads. On the command line,
            `auto` is a pretrained ResNet-18 or, with the task's `weights`, whatever those hold.
        pretrained: Download that model's weights.
        width: Factor on the number of filters.
        anchors: Widths and heights in input pixels, smallest first.
        masks: The anchors of each head, coarsest head first; by default equal shares.
        reach: Side of the square, in cells, in which a centre can lie; Darknet's `scale_x_y`.
        ignore_threshold: IoU with a true box above which a prediction is not called background.
        momentum: BatchNorm's. Darknet has 0.01, which is too slow for a short run.
    """

    def __init__(
        self,
        num_classes: int = 80,
        variant: Literal["full", "tiny", "spp"] = "full",
        backbone: str | None = None,
        pretrained: bool = True,
        width: float = 1.0,
        anchors: Sequence[Sequence[float]] | None = None,
        masks: Sequence[Sequence[int]] | None = None,
        reach: float = 1.0,
        ignore_threshold: float = 0.7,
        momentum: float = 0.1,
    ) -> None:
        nn.Module.__init__(self)
        if variant not in ("full", "tiny", "spp"):
            raise ValueError(f"variant must be full, tiny or spp, not {variant!r}")
        strides = (16, 32) if variant == "tiny" else (8, 16, 32)
        anchors = anchors or (TINY_ANCHORS if variant == "tiny" else ANCHORS)
        share, rest = divmod(len(anchors), len(strides))
        if (len(masks) != len(strides)) if masks else rest:
            raise ValueError(f"The anchors and masks must divide among {len(strides)} heads.")
        masks = (
            masks or [range(first, first + share) for first in range(0, len(anchors), share)][::-1]
        )
        common = {"anchors": [side for anchor in anchors for side in anchor], "num": len(anchors)}
        options = common | {"classes": num_classes, "ignore_thresh": ignore_threshold}
        options |= {"scale_x_y": reach} if reach != 1 else {}

        self.backbone = TimmBackbone(backbone, pretrained, strides) if backbone else None
        # A checkpoint holds those weights, and must not fetch them again.
        self.init_args["pretrained"] = False
        given = list(map(Shape, self.backbone.channels, strides)) if self.backbone else []
        plan = Plan(len(given), width, [{"mask": list(mask)} | options for mask in masks])
        if variant == "tiny":
            plan.tiny_neck(list(range(len(given))) or plan.tiny_backbone())
        else:
            plan.neck(list(range(len(given))) or plan.darknet53(), pyramid=variant == "spp")
        self._build(parse_cfg(format_cfg(plan.sections), "YOLOv3"), num_classes, momentum, given)

    def given_maps(self, images: Tensor) -> list[Tensor]:
        return self.backbone(images) if self.backbone else []
