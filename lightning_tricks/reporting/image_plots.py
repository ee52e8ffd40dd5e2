"""Figures made of images."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.reporting.plots import literal

DPI, MIN_CELL, GAP = 100, 64, 2
MAX_GRID_PIXELS = 100_000_000


def plot_image_rows(
    images: NDArray[np.uint8], row_titles: Sequence[str] = (), column_titles: Sequence[str] = ()
) -> Figure:
    """Draw images shaped (rows, columns, channels, height, width), each pixel a sharp square."""
    rows, columns, channels, *size = images.shape
    zoom = -(-MIN_CELL // min(size))
    height, width = (side * zoom + GAP for side in size)
    if rows * height * columns * width > MAX_GRID_PIXELS:
        raise ValueError(f"A grid of {rows} x {columns} images is too large. Write single files.")
    cells = images[:, :, [0, 1, 2] if channels >= 3 else [0, 0, 0]].repeat(zoom, 3).repeat(zoom, 4)
    cells = np.pad(cells, [(0, 0)] * 3 + [(GAP // 2, GAP // 2)] * 2, constant_values=255)
    sheet = cells.transpose(0, 3, 1, 4, 2).reshape(rows * height, columns * width, 3)

    row_titles = [title[:24] for title in row_titles]
    left = 9 * max(map(len, row_titles)) + 12 if row_titles else 0
    total = left + columns * width, rows * height + (26 if column_titles else 0)
    figure = Figure((total[0] / DPI, total[1] / DPI), dpi=DPI)
    figure.figimage(sheet, xo=left, origin="upper")
    for index, title in enumerate(row_titles):
        x, y = (left - 6) / total[0], (rows - index - 0.5) * height / total[1]
        figure.text(x, y, literal(title), ha="right", va="center", fontsize=10)
    for index, title in enumerate(column_titles):
        x, y = (left + (index + 0.5) * width) / total[0], 1 - 14 / total[1]
        figure.text(x, y, literal(title), ha="center", va="center", fontsize=10)
    return figure


def plot_units(patches: Tensor, drops: Tensor, fields: Tensor, titles: Sequence[str]) -> Figure:
    """Draw a row for each unit: its patches in [0, 1], dark where it is blind, and its field."""
    shares = drops / drops.amax((2, 3), keepdim=True).clamp_min(1e-12)
    lit = patches.clamp(0, 1) * (0.3 + 0.7 * (2 * shares[:, :, None]).clamp_max(1))
    peaks = fields.amax((1, 2), keepdim=True).clamp_min(1e-12)
    cells = torch.cat([lit, (fields / peaks)[:, None, None].expand_as(lit[:, :1])], 1)
    return plot_image_rows(to_bytes(cells).numpy(), titles, [""] * lit.shape[1] + ["field"])
