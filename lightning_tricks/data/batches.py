"""Datasets that hand out whole batches, from memory or from disk."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_tricks.data.batch_augmentation import (
    Padding,
    alternating_flip,
    random_crop,
    random_flip,
    random_shift,
)
from lightning_tricks.data.decoding import (
    Size,
    UnreadableImageError,
    check_readable,
    read_image,
    to_tensor,
)
from lightning_tricks.data.image_format import ImageFormat
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.levels import Levels
from lightning_tricks.data.report import UNREADABLE
from lightning_tricks.data.verifying import decode_each, readable_rows, unreadable_files

Batch = tuple[Tensor, Tensor]


class ImageReader:
    """Decodes the images of a split, one by one, to uint8 CHW tensors."""

    def __init__(
        self, split: LabelledImages, channels: int, size: Size | None, levels: Levels | None = None
    ) -> None:
        self.split = split
        self.channels = channels
        self.size = size
        self.levels = levels

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> Tensor:
        if self.split.is_encoded:
            return read_image(self.split.file(index), self.channels, self.size, self.levels)
        return to_tensor(Image.fromarray(self.split.images[index]), self.channels, self.size)

    def unreadable(self) -> dict[int, str]:
        """Return the error of each row that cannot be read, and keep no image."""
        if self.split.store:
            return decode_each(len(self), lambda row: check_readable(self.split.file(row)))
        return unreadable_files(self.split.images) if self.split.is_encoded else {}

    def read_all(self) -> tuple[Tensor, dict[int, str]]:
        """Return the images that can be read, and the error of each other row."""
        assert self.size is not None
        images = torch.empty(len(self), self.channels, *self.size, dtype=torch.uint8)
        pixels = images.numpy()

        def keep(row: int) -> None:
            pixels[row] = self[row].numpy()

        errors = decode_each(len(self), keep)
        if errors:
            # Close the gaps in place, since a copy would double the memory.
            for place, row in enumerate(readable_rows(len(self), errors)):
                pixels[place] = pixels[row]
        return images[: len(self) - len(errors)], errors


class ImageBatches(Dataset[Batch]):
    """Pairs of a uint8 image and its label, fetched a batch at a time."""

    def __init__(
        self,
        images: Tensor | ImageReader,
        labels: Tensor,
        transform: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        image = self.images[index]
        # The copy keeps a transform that works in place away from the stored image.
        return self.transform(image.clone()) if self.transform else image, self.labels[index]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        if isinstance(self.images, Tensor) and self.transform is None:
            rows = torch.tensor(indices)
            return self.images.index_select(0, rows), self.labels[rows]
        readable = self._readable(indices)
        images = [image for image, _ in readable]
        if len(shapes := {tuple(image.shape) for image in images}) > 1:
            raise ValueError(
                f"A batch holds images of different shapes, {sorted(shapes)[:2]}. "
                "Set image_size, or add a transform that crops or resizes."
            )
        return torch.stack(images), torch.stack([label for _, label in readable])

    def _readable(self, indices: Sequence[int]) -> list[Batch]:
        """Leave out a file that was not verified, or was damaged since."""
        pairs = []
        errors = []
        for index in indices:
            try:
                pairs.append(self[index])
            except UnreadableImageError as error:
                errors.append(error)
                warnings.warn(f"{UNREADABLE}: {error}", stacklevel=2)
        if not pairs:
            raise errors[0]
        return pairs


@dataclass(frozen=True)
class FinishBatch:
    """Augments and normalises a batch of bytes, on the device where it is.

    With `epoch`, which tells the current one, flips alternate. Else they are random.
    """

    format: ImageFormat
    shift: float = 0.0
    padding: Padding = "constant"
    flip: bool = False
    crop: float = 1.0
    epoch: Callable[[], int] | None = None
    _statistics: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def __call__(self, batch: Batch) -> Batch:
        images, labels = batch
        if self.flip and self.epoch:
            images = alternating_flip(images, self.epoch())
        if pixels := round(self.shift * min(images.shape[-2:])):
            images = random_shift(images, pixels, self.padding)
        if self.flip and not self.epoch:
            images = random_flip(images)
        mean, scale = self._mean_and_scale(images)
        images = images.to(torch.float32, memory_format=torch.contiguous_format)
        if self.crop < 1:
            images = random_crop(images, self.crop)
        return images.sub_(mean).mul_(scale), labels.float() if labels.ndim == 2 else labels

    def _mean_and_scale(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Send them to a device once only, since the host waits for each such copy."""
        white = 1 if images.is_floating_point() else 255
        key = images.device, white
        if key not in self._statistics:
            values = torch.tensor([self.format.mean, self.format.std]) * white
            mean, std = values.to(images.device)[..., None, None]
            self._statistics[key] = mean, 1 / std
        return self._statistics[key]

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker must not be sent tensors of the device, or the Trainer behind `epoch`.
        return type(self), (self.format, self.shift, self.padding, self.flip, self.crop)
