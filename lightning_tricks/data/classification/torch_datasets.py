"""Any map-style torch `Dataset` of images and labels."""

import threading
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision import transforms
from torchvision.transforms import v2

from lightning_tricks.core.preserve import preserved_rng, seed_generators
from lightning_tricks.core.progress import progress
from lightning_tricks.data.classification.held_labels import labelled_rows
from lightning_tricks.data.classification.label_cells import sorted_classes
from lightning_tricks.data.classification.options import LayoutOptions
from lightning_tricks.data.decoding import Held, UnreadableImageError
from lightning_tricks.data.identities import key_of
from lightning_tricks.data.labelled import ImageStore, LabelledImages
from lightning_tricks.data.report import UNREADABLE, Report

IMAGE_KEYS = "image", "img", "pixel_values"
LABEL_KEYS = "label", "labels", "target"
COMPARED_ITEMS = 16
# A dataset may read through one open file, which threads must not share.
_ONE_READER = threading.Lock()


class TorchStore(ImageStore):
    """Hands out a dataset's images as it made them, but for their normalisation."""

    def __init__(self, dataset: Any, options: LayoutOptions) -> None:
        self.dataset = dataset
        self.image_keys = IMAGE_KEYS if options.image_column is None else (options.image_column,)
        self.label_keys = options.label_columns[:1] or LABEL_KEYS
        found = [_normalisation(getattr(part, "transform", None)) for part in _parts(dataset)]
        if any(own != found[0] for own in found):
            raise ValueError(
                "The joined datasets are normalised differently. Take `Normalize` out of their "
                "transforms, and set ImageData's `mean` and `std`."
            )
        self.normalisation = found[0]

    def item(self, row: int) -> tuple[Image.Image, Any]:
        with _ONE_READER:
            item = self.dataset[row]
        if isinstance(item, Mapping):
            image = next((item[key] for key in self.image_keys if key in item), None)
            if image is None:
                raise ValueError(f"The items hold {list(item)}. Choose with `image_column`.")
            label = next((item[key] for key in self.label_keys if key in item), None)
        elif isinstance(item, tuple | list):
            image = item[0]
            label = item[1] if len(item) > 1 else None
        else:
            image = item
            label = None
        return self._as_image(image), label

    def held(self, name: str, row: int) -> Held:
        try:
            return Held(name, self.item(row)[0])
        except OSError as error:
            raise UnreadableImageError(f"{name}: {error}") from error

    def _as_image(self, image: Any) -> Image.Image:
        if isinstance(image, Image.Image):
            return image.copy()
        if not isinstance(image, Tensor | np.ndarray):
            raise ValueError(f"An item must begin with an image, not a {type(image).__name__}.")
        pixels = _channels_last(image)
        if pixels.dtype != np.uint8 and pixels.dtype != np.uint16:
            pixels = self._as_bytes(pixels.astype(np.float32))
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def _as_bytes(self, pixels: np.ndarray) -> np.ndarray:
        if self.normalisation:
            mean, std = self.normalisation
            pixels = pixels * np.array(std, np.float32) + np.array(mean, np.float32)
        low = pixels.min()
        high = pixels.max()
        # Resizing overshoots a little.
        if low >= -0.25 and high <= 1.25:
            return (pixels.clip(0, 1) * 255).round().astype(np.uint8)
        if low >= 0 and high <= 255 and (pixels == pixels.round()).all():
            return pixels.astype(np.uint8)
        raise ValueError(
            f"The dataset gives values from {low:.3g} to {high:.3g}. Let it return bytes or values "
            "from 0 to 1, and normalise with ImageData's `mean` and `std`, so that `predict` can "
            "treat new images alike."
        )


def _channels_last(image: Tensor | np.ndarray) -> np.ndarray:
    is_tensor = isinstance(image, Tensor)
    pixels = image.numpy(force=True) if isinstance(image, Tensor) else image
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim == 3:
        may_lead = pixels.shape[0] in (1, 3, 4)
        may_trail = pixels.shape[2] in (1, 3, 4)
        # Where both could be, tensors put channels first and arrays last.
        if may_lead and (is_tensor or not may_trail):
            return pixels.transpose(1, 2, 0)
        if may_trail:
            return pixels
    raise ValueError(f"An image must have 1, 3 or 4 channels, but is shaped {pixels.shape}.")


