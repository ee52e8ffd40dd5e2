"""Datasets that hand out whole batches, from memory or from disk."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_tricks.core.progress import progress
from lightning_tricks.data.batch_augmentation import Padding, random_flip, random_shift
from lightning_tricks.data.decoding import Size, UnreadableImageError, read_image, to_tensor
from lightning_tricks.data.image_format import ImageFormat
from lightning_tricks.data.labelled import LabelledImages

Batch = tuple[Tensor, Tensor]
CHUNK = 64


class ImageReader:
    """Decodes the images of a split, one by one, to uint8 CHW tensors."""

    def __init__(self, split: LabelledImages, channels: int, size: Size | None) -> None:
        self.split, self.channels, self.size = split, channels, size

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> Tensor:
        image = self.split.images[index]
        if self.split.on_disk:
            return read_image(str(image), self.channels, self.size)
        return to_tensor(Image.fromarray(image), self.channels, self.size)

    def read_all(self, into: Tensor | None = None) -> None:
        """Decode every image, keeping them if there is a place. Name all that are unreadable."""

        def failures(start: int) -> Iterator[str]:
            for index in range(start, min(start + CHUNK, len(self))):
                try:
                    image = self[index]
                except UnreadableImageError as error:
                    yield str(error)
                else:
                    if into is not None:
                        into.numpy()[index] = image.numpy()

        starts = range(0, len(self), CHUNK)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = pool.map(lambda start: list(failures(start)), starts)
            chunks = progress(results, "Reading images", len(starts))
            errors = [error for chunk in chunks for error in chunk]
        if errors:
            more = [f"and {len(errors) - 20} more"] if len(errors) > 20 else []
            lines = [f"Cannot read {len(errors)} image(s). Replace or remove them:", *errors[:20]]
            raise UnreadableImageError("\n  ".join(lines + more))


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
        rows = torch.tensor(indices)
        if isinstance(self.images, Tensor) and self.transform is None:
            return self.images.index_select(0, rows), self.labels[rows]
        images = [self[index][0] for index in indices]
        if len(shapes := {tuple(image.shape) for image in images}) > 1:
            raise ValueError(
                f"A batch holds images of different shapes, {sorted(shapes)[:2]}. "
                "Set image_size, or add a transform that crops or resizes."
            )
        return torch.stack(images), self.labels[rows]


@dataclass(frozen=True)
class FinishBatch:
    """Moves a batch to `device` while it is still bytes, then augments and normalises it."""

    format: ImageFormat
    device: torch.device
    shift: float = 0.0
    padding: Padding = "constant"
    flip: bool = False

    def __call__(self, batch: Batch) -> Batch:
        images, labels = batch
        images = images.to(self.device)
        if pixels := round(self.shift * min(images.shape[-2:])):
            images = random_shift(images, pixels, self.padding)
        if self.flip:
            images = random_flip(images)
        white = 1 if images.is_floating_point() else 255
        mean, std = torch.tensor([self.format.mean, self.format.std], device=self.device) * white
        images = images.to(torch.float32, memory_format=torch.contiguous_format)
        return images.sub_(mean[:, None, None]).mul_(1 / std[:, None, None]), labels
