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
from lightning_tricks.data.detection.canvas import GREY, BoxAugmentation, Sample, letterbox
from lightning_tricks.layers.detections import Boxes

BoxBatch = tuple[Tensor, list[Boxes]]
STRIDE = 32


class BoxBatches(Dataset[tuple[Tensor, Boxes]]):
    """Letterboxed or, with an `augmentation`, randomly placed images, a batch at a time."""

    def __init__(
        self, split: BoxedImages, channels: int, size: Size, augmentation: BoxAugmentation | None
    ) -> None:
        self.split = split
        self.channels = channels
        self.size = size
        self.augmentation = augmentation
        self.zooms = (np.array(size) / split.sizes).min(1)
        # Darknet's resizing skips pixels when it shrinks much, so large photos are averaged first.
        self.reductions = 2 ** np.floor(np.log2(0.5 / self.zooms)).clip(0).astype(int)
        self.canvas = size
        if augmentation:
            # Where all images are wide, or all tall, the grey bands would only cost time.
            used = np.ceil((split.sizes * self.zooms[:, None]).max(0) / STRIDE - 1e-6) * STRIDE
            self.canvas = min(size[0], int(used[0])), min(size[1], int(used[1]))
        self.decoded: list[Tensor] | None = None

    def __len__(self) -> int:
        return len(self.split)

    @property
    def decoded_bytes(self) -> float:
        return self.channels * float((self.split.sizes.prod(1) / self.reductions**2).sum())

    def decode_all(self, keep: bool) -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = progress(pool.map(self._pixels, range(len(self))), "Reading images", len(self))
            self.decoded = [image for image in images if keep] or None

    def _pixels(self, index: int) -> Tensor:
        if self.decoded:
            return self.decoded[index]
        image = self.split.images[index]
        if self.split.images.ndim > 1:
            return to_tensor(Image.fromarray(image), self.channels, None)
        return read_reduced(str(image), self.channels, int(self.reductions[index]))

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
            self.augmentation.draw(self.sample(index), self.sample, canvas, self.size)
            if self.augmentation
            else letterbox(self.sample(index), canvas)
            for index, canvas in zip(indices, images, strict=True)
        ]
        return images, targets


def as_fetched(batch: BoxBatch) -> BoxBatch:
    return batch
