"""The dataset that hands out batches of canvases."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_tricks.core.progress import progress
from lightning_tricks.data.decoding import Size, read_reduced, to_tensor
from lightning_tricks.data.detection.boxed import BoxedImages
from lightning_tricks.data.detection.canvas import (
    GREY,
    BoxAugmentation,
    Resize,
    Sample,
    fit_whole,
    zooms,
)
from lightning_tricks.layers.detections import Boxes

BoxBatch = tuple[Tensor, list[Boxes]]
STRIDE = 32


class BoxBatches(Dataset[tuple[Tensor, Boxes]]):
    """Whole or, with an `augmentation`, randomly placed images, a batch at a time."""

    def __init__(
        self,
        split: BoxedImages,
        channels: int,
        size: Size,
        resize: Resize,
        augmentation: BoxAugmentation | None,
    ) -> None:
        self.split = split
        self.channels = channels
        self.size = size
        self.resize = resize
        self.augmentation = augmentation
        self.zooms = zooms(split.sizes, size, resize)
        # Darknet's resizing skips pixels when it shrinks much, so large photos are averaged first.
        self.reductions = 2 ** np.floor(np.log2(0.5 / self.zooms.max(1))).clip(0).astype(int)
        self.canvas = size
        if augmentation:
            # Where all images are wide, or all tall, the grey bands would only cost time.
            used = np.ceil((split.sizes * self.zooms).max(0) / STRIDE - 1e-6) * STRIDE
            self.canvas = min(size[0], int(used[0])), min(size[1], int(used[1]))
        self._reduced_sizes = -(-split.sizes // self.reductions[:, None])
        self._starts = np.append(0, (channels * self._reduced_sizes.prod(1)).cumsum())
        # One tensor for all images: a worker that is not forked gets a file descriptor for each.
        self._memory: Tensor | None = None

    def __len__(self) -> int:
        return len(self.split)

    @property
    def decoded_bytes(self) -> int:
        return int(self._starts[-1])

    @property
    def decoded(self) -> list[Tensor] | None:
        """The images, if they are in memory."""
        return None if self._memory is None else list(map(self._pixels, range(len(self))))

    def decode_all(self, keep: bool) -> None:
        # The threads are outside the Trainer's inference mode, and could not write to its tensors.
        with torch.inference_mode(False):
            memory = torch.empty(self.decoded_bytes, dtype=torch.uint8) if keep else None

        def decode(index: int) -> None:
            pixels = self._decode(index)
            if memory is not None:
                self._slot(memory, index).copy_(pixels)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(progress(pool.map(decode, range(len(self))), "Reading images", len(self)))
        self._memory = memory

    def _slot(self, memory: Tensor, index: int) -> Tensor:
        values = memory[self._starts[index] : self._starts[index + 1]]
        return values.view(*self._reduced_sizes[index], self.channels).permute(2, 0, 1)

    def _decode(self, index: int) -> Tensor:
        image = self.split.images[index]
        if self.split.images.ndim == 1:
            return read_reduced(str(image), self.channels, int(self.reductions[index]))
        reduced = Image.fromarray(image).reduce(int(self.reductions[index]))
        return to_tensor(reduced, self.channels, None)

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
        images = torch.full((len(indices), *self.canvas, self.channels), GREY).permute(0, 3, 1, 2)
        targets = [
            self.augmentation.draw(self.sample(index), self.sample, canvas, self.size, self.resize)
            if self.augmentation
            else fit_whole(self.sample(index), canvas, self.resize)
            for index, canvas in zip(indices, images, strict=True)
        ]
        return images, targets


def as_fetched(batch: BoxBatch) -> BoxBatch:
    return batch
