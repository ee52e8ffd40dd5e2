"""The dataset that hands out batches of canvases."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.data.decoding import Held, Size, UnreadableImageError, read_reduced, to_tensor
from lightning_tricks.data.detection.boxed import BoxedImages
from lightning_tricks.data.detection.canvas import (
    GREY,
    BoxAugmentation,
    Resize,
    Sample,
    fit_whole,
    zooms,
)
from lightning_tricks.data.levels import Levels
from lightning_tricks.data.report import UNREADABLE
from lightning_tricks.data.verifying import decode_each
from lightning_tricks.layers.detections import Boxes

BoxBatch = tuple[Tensor, list[Boxes]]
Packed = tuple[Tensor, list[dict[str, NDArray]]]
STRIDE = 32


@dataclass(frozen=True)
class View:
    """How images are shown to the network."""

    channels: int
    size: Size
    resize: Resize
    levels: Levels | None


class BoxBatches(Dataset[tuple[Tensor, Boxes]]):
    """Whole or, with an `augmentation`, randomly placed images, a batch at a time."""

    def __init__(
        self, split: BoxedImages, view: View, augmentation: BoxAugmentation | None
    ) -> None:
        self.split = split
        self.view = view
        self.augmentation = augmentation
        self.zooms = zooms(split.sizes, view.size, view.resize)
        # Darknet's resizing skips pixels when it shrinks much, so large photos are averaged first.
        self.reductions = 2 ** np.floor(np.log2(0.5 / self.zooms.max(1))).clip(0).astype(int)
        self.canvas = view.size
        if augmentation:
            # Where all images are wide, or all tall, the grey bands would only cost time.
            used = np.ceil((split.sizes * self.zooms).max(0) / STRIDE - 1e-6) * STRIDE
            self.canvas = min(view.size[0], int(used[0])), min(view.size[1], int(used[1]))
        self._reduced_sizes = -(-split.sizes // self.reductions[:, None])
        lengths = view.channels * self._reduced_sizes.prod(1)
        self.decoded_bytes = int(lengths.sum())
        self._starts = lengths.cumsum() - lengths
        # One tensor for all images: a worker that is not forked gets a file descriptor for each.
        self._memory: Tensor | None = None

    def __len__(self) -> int:
        return len(self.split)

    @property
    def decoded(self) -> list[Tensor] | None:
        """The images, if they are in memory."""
        return None if self._memory is None else list(map(self._pixels, range(len(self))))

    def decode_all(self) -> dict[int, str]:
        """Keep the images in memory, and return the error of each unreadable one by its row."""
        # The threads are outside the Trainer's inference mode, and could not write to its tensors.
        with torch.inference_mode(False):
            memory = torch.empty(self.decoded_bytes, dtype=torch.uint8)
        errors = decode_each(
            len(self), lambda row: self._slot(memory, row).copy_(self._decode(row))
        )
        self._memory = memory
        return errors

    def keep(self, rows: NDArray[np.intp]) -> None:
        """Drop all other images."""
        self.split = self.split.select(rows)
        self.zooms = self.zooms[rows]
        self.reductions = self.reductions[rows]
        self._reduced_sizes = self._reduced_sizes[rows]
        self._starts = self._starts[rows]

    def _slot(self, memory: Tensor, index: int) -> Tensor:
        height, width = self._reduced_sizes[index].tolist()
        values = memory.narrow(0, int(self._starts[index]), height * width * self.view.channels)
        return values.view(height, width, -1).permute(2, 0, 1)

    def _decode(self, index: int) -> Tensor:
        image = self.split.images[index]
        factor = int(self.reductions[index])
        if self.split.images.ndim > 1:
            return to_tensor(Image.fromarray(image).reduce(factor), self.view.channels, None)
        source = image if isinstance(image, Held) else str(image)
        pixels = read_reduced(source, self.view.channels, factor, self.view.levels)
        if list(pixels.shape[1:]) != self._reduced_sizes[index].tolist():
            raise UnreadableImageError(f"{image}: its pixels do not have the size that it states")
        return pixels

    def _pixels(self, index: int) -> Tensor:
        return self._decode(index) if self._memory is None else self._slot(self._memory, index)

    def sample(self, index: int | None = None) -> Sample:
        """Return an image as it is stored; by default a random one."""
        index = int(torch.randint(len(self), ())) if index is None else index
        return (
            self._pixels(index),
            self.split.target(index),
            tuple(self.split.sizes[index].tolist()),
        )

    def __getitem__(self, index: int) -> tuple[Tensor, Boxes]:
        images, targets = self.__getitems__([index])
        return images[0], targets[0]

    def __getitems__(self, indices: Sequence[int]) -> BoxBatch:
        shape = len(indices), *self.canvas, self.view.channels
        images = torch.full(shape, GREY).permute(0, 3, 1, 2)
        targets: list[Boxes] = []
        for index in indices:
            canvas = images[len(targets)]
            try:
                targets.append(self._draw(index, canvas))
            except UnreadableImageError as error:
                # It was not verified, or was damaged since.
                if not targets and index == indices[-1]:
                    raise
                warnings.warn(f"{UNREADABLE}: {error}", stacklevel=2)
                canvas.fill_(GREY)
        return images[: len(targets)], targets

    def _draw(self, index: int, canvas: Tensor) -> Boxes:
        sample = self.sample(index)
        if self.augmentation is None:
            return fit_whole(sample, canvas, self.view.resize)
        return self.augmentation.draw(sample, self.sample, canvas, self.view.size, self.view.resize)


def pack(batch: BoxBatch, as_bytes: bool) -> Packed:
    """Make a batch cheap to send: each tensor would cost a file descriptor, and arrays do not."""
    images, targets = batch
    arrays = [{key: values.numpy() for key, values in target.items()} for target in targets]
    return to_bytes(images) if as_bytes else images, arrays


def unpack(packed: Packed) -> BoxBatch:
    """Undo `pack`. The boxes stay on the host, where checking them makes no device wait."""
    images, arrays = packed
    if images.dtype == torch.uint8:
        images = images.float().div_(255)
    targets = [{key: torch.from_numpy(values) for key, values in each.items()} for each in arrays]
    return images, targets
