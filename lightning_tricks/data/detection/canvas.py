"""Drawing images and their boxes on the canvas that the network sees."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lightning_tricks.data.decoding import Size
from lightning_tricks.layers.boxes import clip_boxes, move_boxes, sizes
from lightning_tricks.layers.detections import Boxes

Resize = Literal["letterbox", "stretch"]
GREY = 0.5
# Less than this share of an object, or a side of fewer pixels, is too little to ask for.
MIN_VISIBLE, MIN_SIDE = 0.25, 2
# uint8 CHW pixels, which may have been reduced; boxes in original pixels; and the original size.
Sample = tuple[Tensor, Boxes, Size]


def _resized(pixels: Tensor, size: Size) -> Tensor:
    """Darknet's resizing, on which the published weights were trained."""
    return F.interpolate(pixels[None].float(), size, mode="bilinear", align_corners=True)[0]


def _whole(size: Size) -> Tensor:
    return torch.tensor([0.0, 0.0, size[1], size[0]])


def zooms(originals: NDArray, size: Size, resize: Resize) -> NDArray[np.float64]:
    """Return the factors on height and width that fit images of some sizes to `size`."""
    factors = np.array(size) / originals
    if resize == "stretch":
        return factors
    return factors.min(1, keepdims=True).repeat(2, 1)


def fit_whole(sample: Sample, canvas: Tensor, resize: Resize) -> Boxes:
    """Stretch the whole image over a grey canvas or centre it there, as the two Darknets do.

    The target also gets the `frame` that the image fills, and the `original` one.
    """
    pixels, target, (height, width) = sample
    rows, columns = canvas.shape[1:]
    if resize == "stretch":
        size = rows, columns
    elif columns * height < rows * width:
        size = max(1, height * columns // width), columns
    else:
        size = rows, max(1, width * rows // height)
    top, left = (rows - size[0]) // 2, (columns - size[1]) // 2
    torch.div(_resized(pixels, size), 255, out=canvas[:, top:, left:][:, : size[0], : size[1]])
    frame, original = _whole(size) + torch.tensor([left, top] * 2), _whole((height, width))
    boxes = move_boxes(target["boxes"], original, frame)
    return target | {"boxes": boxes, "frame": frame, "original": original}


def _uniform(low: float = 0.0, high: float = 1.0) -> float:
    return low + (high - low) * float(torch.rand(()))


def _factor(limit: float) -> float:
    return limit ** _uniform(-1, 1)


@dataclass(frozen=True)
class BoxAugmentation:
    """Random changes to a training image, which its boxes follow.

    The image is scaled and put at a random place, so that it is cropped where it sticks out.

    Args:
        scale: Largest factor by which the image grows or shrinks.
        aspect: Largest factor on its width over its height.
        flip: Mirror half of the images from left to right.
        flip_vertical: Turn half of them upside down.
        hue: Largest turn of the hue, as a share of the circle.
        saturation: Largest factor on the saturation.
        exposure: Largest factor on the brightness.
        mosaic: Share of the canvases that show parts of four images.
    """

    scale: float = 1.3
    aspect: float = 1.1
    flip: bool = True
    flip_vertical: bool = False
    hue: float = 0.02
    saturation: float = 1.3
    exposure: float = 1.3
    mosaic: float = 0.0

    def __post_init__(self) -> None:
        factors = self.scale, self.aspect, self.saturation, self.exposure
        if not (all(1 <= factor <= 8 for factor in factors) and 0 <= self.mosaic <= 1):
            raise ValueError(
                "scale, aspect, saturation and exposure are factors from 1, which changes nothing, "
                f"to 8, and mosaic is a share from 0 to 1: {self}"
            )

    def draw(
        self, sample: Sample, other: Callable[[], Sample], canvas: Tensor, fit: Size, resize: Resize
    ) -> Boxes:
        """Draw a sample, or a mosaic with three others, around the scale that fits it in `fit`."""
        rows, columns = canvas.shape[1:]
        if _uniform() >= self.mosaic:
            return self._place(sample, canvas, fit, resize)
        y, x = round(rows * _uniform(0.25, 0.75)), round(columns * _uniform(0.25, 0.75))
        parts: list[Boxes] = []
        for top, bottom in (0, y), (y, rows):
            for left, right in (0, x), (x, columns):
                window = canvas[:, top:bottom, left:right]
                part = self._place(other() if parts else sample, window, fit, resize)
                parts.append(part | {"boxes": part["boxes"] + torch.tensor([left, top] * 2)})
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    def _place(self, sample: Sample, window: Tensor, fit: Size, resize: Resize) -> Boxes:
        pixels, target, original = sample
        zoom = zooms(np.array([original]), fit, resize)[0] * _factor(self.scale)
        stretch = math.sqrt(_factor(self.aspect))
        frame = torch.zeros(4)
        for axis, factor, flips in (
            (1, zoom[0] / stretch, self.flip_vertical),
            (2, zoom[1] * stretch, self.flip),
        ):
            room, have = window.shape[axis], pixels.shape[axis]
            length = max(1, round(original[axis - 1] * factor))
            shown = min(length, room)
            # Crop before resizing, on whole pixels of the source.
            kept = max(1, round(have * shown / length))
            first, offset = int(_uniform(0, have - kept + 1)), int(_uniform(0, room - shown + 1))
            first, offset = min(first, have - kept), min(offset, room - shown)
            pixels, window = pixels.narrow(axis, first, kept), window.narrow(axis, offset, shown)
            frame[2 - axis :: 2] = torch.tensor([offset, offset + shown])
            source = torch.tensor([first, first + kept]) * original[axis - 1] / have
            boxes = target["boxes"].clone()
            spans = (boxes[:, 2 - axis :: 2] - source[0]) * shown / source.diff()
            if flips and _uniform() < 0.5:
                pixels, spans = pixels.flip(axis), shown - spans.flip(1)
            boxes[:, 2 - axis :: 2] = spans + offset
            target = target | {"boxes": boxes}
        window.copy_(self._recolour(_resized(pixels, (window.shape[1], window.shape[2]))))

        clipped = clip_boxes(target["boxes"], frame)
        visible = sizes(clipped).prod(1) / sizes(target["boxes"]).prod(1)
        sliver = (visible < MIN_VISIBLE) | ((visible < 0.99) & (sizes(clipped) < MIN_SIDE).any(1))
        target = target | {"boxes": clipped, "difficult": target["difficult"] | sliver}
        return {key: values[visible > 0] for key, values in target.items()}

    def _recolour(self, pixels: Tensor) -> Tensor:
        """Turn colours about the grey axis and scale them, in one product. Returns 0 to 1."""
        mix = torch.ones(1, 1)
        if len(pixels) == 3:
            angle, grey = 2 * math.pi * _uniform(-self.hue, self.hue), torch.full((3, 3), 1 / 3)
            across = (torch.eye(3).roll(1, 0) - torch.eye(3).roll(1, 1)) / math.sqrt(3)
            turned = math.cos(angle) * (torch.eye(3) - grey) + math.sin(angle) * across
            mix = grey + _factor(self.saturation) * turned
        mixed = pixels.permute(1, 2, 0) @ (mix.T * (_factor(self.exposure) / 255))
        return mixed.clamp_(0, 1).permute(2, 0, 1)