def _parts(dataset: Any) -> list[Any]:
    """Return the datasets within any subsets and concatenations."""
    if isinstance(dataset, ConcatDataset):
        return [part for inner in dataset.datasets for part in _parts(inner)]
    return _parts(dataset.dataset) if isinstance(dataset, Subset) else [dataset]


def _part_with(dataset: Any, row: int) -> Any:
    if isinstance(dataset, ConcatDataset):
        place = bisect_right(dataset.cumulative_sizes, row)
        start = dataset.cumulative_sizes[place - 1] if place else 0
        return _part_with(dataset.datasets[place], row - start)
    if isinstance(dataset, Subset):
        return _part_with(dataset.dataset, int(dataset.indices[row]) % len(dataset.dataset))  # type: ignore[arg-type]
    return dataset


def _classes(part: Any) -> list[str]:
    # A transform may number the labels anew.
    if getattr(part, "target_transform", None) is not None:
        return []
    return [str(name) for name in getattr(part, "classes", [])]


def _named_by_part(dataset: Any, labels: Mapping[int, Any], split: str) -> dict[int, str]:
    """Name each label by the classes of the dataset that it comes from."""
    classes = {id(part): _classes(part) for part in _parts(dataset)}
    named = {}
    for row, label in labels.items():
        own = classes[id(_part_with(dataset, row))]
        if not (isinstance(label, int | np.integer) and 0 <= label < len(own)):
            raise ValueError(
                f"The joined datasets have different classes, and the label of {split}[{row}] "
                "cannot be named by those of its own. Give all of them the same `classes`."
            )
        named[row] = own[label]
    return named


def _normalisation(transform: Any) -> tuple[list[float], list[float]] | None:
    """Return the mean and deviation of the `Normalize` in which a transform ends."""
    if isinstance(transform, transforms.Compose | v2.Compose):
        return next(filter(None, map(_normalisation, reversed(transform.transforms))), None)
    if isinstance(transform, transforms.Normalize | v2.Normalize):
        mean, std = (np.ravel(values).tolist() for values in (transform.mean, transform.std))
        return mean, std
    return None


def _seeded_item(store: TorchStore, row: int, seed: int) -> tuple[int, Any]:
    """Return an item's content key and label. A seed makes both repeat despite augmentation."""
    seed_generators(seed)
    image, label = store.item(row)
    return key_of(image.tobytes()), label


def read_torch_dataset(
    dataset: Any, split: str, names: Sequence[str], options: LayoutOptions, report: Report
) -> LabelledImages:
    """Pass over a dataset once, for its labels and the identity of each image."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ValueError(
            f"{type(dataset).__name__} cannot be split, since it has no length or no index. Give "
            "the Trainer a DataLoader of it."
        )
    store = TorchStore(dataset, options)
    store.keys = np.zeros(len(dataset), np.int64)
    labels: dict[int, Any] = {}
    with preserved_rng(torch.device("cpu")):
        for row in progress(range(len(dataset)), "Reading the dataset"):
            try:
                store.keys[row], labels[row] = _seeded_item(store, row, seed=0)
            except OSError as error:
                report.add(UNREADABLE, f"{split}[{row}]: {error}")
        store.is_random = any(
            _seeded_item(store, row, seed + 1)[0] != store.keys[row]
            for seed, row in enumerate(list(labels)[:COMPARED_ITEMS])
        )
    report.refuse_heavy_losses({UNREADABLE: "Replace or remove them."}, len(labels))
    lists = {tuple(_classes(part)) for part in _parts(dataset)}
    every = {name for own in lists for name in own}
    is_joined = len(_parts(dataset)) > 1
    if is_joined and options.known_classes and every.isdisjoint(options.known_classes):
        # The restored run knows its classes by their numbers, or by `names`.
        lists = set()
    if len(lists - {()}) > 1:
        if names and not every <= set(names):
            raise ValueError(f"`names` lacks the datasets' classes {sorted(every - set(names))}.")
        labels = _named_by_part(dataset, labels, split)
        names = names or sorted_classes(every)
    elif len(lists) == 1:
        names = names or lists.pop()
    return labelled_rows(store, split, labels, names, options, report)
