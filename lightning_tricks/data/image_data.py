"""The DataModule for image classification and generation."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lightning_tricks.data.batch_augmentation import Padding
from lightning_tricks.data.batches import Batch, FinishBatch, ImageBatches, ImageReader
from lightning_tricks.data.class_folders import read_class_folders
from lightning_tricks.data.decoding import Size, as_size
from lightning_tricks.data.facts import DataFacts
from lightning_tricks.data.folders import input_images
from lightning_tricks.data.image_format import (
    ImageFormat,
    channel_statistics,
    of_readable,
    read_format,
    usual_channels,
    usual_size,
)
from lightning_tricks.data.labelled import LabelledImages, Splits
from lightning_tricks.data.limits import check_batch_pixels
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.ordered_sides import stratified_sides
from lightning_tricks.data.sides import Sides, SplitSettings, sides_by_content
from lightning_tricks.data.sources import is_fixed, read_splits
from lightning_tricks.data.split_data import SplitData
from lightning_tricks.data.split_names import SPLITS
from lightning_tricks.data.unrecorded_split import UnrecordedSplit
from lightning_tricks.data.verifying import readable_inputs, readable_rows, unreadable_files
from lightning_tricks.storage.specs import UNSAVED

# Rounding moves a measured mean by far less, and another sample of images by far more.
SAME_STATISTIC = 2e-6


class ImageData(SplitData):
    """Labelled images as batches of normalised float NCHW tensors and int64 labels.

    The class names, channels, size and normalisation are read off the training split and saved
    in checkpoints, with a record of the split. The dataset is never written to.

    Args:
        root: Class folders, with or without train, val and test folders above them; a folder of
            MNIST-style idx files, or of font files; or digits, fonts, cifar10, cifar100, mnist or
            fashion_mnist.
        batch_size: Images in a batch, in each process.
        val_fraction: Share of the images held out for validation when there is no such split.
            Each image's content decides its side, so the share is met on average.
        split_seed: Seed of that choice. It is apart from the run's seed, so that runs compare.
        test_root: Class folders to test on, in place of the root's test split.
        image_size: Side, or height and width, to which images are scaled and centre-cropped.
            By default their own, up to 224. `original` leaves all resizing to the transforms.
        channels: 1 or 3; by default 1 if all training images are grey.
        mean: Mean of each channel on a scale of 0 to 1; by default the training images'.
        std: Standard deviation of each channel, likewise.
        shift: Largest random shift of a training image, as a share of its side.
        padding: Fill the gap that a shift leaves with black, or with a reflection.
        flip: Mirror half of the training images.
        train_transforms: Applied to each training image, a uint8 tensor, before shift and flip.
        eval_transforms: Applied to each other image.
        memory_limit_gb: A split that is larger than this as uint8 is streamed from disk.
        num_workers: Processes that stream or transform images; by default the free cores, up to 8.
        verify: Decode a streamed split once at the start, to name unreadable files.
        download_dir: Where torchvision's datasets are kept.
        allow_unlabelled: Accept a single class, and a folder of images as one. The command line
            sets this for a GAN.
        fold: (i, k) leaves out the i-th of k parts of the training images, counted from 0. That
            part validates, unless the root has a validation split.
        train_fraction: Share of the remaining images to train on.
        subset_seed: Seed of that choice. The command line uses the run's.
    """

    SOURCE_ARGUMENTS = ("root", "test_root", "allow_unlabelled")
    TEST_REMEDY = "set test_root"

    def __init__(
        self,
        root: str | Path = "digits",
        batch_size: int = 128,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        test_root: str | Path | None = None,
        image_size: int | tuple[int, int] | Literal["original"] | None = None,
        channels: Literal[1, 3] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        shift: float = 0.0,
        padding: Padding = "constant",
        flip: bool = False,
        train_transforms: list[v2.Transform] | None = None,
        eval_transforms: list[v2.Transform] | None = None,
        memory_limit_gb: float = 2.0,
        num_workers: int | None = None,
        verify: bool = True,
        download_dir: str | Path = "~/.cache/lightning_tricks",
        allow_unlabelled: bool = False,
        fold: tuple[int, int] | None = None,
        train_fraction: float = 1.0,
        subset_seed: int | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers)
        if not 0 <= val_fraction < 1:
            raise ValueError(f"val_fraction must be in [0, 1), not {val_fraction}")
        if not 0 < train_fraction <= 1:
            raise ValueError(f"train_fraction must be in (0, 1], not {train_fraction}")
        if fold and not (0 <= fold[0] < fold[1] and fold[1] > 1):
            raise ValueError(f"fold must be (i, k) with 0 ≤ i < k and k ≥ 2, not {fold}")
        self.fold, self.train_fraction, self.subset_seed = fold, train_fraction, subset_seed
        if not 0 <= shift <= 0.5:
            raise ValueError(f"shift is a share of the side, from 0 to 0.5, not {shift}")
        self.test_root, self.download_dir = test_root, str(download_dir)
        self.val_fraction, self.split_seed = val_fraction, split_seed
        self.shift, self.padding, self.flip, self.verify = shift, padding, flip, verify
        self.memory_limit_gb, self.allow_unlabelled = memory_limit_gb, allow_unlabelled

        # What the caller chose wins over a checkpoint's format, and that over the data's own.
        self._chosen: dict[str, Any] = {"channels": channels} if channels else {}
        if image_size is not None:
            self._chosen["size"] = None if image_size == "original" else as_size(image_size)
        self._train_transform = self._compose(train_transforms or [])
        self._eval_transform = self._compose(eval_transforms or [])
        self._chosen |= {key: list(value) for key, value in (("mean", mean), ("std", std)) if value}
        self._restored: dict[str, Any] = {}

    def _compose(self, transforms: list[v2.Transform]) -> v2.Compose | None:
        """Chain the transforms. Their choice of normalisation or channels holds for all splits."""
        steps: list[v2.Transform] = []
        for step in transforms:
            if isinstance(step, v2.Normalize):
                self._chosen |= {"mean": list(step.mean), "std": list(step.std)}
            elif isinstance(step, v2.Grayscale) and step.num_output_channels == 1:
                self._chosen["channels"] = 1
            elif isinstance(step, v2.MixUp | v2.CutMix):
                raise ValueError("MixUp and CutMix change the labels: set them on the Classifier.")
            elif isinstance(step, v2.Compose):
                steps += filter(None, [self._compose(step.transforms)])
            else:
                steps.append(step)
                if isinstance(step, v2.RGB | v2.Grayscale):
                    self._chosen["channels"] = 3
        return v2.Compose([*steps, v2.ToImage(), v2.ToPureTensor()]) if steps else None

    @cached_property
    def listing(self) -> Listing:
        return Listing(self._read_root, self._read_test_root if self.test_root else None)

    def _read_root(self) -> Splits:
        splits = read_splits(self.root, self.download_dir, self.allow_unlabelled)
        if len(classes := splits["train"].classes) < 2 and not self.allow_unlabelled:
            raise ValueError(
                f"{self.root} has only one class, {classes[0]!r}. If that folder holds the "
                "dataset, make it the root. For a GAN, pass allow_unlabelled=True."
            )
        return splits

    def _read_test_root(self) -> LabelledImages:
        return read_class_folders(Path(str(self.test_root)).expanduser(), self.allow_unlabelled)

    def _listing_of(self, source: dict[str, Any]) -> Listing:
        test_root = source["test_root"]
        if test_root and not Path(str(test_root)).expanduser().is_dir():
            source = source | {"test_root": None}
        return ImageData(**source, download_dir=self.download_dir).listing

    @property
    def settings(self) -> SplitSettings:
        return SplitSettings.of(
            self.val_fraction, self.split_seed, self.fold, self.train_fraction, self.subset_seed
        )

    def _rule(self) -> Sides:
        if is_fixed(self.root):
            return self._ordered_rule(self.listing, self.settings)
        keys = self.listing.identities("train").keys
        labels = self.listing["train"].labels
        return sides_by_content(keys, labels, self.settings, "val" in self.listing)

    def _ordered_rule(self, listing: Listing, settings: SplitSettings) -> Sides:
        return stratified_sides(listing["train"], settings, "val" in listing)

    def _sign_of_change(
        self, run: UnrecordedSplit, listed: LabelledImages, trained: LabelledImages
    ) -> str | None:
        """Measure the training images again, if the run measured them."""
        measured = _measured_statistics(run.arguments)
        if not measured:
            return super()._sign_of_change(run, listed, trained)
        stored = self._restored
        found = self._measure(trained, stored["channels"], stored["size"])
        for name in measured:
            if not np.allclose(found[name], stored[name], rtol=0, atol=SAME_STATISTIC):
                return f"the {name} of its training images is not the stored one"
        return None

    def _measure(
        self, train: LabelledImages, channels: int, size: Size | None
    ) -> dict[str, list[float]]:
        check_batch_pixels(min(self.batch_size, len(train)), size)
        # Images of their original sizes are measured as thumbnails.
        sample = ImageReader(train.spread(512), channels, size or (64, 64))
        images = of_readable(sample.__getitem__, range(len(sample)))
        mean, std = channel_statistics(image / 255 for image in images)
        return {"mean": mean, "std": std}

    @cached_property
    def format(self) -> ImageFormat:
        """The class names, channels, size and normalisation."""
        known = self._restored | self._chosen
        if "classes" not in known:
            train = self._split("train")
            known["classes"] = list(train.classes)
            known["channels"] = known.get("channels") or usual_channels(train)
            known["size"] = known["size"] if "size" in known else usual_size(train)
            known = self._measure(train, known["channels"], known["size"]) | known
        if {len(known["mean"]), len(known["std"])} - {1, known["channels"]} or 0 in known["std"]:
            raise ValueError(
                f"mean and std need a value for each of the {known['channels']} channel(s), and "
                f"no std may be 0, but they are {known['mean']} and {known['std']}."
            )
        for key in "mean", "std":
            known[key] = list(known[key]) * (known["channels"] // len(known[key]))
        return ImageFormat(**known)

    @property
    def class_names(self) -> list[str]:
        return self.format.classes

    @property
    def class_counts(self) -> list[int]:
        """The number of training images of each class."""
        return np.bincount(self.listed("train").labels, minlength=len(self.class_names)).tolist()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.format) | {"split": self._split_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = read_format(state_dict)
        self._restore_split(state_dict)
        if "format" in vars(self) and self.format != replace(
            self.format, **self._restored | self._chosen
        ):
            del self.format
            self._datasets.clear()

    def facts(self) -> DataFacts:
        """Describe the dataset to the checks of `doctor`."""
        splits = {}
        for name in filter(self.has_split, SPLITS):
            images = self.dataset(name).images
            splits[name] = self._split_facts(name, images if isinstance(images, Tensor) else None)
        remedy = "Add images, or --config tricks/balanced_classes."
        return DataFacts(splits, self.class_names, self.class_counts, remedy)

    def listed(self, name: str) -> LabelledImages:
        """Return the split called `train`, `val` or `test`, before decoding."""
        return self._split(name).relabel(self.class_names)

    def _load_split(self, name: str) -> ImageBatches:
        split = self.listed(name)
        pixels, errors = self._decode(split)
        split = split.select(self._leave_out(split.images, errors))
        transform = self._train_transform if name == "train" else self._eval_transform
        return self._batches(split, pixels, transform)

    def _reader(self, split: LabelledImages) -> ImageReader:
        return ImageReader(split, self.format.channels, self.format.size, self.format.levels)

    def _decode(self, split: LabelledImages) -> tuple[Tensor | None, dict[int, str]]:
        """Return the readable images if they fit in memory, and the errors of the other rows."""
        size = self.format.size
        check_batch_pixels(min(self.batch_size, len(split)), size)
        if (
            size
            and len(split) * self.format.channels * math.prod(size) <= self.memory_limit_gb * 1e9
        ):
            return self._reader(split).read_all()
        return None, unreadable_files(split.images) if self.verify and split.on_disk else {}

    def _batches(
        self, split: LabelledImages, pixels: Tensor | None, transform: v2.Compose | None
    ) -> ImageBatches:
        images = self._reader(split) if pixels is None else pixels
        return ImageBatches(images, torch.from_numpy(split.labels), transform)

    def _loader(self, dataset: ImageBatches, train: bool = False) -> DataLoader[Batch]:
        in_memory = isinstance(dataset.images, Tensor) and not dataset.transform
        workers = 0 if in_memory else self._workers()
        finish = FinishBatch(self.format)
        if train:
            finish = replace(finish, shift=self.shift, padding=self.padding, flip=self.flip)
        return self._batched(dataset, train, workers, on_device=finish)

    @property
    def network_arguments(self) -> dict[str, Any]:
        """The arguments of a network that these images decide."""
        channels = self.format.channels
        arguments: dict[str, Any] = {"num_classes": len(self.class_names), "in_channels": channels}
        if self.format.size:
            arguments["image_shape"] = [channels, *self.format.size]
        return arguments

    @property
    def export_metadata(self) -> dict[str, Any]:
        """The classes, and the preprocessing that an exported network expects."""
        steps = {key: value for key, value in asdict(self.format).items() if key != "classes"}
        resize = "the run's eval_transforms" if self._eval_transform else "scale and centre crop"
        steps |= {"resize": resize, "pixel_range": [0, 1]}
        return {"classes": self.class_names, "preprocessing": steps}

    def example_images(self, count: int, rng: torch.Generator) -> Tensor:
        """Return noise in the shape of an evaluation batch, without touching the dataset."""
        check_batch_pixels(count, self.format.size)
        blank = torch.zeros(
            self.format.channels, *(self.format.size or (256, 256)), dtype=torch.uint8
        )
        shape = (self._eval_transform(blank) if self._eval_transform else blank).shape
        return torch.randn(count, *shape, generator=rng)

    def unlabelled_dataloader(self, source: str | Path) -> tuple[list[str], DataLoader[Batch]]:
        """Return the image files at or below `source`, and a loader of them in that order."""
        files = input_images(source)
        split = LabelledImages(np.array(files), np.zeros(len(files), np.int64), self.class_names)
        pixels, errors = self._decode(split)
        files = readable_inputs(files, errors)
        split = split.select(readable_rows(len(split), errors))
        return files, self._loader(self._batches(split, pixels, self._eval_transform))


def _measured_statistics(arguments: dict[str, Any]) -> list[str]:
    """Return those of `mean` and `std` that stored arguments certainly left to be measured."""
    for name in "train_transforms", "eval_transforms":
        unknown = name in str(arguments.get(UNSAVED))
        if unknown or "Normalize" in str(arguments.get(name)):
            return []
    return [name for name in ("mean", "std") if arguments.get(name) is None]
