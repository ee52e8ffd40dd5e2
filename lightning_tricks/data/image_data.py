"""The DataModule for image classification and generation."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from lightning_tricks.core.preserve import preserved_rng, seed_generators
from lightning_tricks.data.amounts import crop_for
from lightning_tricks.data.batch_augmentation import Padding
from lightning_tricks.data.batches import Batch, FinishBatch, ImageBatches, ImageReader
from lightning_tricks.data.classification.layout import read_test_folder
from lightning_tricks.data.classification.objects import read_objects, stand_in
from lightning_tricks.data.classification.options import FOLDERS, LayoutOptions, Reading
from lightning_tricks.data.decoding import Held, UnreadableImageError, as_size
from lightning_tricks.data.facts import DataFacts
from lightning_tricks.data.folders import input_images
from lightning_tricks.data.format_choice import checked_format, completed, measure
from lightning_tricks.data.image_format import (
    CLIPPED,
    ImageFormat,
    clipped_images,
    read_format,
)
from lightning_tricks.data.labelled import LabelledImages, Splits
from lightning_tricks.data.levels import read_levels
from lightning_tricks.data.limits import check_batch_pixels
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.new_images import NewImages, warn_of_clipped
from lightning_tricks.data.ordered_sides import stratified_sides
from lightning_tricks.data.report import UNREADABLE, Report
from lightning_tricks.data.sides import Sides, SplitSettings, sides_by_content
from lightning_tricks.data.sources import is_fixed, read_source
from lightning_tricks.data.split_data import SplitData
from lightning_tricks.data.split_names import SPLITS
from lightning_tricks.data.summary import DataSummary
from lightning_tricks.data.transform_chain import chained
from lightning_tricks.data.unrecorded_split import UnrecordedSplit
from lightning_tricks.data.verifying import readable_inputs, readable_rows
from lightning_tricks.storage.described import Described
from lightning_tricks.storage.specs import UNSAVED

# Rounding moves a measured mean by far less, and another sample of images by far more.
SAME_STATISTIC = 2e-6
UNVALIDATED = "Classes without a validation image, of which the scores say nothing"
AUGMENTED = "The dataset's random transforms also act on images that are held out of it"


class ImageData(SplitData):
    """Labelled images as batches of normalised float NCHW tensors and int64 labels.

    The class names, channels, size and normalisation are read off the training split and saved
    in checkpoints, with a record of the split. The dataset is never written to.

    Args:
        root: A folder of class folders, or of images and label files, with or without splits; a
            folder of MNIST-style idx files, or of font files; digits, fonts, cifar10, cifar100,
            mnist or fashion_mnist; a torch or Hugging Face dataset, or a dict of one for each
            split; or `hf:<name>` for one that Hugging Face's `load_dataset` is to load.
        batch_size: Images in a batch, in each process.
        val_fraction: Share of the images held out for validation when there is no such split.
            Each image's content decides its side, so the share is met on average. `auto` is a
            tenth, but at least 50 images, up to a fifth, and at most 2,000.
        split_seed: Seed of that choice. It is apart from the run's seed, so that runs compare.
        test_root: A folder of labelled images to test on, in place of the root's test split.
        image_size: Side, or height and width, to which images are scaled and centre-cropped.
            By default their own, up to 224. `original` leaves all resizing to the transforms.
        channels: 1 or 3; by default 1 if all training images are grey.
        mean: Mean of each channel on a scale of 0 to 1; by default the training images'.
        std: Standard deviation of each channel, likewise.
        shift: Largest random shift of a training image, as a share of its side.
        padding: Fill the gap that a shift leaves with black, or with a reflection.
        flip: Mirror half of the training images. With `alternate`, each is mirrored in every
            second epoch, which shows a short run more different views than chance does.
        train_transforms: Applied to each training image, a uint8 tensor, before shift and flip.
        eval_transforms: Applied to each other image.
        memory_limit_gb: A split that is larger than this as uint8 is streamed from disk.
        num_workers: Processes that stream or transform images; by default the free cores, up to 8.
        verify: Decode a streamed split before training, to leave out unreadable files then.
        download_dir: Where torchvision's datasets are kept.
        allow_unlabelled: Accept a single class, and a folder of images as one. The command line
            sets this for a GAN.
        fold: (i, k) leaves out the i-th of k parts of the training images, counted from 0. That
            part validates, unless the root has a validation split.
        train_fraction: Share of the remaining images to train on.
        subset_seed: Seed of that choice. The command line uses the run's.
        labels: The label file or a folder of them, or one for each of `train`, `val` and `test`.
            `folders` takes the classes from the folders, whatever files lie beside them.
        images: The folder of the images, or one for each split. The folders within it are never
            taken for splits.
        image_column: The column that names the images, by its title or its number from 1.
        label_column: The column of the labels, or a list with a column for each class.
        label_separator: What parts several labels within a cell, such as `;` or `space`.
        multi_label: Whether an image may have any number of labels, which then come as a float 0
            or 1 for each class. By default the labels tell.
        names: A file with a class on each line. Numbers, as labels or folders, count these from 0.
        levels: The values that become black and white in images of more than eight bits. By
            default they are measured on the training split.
        crop: Show a random part of each training image, of at least this share of its area, at the
            full size. `auto` is 0.6, or 0.8 from 5,000 images on.
    """

    SOURCE_ARGUMENTS = ("root", "test_root", "allow_unlabelled")
    TEST_REMEDY = "set test_root"

    def __init__(
        self,
        root: str | Path | Dataset[Any] | dict[str, Dataset[Any]] = "digits",
        batch_size: int = 128,
        val_fraction: float | Literal["auto"] = 0.1,
        split_seed: int = 0,
        test_root: str | Path | None = None,
        image_size: int | tuple[int, int] | Literal["original"] | None = None,
        channels: Literal[1, 3] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        shift: float = 0.0,
        padding: Padding = "constant",
        flip: bool | Literal["alternate"] = False,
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
        labels: str | Path | dict[str, str] | None = None,
        images: str | Path | dict[str, str] | None = None,
        image_column: str | int | None = None,
        label_column: str | int | list[str | int] | None = None,
        label_separator: str | None = None,
        multi_label: bool | None = None,
        names: str | Path | None = None,
        levels: tuple[float, float] | None = None,
        crop: float | Literal["auto"] = 1.0,
    ) -> None:
        objects = None if isinstance(root, str | os.PathLike) else root
        name = str(root) if objects is None else stand_in(objects)
        super().__init__(name, batch_size, num_workers)
        if objects is not None:
            self._described["root"] = name
            self.adopt_arguments({"root": name})
        self._objects = objects
        self._options = LayoutOptions(
            labels,
            images,
            image_column,
            label_column,
            label_separator,
            multi_label,
            names,
            allow_unlabelled,
        )
        if val_fraction != "auto" and not 0 <= val_fraction < 1:
            raise ValueError(f"val_fraction must be in [0, 1), not {val_fraction}")
        if not 0 < train_fraction <= 1:
            raise ValueError(f"train_fraction must be in (0, 1], not {train_fraction}")
        if fold and not (0 <= fold[0] < fold[1] and fold[1] > 1):
            raise ValueError(f"fold must be (i, k) with 0 ≤ i < k and k ≥ 2, not {fold}")
        self.fold, self.train_fraction, self.subset_seed = fold, train_fraction, subset_seed
        if not 0 <= shift <= 0.5:
            raise ValueError(f"shift is a share of the side, from 0 to 0.5, not {shift}")
        if flip not in (True, False, "alternate"):
            raise ValueError(f"flip must be true, false or 'alternate', not {flip!r}")
        if crop != "auto" and not 0 < crop <= 1:
            raise ValueError(f"crop is a share of the area, above 0 and up to 1, not {crop}")
        self.crop = crop
        self.test_root, self.download_dir = test_root, str(download_dir)
        self.val_fraction, self.split_seed = val_fraction, split_seed
        self.shift, self.padding, self.flip, self.verify = shift, padding, flip, verify
        self.memory_limit_gb, self.allow_unlabelled = memory_limit_gb, allow_unlabelled

        # What the caller chose wins over a checkpoint's format, and that over the data's own.
        self._chosen: dict[str, Any] = {"channels": channels} if channels else {}
        if levels is not None:
            self._chosen["levels"] = read_levels(levels)
        if image_size is not None:
            self._chosen["size"] = None if image_size == "original" else as_size(image_size)
        self._train_transform = chained(train_transforms or [], self._chosen)
        self._eval_transform = chained(eval_transforms or [], self._chosen)
        self._chosen |= {key: list(value) for key, value in (("mean", mean), ("std", std)) if value}
        self._restored: dict[str, Any] = {}

    @cached_property
    def listing(self) -> Listing:
        return Listing(self._read_root, self._read_test_root if self.test_root else None)

    @property
    def _settled_options(self) -> LayoutOptions:
        """The caller's options, and what a restored run has shown."""
        known = self._restored
        multi_label = known.get("multi_label") or self._options.multi_label
        return replace(
            self._options, known_classes=known.get("classes", ()), multi_label=multi_label
        )

    @cached_property
    def _reading(self) -> Reading:
        report = Report()
        if self._objects is None:
            reading = read_source(self.root, self.download_dir, self._settled_options, report)
        else:
            reading = read_objects(self._objects, self._settled_options, report)
        train = reading.splits["train"]
        if len(train.classes) < 2 and not self.allow_unlabelled:
            raise ValueError(
                f"{self.root} has only one class, {train.classes[0]!r}. If that folder holds the "
                "dataset, make it the root. For a GAN, pass allow_unlabelled=True."
            )
        if train.store and train.store.is_random and "val" not in reading.splits:
            report.add(AUGMENTED, "Move them to train_transforms, or give a val dataset.")
        self.report.extend(report)
        return reading

    def _read_root(self) -> Splits:
        return self._reading.splits

    def _read_test_root(self) -> LabelledImages:
        folder = Path(str(self.test_root)).expanduser()
        options = self._settled_options
        if options.names is not None:
            names = Path(self.root).expanduser() / options.names
            options = replace(options, names=names.absolute()) if names.is_file() else options
        return read_test_folder(folder if folder.parts else Path.cwd(), options, self.report)

    def _listing_of(self, source: dict[str, Any]) -> Listing:
        test_root = source["test_root"]
        if test_root and not Path(str(test_root)).expanduser().is_dir():
            source = source | {"test_root": None}
        earlier = ImageData(**source, download_dir=self.download_dir, labels=FOLDERS)
        earlier._restored = self._restored
        return earlier.listing

    @property
    def settings(self) -> SplitSettings:
        return SplitSettings.of(
            self._val_share(), self.split_seed, self.fold, self.train_fraction, self.subset_seed
        )

    def _rule(self) -> Sides:
        if is_fixed(self.root):
            return self._ordered_rule(self.listing, self.settings)
        keys = self.listing.identities("train").keys
        train = self.listing["train"]
        # Where an image shows any number of classes, they have no say in its side.
        labels = np.zeros(len(train), np.int64) if train.multi_label else train.labels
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
        found = measure(trained, self.batch_size, stored["channels"], stored["size"])
        for name in measured:
            if not np.allclose(found[name], stored[name], rtol=0, atol=SAME_STATISTIC):
                return f"the {name} of its training images is not the stored one"
        return None

    @cached_property
    def format(self) -> ImageFormat:
        """The class names, channels, size and normalisation."""
        known = self._restored | self._chosen
        if "classes" not in known:
            # A dataset object may draw random numbers.
            with preserved_rng(torch.device("cpu")):
                seed_generators(0)
                train = self._split("train")
                known["multi_label"] = train.multi_label or bool(self._options.multi_label)
                known = completed(known, train, self.batch_size)
        return checked_format(known)

    @property
    def class_names(self) -> list[str]:
        return self.format.classes

    @property
    def class_counts(self) -> list[int]:
        """The number of training images of each class."""
        return self._counts("train")

    def _counts(self, split: str) -> list[int]:
        labels = self.listed(split).labels
        if self.multi_label:
            return labels.sum(0).tolist()
        return np.bincount(labels, minlength=len(self.class_names)).tolist()

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of labels."""
        return self.format.multi_label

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
        """Describe the dataset to the checks of `doctor`, to which a bad file is a fault."""
        splits = {}
        for name in filter(self.has_split, SPLITS):
            images = self.dataset(name).images
            splits[name] = self._split_facts(name, images if isinstance(images, Tensor) else None)
        unreadable = self.report.places.get(UNREADABLE)
        if unreadable:
            lines = [f"Training leaves out {len(unreadable):,} image(s):", *unreadable[:20]]
            raise UnreadableImageError("\n  ".join(lines))
        remedy = "Add images, or --config tricks/balanced_classes."
        return DataFacts(splits, self.class_names, self.class_counts, remedy, self.report.text(3))

    def summary(self) -> DataSummary:
        reading = self._reading
        origins = reading.origins | ({"test": str(self.test_root)} if self.test_root else {})
        kind = reading.format + (", with several labels for an image" if self.multi_label else "")
        splits = self._split_summaries(origins)
        return DataSummary(self.root, kind, splits, self.class_names, str(self.format), self.report)

    def setup(self, stage: str) -> None:
        module = self.trainer.lightning_module if self.trainer else None
        takes_one_label = isinstance(module, Described) and not getattr(
            module, "multi_label", False
        )
        if stage == "fit" and takes_one_label and self.multi_label:
            raise ValueError(
                f"The images of {self.root} have several labels each, and {type(module).__name__} "
                "learns one. Use MultiLabelClassifier."
            )
        if stage == "fit" and self.has_split("val") and not self.allow_unlabelled:
            self._note_unvalidated_classes()
        super().setup(stage)

    def _note_unvalidated_classes(self) -> None:
        counts = self._counts("val")
        for name, count in zip(self.class_names, counts, strict=True):
            if count == 0 and name not in self.report.places.get(UNVALIDATED, ()):
                self.report.add(UNVALIDATED, name)

    def listed(self, name: str) -> LabelledImages:
        """Return the split called `train`, `val` or `test`, before decoding."""
        split = self._split(name)
        new = sorted(set(split.classes) - set(self.class_names))
        if new and self._restored and self._is_trainable(new[0], name):
            raise ValueError(
                f"{self.root} has the class {new[0]!r}, which this run was not trained with. Take "
                "it out, or start a new run from the checkpoint, with the model's `weights`."
            )
        return split.relabel(self.class_names, self.multi_label)

    def _is_trainable(self, class_name: str, split: str) -> bool:
        return not self.listing.is_apart(split) and class_name in self.listing["train"].classes

    def _load_split(self, name: str) -> ImageBatches:
        split = self.listed(name)
        pixels, errors = self._decode(split, self.verify)
        split = split.select(self._leave_out(split.images, errors))
        with preserved_rng(torch.device("cpu")):
            for place in clipped_images(split, self.format.levels):
                self.report.add(CLIPPED, place)
        transform = self._train_transform if name == "train" else self._eval_transform
        return self._batches(split, pixels, transform)

    def _reader(self, split: LabelledImages) -> ImageReader:
        return ImageReader(split, self.format.channels, self.format.size, self.format.levels)

    def _decode(self, split: LabelledImages, verify: bool) -> tuple[Tensor | None, dict[int, str]]:
        """Return the readable images if they fit in memory, and the errors of the other rows."""
        size = self.format.size
        check_batch_pixels(min(self.batch_size, len(split)), size)
        reader = self._reader(split)
        # In memory, a dataset's own augmentation would be drawn once for all epochs.
        may_keep = size and not (split.store and split.store.is_random)
        needed = len(split) * self.format.channels * math.prod(size or ())
        with preserved_rng(torch.device("cpu")):
            if may_keep and needed <= self.memory_limit_gb * 1e9:
                return reader.read_all()
            return None, reader.unreadable() if verify else {}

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
            crop = crop_for(len(dataset)) if self.crop == "auto" else self.crop
            epoch = self._epoch if self.flip == "alternate" and self.trainer else None
            finish = FinishBatch(
                self.format, self.shift, self.padding, bool(self.flip), crop, epoch
            )
        return self._batched(dataset, train, workers, on_device=finish)

    def _epoch(self) -> int:
        return self.trainer.current_epoch if self.trainer else 0

    def unaugmented_batches(self, limit: int) -> Iterator[Batch]:
        """Yield the same sample of training images at each call, as evaluation would show them."""
        train = self.dataset("train")
        plain = ImageBatches(train.images, train.labels, self._eval_transform)
        return map(FinishBatch(self.format), self._sampled(plain, limit))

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
        steps = {key: getattr(self.format, key) for key in ("channels", "size", "mean", "std")}
        if self.format.levels:
            steps["levels"] = self.format.levels
        if self.format.size:
            steps |= {"resize": "scale and centre crop", "filter": "Pillow's bicubic"}
        if self._eval_transform:
            # It is None where a transform has no plain description.
            steps["transforms"] = self.stored_arguments().get("eval_transforms")
        steps["input_size"] = list(self.input_size)
        steps["pixel_range"] = [0, 1]
        return {"classes": self.class_names, "preprocessing": steps}

    @property
    def input_size(self) -> tuple[int, ...]:
        """The height and width of an evaluation batch, after any transforms."""
        return tuple(self.example_images(1, torch.Generator()).shape[2:])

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
        pixels, errors = self._decode(split, verify=True)
        files = readable_inputs(files, errors)
        split = split.select(readable_rows(len(split), errors))
        warn_of_clipped(files, self.format.levels)
        return files, self._loader(self._batches(split, pixels, self._eval_transform))

    def unlabelled_sample(self, image: str | Held) -> tuple[Tensor, None]:
        """Return one image as the network takes it, and no label."""
        return NewImages(self.format, self._eval_transform).unlabelled_sample(image)


def _measured_statistics(arguments: dict[str, Any]) -> list[str]:
    """Return those of `mean` and `std` that stored arguments certainly left to be measured."""
    for name in "train_transforms", "eval_transforms":
        unknown = name in str(arguments.get(UNSAVED))
        if unknown or "Normalize" in str(arguments.get(name)):
            return []
    return [name for name in ("mean", "std") if arguments.get(name) is None]
