"""Pictures of detections."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.reporting.image_plots import plot_image_rows
from lightning_tricks.reporting.plots import plot_curves

COLOURS = [tuple(round(255 * part) for part in colormaps["tab10"](i)[:3]) for i in range(10)]
MAX_CURVES, COLUMNS, CELL = 20, 3, 384
Area = tuple[float, float, float, float]  # left, top, right, bottom


def draw_boxes(
    image: Image.Image, boxes: Mapping[str, Tensor], names: Sequence[str], colour: str | None = None
) -> Image.Image:
    """Draw boxes on a copy: with their classes and scores, or as thin lines of one `colour`."""
    image = image.convert("RGB")
    pen, unit = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    font = ImageFont.truetype(findfont("DejaVu Sans"), 7 + 4 * unit)
    # The best come first, and must lie on top.
    for index in reversed(range(len(boxes["labels"]))):
        box, label = boxes["boxes"][index].tolist(), int(boxes["labels"][index])
        fill = colour or COLOURS[label % len(COLOURS)]
        pen.rectangle(box, outline=fill, width=1 if colour else unit + 1)
    if colour:
        return image
    taken: list[Area] = []
    for index, label in enumerate(boxes["labels"].tolist()):
        score = f" {boxes['scores'][index]:.2f}" if "scores" in boxes else ""
        text = " ".join(names[label][:24].split()) + score
        size = pen.textlength(text, font), font.size + unit
        if area := free_area(boxes["boxes"][index].tolist(), size, image.size, taken):
            taken.append(area)
            pen.rectangle(area, fill=COLOURS[label % len(COLOURS)])
            pen.text(area[:2], text, "white", font, "la")
    return image


def free_area(
    box: Sequence[float], size: tuple[float, float], limits: tuple[int, int], taken: list[Area]
) -> Area | None:
    """Find room for a caption: at a box's top, or else lower along its left side."""
    width, height = size
    left = max(0, min(box[0], limits[0] - width))
    top = max(0, min(box[1], limits[1] - height))
    while top <= min(box[3], limits[1] - height):
        area = left, top, left + width, top + height
        covered = [other[3] for other in taken if _overlap(area, other)]
        if not covered:
            return area
        top = max(covered)
    return None


def _overlap(first: Area, second: Area) -> bool:
    return all(first[axis] < second[axis + 2] and second[axis] < first[axis + 2] for axis in (0, 1))


def plot_boxed_images(
    images: Sequence[Tensor] | Tensor,
    detections: Sequence[Boxes | None],
    truths: Sequence[Boxes],
    names: Sequence[str],
) -> Figure:
    """Draw images in [0, 1] with their true boxes, in white if there are also detections."""
    cells, (height, width) = [], images[0].shape[1:]
    zoom = max(1, CELL // max(height, width))
    for pixels, found, true in zip(images, detections, truths, strict=False):
        values = to_bytes(pixels).expand(3, -1, -1).permute(1, 2, 0)
        image = Image.fromarray(values.numpy()).resize((width * zoom, height * zoom))
        scale = pixels.new_tensor([width / pixels.shape[2], height / pixels.shape[1]] * 2) * zoom
        for boxes, colour in (
            [(true, "white"), (confident(found), None)] if found else [(true, None)]
        ):
            scaled = boxes | {"boxes": boxes["boxes"].view(-1, 4) * scale}
            image = draw_boxes(image, scaled, names, colour)
        cells.append(np.asarray(image).transpose(2, 0, 1))
    columns = min(COLUMNS, len(cells))
    cells += [np.full_like(cells[0], 255)] * (-len(cells) % columns)
    return plot_image_rows(np.stack(cells).reshape(-1, columns, *cells[0].shape))


def plot_precision_recall(curves: Mapping[str, Sequence[float]]) -> Figure:
    """Draw precisions at evenly spaced recalls: the mean, and the classes that do worst."""
    worst = sorted(curves, key=lambda name: sum(curves[name]))[:MAX_CURVES]
    recalls = np.linspace(0, 1, len(curves[worst[0]]))
    named = {f"{name[:24]} {np.mean(curves[name]):.2f}": (recalls, curves[name]) for name in worst}
    figure = plot_curves({"Precision at IoU 0.5": named}, "recall", (7.5, 4.8))
    (ax,) = figure.axes
    for line in ax.lines:
        line.set_marker("")
    mean = np.mean(list(curves.values()), 0)
    ax.plot(recalls, mean, "k--", label=f"all classes {mean.mean():.2f}")
    ax.set(xlim=(0, 1), ylim=(0, 1.02), xticks=np.linspace(0, 1, 6))
    ax.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_against_threshold(
    thresholds: Sequence[float], curves: Mapping[str, Sequence[float]]
) -> Figure:
    named = {name: (thresholds, values) for name, values in curves.items()}
    figure = plot_curves({"": named}, "lowest score that is kept", (7.5, 4.2))
    figure.axes[0].set(xlim=(0, 1), ylim=(0, 1.02), xticks=np.linspace(0, 1, 11))
    return figure
