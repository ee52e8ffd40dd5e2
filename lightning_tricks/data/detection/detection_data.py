"""The DataModule for object detection."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_tricks.data.decoding import Held, Size, as_size
from lightning_tricks.data.detection.batches import BoxBatch, BoxBatches, View, pack, unpack
from lightning_tricks.data.detection.boxed import BoxedImages
from lightning_tricks.data.detection.canvas import GREY, BoxAugmentation, Resize
from lightning_tricks.data.detection.checking import REMEDIES, SizeMismatch, checked, image_sizes
from lightning_tricks.data.detection.formats import PER_IMAGE, TITLES, Format
from lightning_tricks.data.detection.formats.documents import paused_collector
from lightning_tricks.data.detection.formats.yolo_txt import LongRows
from lightning_tricks.data.detection.layout import Layout
from lightning_tricks.data.detection.new_images import NewCanvases
from lightning_tricks.data.detection.reading import (
    Choices,
    Unlabelled,
    add_unannotated,
    read_annotations,
)
from lightning_tricks.data.detection.scenes import digit_scenes
from lightning_tricks.data.detection.sizing import side_for
from lightning_tricks.data.detection.splitting import split_entries
from lightning_tricks.data.detection.stored import Categories, StoredFormat
from lightning_tricks.data.facts import DataFacts
from lightning_tricks.data.folders import input_images
from lightning_tricks.data.image_format import measure_levels
from lightning_tricks.data.levels import Levels
from lightning_tricks.data.limits import check_batch_pixels
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.ordered_sides import shuffled_sides
from lightning_tricks.data.report import Report
from lightning_tricks.data.sides import Sides, SplitSettings, sides_by_content
from lightning_tricks.data.split_data import SplitData
from lightning_tricks.data.split_names import SPLITS
from lightning_tricks.data.summary import DataSummary
from lightning_tricks.data.verifying import readable_inputs, unreadable_files
from lightning_tricks.layers.detections import Boxes
from lightning_tricks.reporting.box_plots import plot_boxed_images

PLOTTED_IMAGES = 6
MILD = BoxAugmentation()
FILTER = "bilinear with aligned corners, after averaging squares down to 2 to 4 times the size"


@dataclass(frozen=True)
class Contents:
    """What was found below a root, with the format's name and each split's origin in words."""

    splits: dict[str, BoxedImages]
    categories: Categories
    format: str
    origins: dict[str, str]


class DetectionData(SplitData):
    """Images in [0, 1] as float NCHW batches, with a list of `boxes` and `labels` for each.

    Annotations are recognised below `root`: COCO, Pascal VOC, YOLO, CVAT, LabelMe, Label Studio,
    Create ML and CSV. The classes, the resizing and a record of the split are saved in checkpoints.
    The dataset is never written to.

    Args:
        root: A folder with images and annotations, or `digits` for scenes made of digits.
        batch_size: Images in a batch, in each process.
        val_fraction: Share of the images held out for validation when there is no such split.
            Each image's content decides its side, so the share is met on average. `auto` is a
            tenth, but at least 50 images, up to a fifth, and at most 2,000.
        split_seed: Seed of that choice. It is apart from the run's seed, so that runs compare.
        image_size: Side, or height and width, of the canvas into which images are fitted. `auto`
            is the side from 224 to 480 at which the small objects get 30 pixels.
        channels: 1 or 3.
        augmentation: What happens to training images; None only resizes them.
        annotations: The file or folder to read, or one for each of `train`, `val` and `test`.
        images: The folder of the images, or one for each split.
        names: A file of class names, for any format but COCO.
        lists: For each split, the text files that name its images.
        annotation_format: The format to read where one folder holds several.
        on_size_mismatch: Where an annotation states another size than its image has, `drop` the
            image, `rescale` the boxes or `keep` them. `rescale` also turns boxes that were drawn
            before the EXIF rotation.
        memory_limit_gb: A split that is larger than this when decoded is streamed from disk.
        num_workers: Processes that prepare batches; by default none for a model on the CPU, and
            otherwise the free cores, up to 8.
        verify: Decode a streamed split at the start, to leave out broken files. A large set's
            sound files are remembered.
        resize: `letterbox` keeps an image's proportions, and `stretch` fills the canvas. By default
            it is the restored run's, or else the network's, which Darknet weights decide.
        unlabelled: Take an image without an annotation as `background`, or `skip` it. By default
            a few such images are background in YOLO's format, and are skipped in the others.
        long_rows: What YOLO rows of more than five numbers are: `polygons`, or boxes followed by
            `keypoints`. By default `kpt_shape` in `data.yaml` tells, and doubtful rows stop.
    """

    SOURCE_ARGUMENTS = (
        "root",
        "annotations",
        "images",
        "names",
        "lists",
        "annotation_format",
        "on_size_mismatch",
        "unlabelled",
        "long_rows",
    )
    TEST_REMEDY = "name one with `annotations` or `lists`"

    def __init__(
        self,
        root: str | Path = "digits",
        batch_size: int = 16,
        val_fraction: float | Literal["auto"] = 0.1,
        split_seed: int = 0,
        image_size: int | tuple[int, int] | Literal["auto"] = 416,
        channels: Literal[1, 3] = 3,
        augmentation: BoxAugmentation | None = MILD,
        annotations: str | Path | dict[str, str] | None = None,
        images: str | Path | dict[str, str] | None = None,
        names: str | Path | None = None,
        lists: dict[str, str | list[str]] | None = None,
        annotation_format: Format | None = None,
        on_size_mismatch: SizeMismatch = "drop",
        memory_limit_gb: float = 2.0,
        num_workers: int | None = None,
        verify: bool = True,
        resize: Resize | None = None,
        unlabelled: Unlabelled | None = None,
        long_rows: LongRows | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers)
        if val_fraction != "auto" and not 0 <= val_fraction <= 1:
            raise ValueError(f"val_fraction must be from 0 to 1, not {val_fraction}")
        for given in annotations, images, lists:
            if isinstance(given, dict) and not given.keys() <= set(SPLITS):
                raise ValueError(f"Splits are called train, val and test, not {list(given)}.")
        if channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, not {channels!r}")
        _check_choice("annotation_format", annotation_format, Format)
        _check_choice("on_size_mismatch", on_size_mismatch, SizeMismatch)
        _check_choice("resize", resize, Resize)
        _check_choice("unlabelled", unlabelled, Unlabelled)
        _check_choice("long_rows", long_rows, LongRows)
        self.val_fraction = val_fraction
        self.split_seed = split_seed
        self._chosen_size = None if image_size == "auto" else as_size(image_size)
        self.channels = channels
        self.augmentation = augmentation
        self.annotations = annotations
        self.images = images
        self.names = names
        self.lists = lists
        self.annotation_format = annotation_format
        self.on_size_mismatch = on_size_mismatch
        self.memory_limit_gb = memory_limit_gb
        self.verify = verify
        self.unlabelled = unlabelled
        self.long_rows = long_rows
        self._chosen_resize = resize
        self._network_resize: Resize = "letterbox"
        self._restored: StoredFormat | None = None
        self._lenient = False
        self._predates_doubts = False

    @cached_property
    def _contents(self) -> Contents:
        root = Path(self.root).expanduser()
        if not root.is_dir():
            if self.root != "digits":
                raise FileNotFoundError(f"The data root {self.root!r} is not a folder, or digits.")
            scenes = digit_scenes()
            categories = Categories(list("0123456789"), list(range(10)))
            return Contents(scenes, categories, "scenes", dict.fromkeys(scenes, "digits"))
        report = Report()
        with paused_collector():
            lenient = self._lenient or self._predates_doubts
            layout = Layout(
                root.resolve(),
                self.annotations,
                self.images,
                report,
                lenient,
                self._predates_doubts,
            )
            choices = Choices(self.annotation_format, self.names, self.long_rows)
            format, found = read_annotations(layout, choices)
            report.refuse_heavy_losses(REMEDIES, len(found.entries))
            add_unannotated(layout, format, found.entries, self.unlabelled)
            # The same images then make the same splits in every format.
            found.entries.sort(key=lambda entry: entry.image)
            listed, origins = split_entries(layout, found.entries, format in PER_IMAGE, self.lists)
            splits = {
                name: checked(entries, found, self.on_size_mismatch, report)
                for name, entries in listed.items()
            }
        report.refuse_heavy_losses(REMEDIES, sum(map(len, splits.values())))
        if not found.classes:
            raise ValueError(f"The annotations in {root} name no class and hold no box.")
        self.report = report
        categories = Categories(found.classes, found.category_ids)
        return Contents(splits, categories, TITLES[format], origins)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self._read_root)

    def _read_root(self) -> dict[str, BoxedImages]:
        return self._contents.splits

    def _listing_of(self, source: dict[str, Any]) -> Listing:
        data = DetectionData(**source)
        data._predates_doubts = True
        return data.listing

    @property
    def settings(self) -> SplitSettings:
        return SplitSettings.of(self._val_share(), self.split_seed)

    def _rule(self) -> Sides:
        keys = self.listing.identities("train").keys
        # An image shows any number of classes, so they have no say in its side.
        one_class = np.zeros(len(keys), np.int64)
        return sides_by_content(keys, one_class, self.settings, "val" in self.listing)

    def _ordered_rule(self, listing: Listing, settings: SplitSettings) -> Sides:
        return shuffled_sides(listing.count("train"), settings, "val" in listing)

    @property
    def categories(self) -> Categories:
        return (self._restored or self._contents).categories

    @property
    def class_names(self) -> list[str]:
        return self.categories.classes

    @property
    def size(self) -> Size:
        """The height and width of the canvas."""
        stored = self._restored.size if self._restored else None
        return self._chosen_size or stored or self._measured_size

    @cached_property
    def _measured_size(self) -> Size:
        return as_size(side_for(self._split("train")))

    @property
    def resize(self) -> Resize:
        """How images are fitted to the canvas."""
        usual = self._restored.resize if self._restored else self._network_resize
        return self._chosen_resize or usual

    @property
    def levels(self) -> Levels | None:
        """The values of black and white in images of more than eight bits."""
        return self._restored.levels if self._restored else self._measured_levels

    @cached_property
    def _measured_levels(self) -> Levels | None:
        if not self.has_split("train"):
            return None
        images = self._split("train").images
        return measure_levels(images) if images.ndim == 1 else None

    def setup(self, stage: str) -> None:
        network = getattr(self.trainer.lightning_module, "network", None) if self.trainer else None
        resize: Any = getattr(network, "resize", None)
        self._network_resize = resize if resize in get_args(Resize) else "letterbox"
        self._forget_outdated()
        super().setup(stage)

    def _forget_outdated(self) -> None:
        """Drop the datasets that were loaded for another network or run."""
        for name, (_, dataset) in list(self._datasets.items()):
            if dataset.view != self._view or list(dataset.split.classes) != self.class_names:
                del self._datasets[name]

    @property
    def _view(self) -> View:
        return View(self.channels, self.size, self.resize, self.levels)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"resize": self.resize, "levels": self.levels, "size": self.size}
        state["split"] = self._split_state()
        return asdict(self.categories) | state | {"predates_doubts": self._predates_doubts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restored = StoredFormat.read(state_dict)
        self._restore_split(state_dict)
        self._restored = restored
        self._predates_doubts = restored.predates_doubts and self._history is not None
        self._forget_outdated()

    def summary(self) -> DataSummary:
        boxes = sum(len(split.own_boxes()[0]) for split in self.splits.values())
        colour = "grey" if self.channels == 1 else "colour"
        size = f"{self.size[1]}x{self.size[0]}, {colour}, resized by {self.resize}"
        if self._chosen_size is None:
            size += ", to suit the sizes of the boxes (image_size auto)"
        if self.levels:
            size += f", levels {self.levels[0]:g} to {self.levels[1]:g}"
        splits = self._split_summaries(self._contents.origins)
        format = f"{self._contents.format}, {boxes:,} boxes"
        return DataSummary(self.root, format, splits, self.class_names, size, self.report)

    def facts(self) -> DataFacts:
        """Describe the dataset to the checks of `doctor`."""
        splits = {
            name: self._split_facts(name, self.dataset(name).decoded)
            for name in filter(self.has_split, SPLITS)
        }
        boxes, _ = self.dataset("train").split.own_boxes()
        counts = np.bincount(boxes["labels"], minlength=len(self.class_names)).tolist()
        return DataFacts(splits, self.class_names, counts, "Add examples.", self.report.text(3))

    def plot_batch(self, batch: BoxBatch) -> Figure:
        """Draw the first images of a batch with their boxes."""
        images, targets = batch
        no_detections = [None] * PLOTTED_IMAGES
        return plot_boxed_images(images[:PLOTTED_IMAGES], no_detections, targets, self.class_names)

    def _load_split(self, name: str) -> BoxBatches:
        split = self._split(name).relabel(self.class_names)
        check_batch_pixels(min(self.batch_size, len(split)), self.size)
        dataset = BoxBatches(split, self._view, self.augmentation if name == "train" else None)
        errors = {}
        if dataset.decoded_bytes <= self.memory_limit_gb * 1e9:
            errors = dataset.decode_all()
        elif self.verify and split.images.ndim == 1:
            errors = unreadable_files(split.images)
        dataset.keep(self._leave_out(split.images, errors))
        return dataset

    def box_sizes(self) -> Tensor:
        """Return the width and height on the canvas of each training box, crowds aside."""
        dataset = self.dataset("train")
        rows, owners = dataset.split.own_boxes()
        sides = (rows["boxes"][:, 2:] - rows["boxes"][:, :2]) * dataset.zooms[owners, ::-1]
        return torch.from_numpy(sides[~rows["iscrowd"]]).float()

    def _loader(self, dataset: BoxBatches, train: bool = False) -> DataLoader[Any]:
        # On a CPU the network takes ten times as long as the loading, and needs all the cores.
        busy = self.trainer is None or self.trainer.strategy.root_device.type == "cpu"
        workers = self._workers(0 if busy else None)
        if not workers:
            return self._batched(dataset, train, workers)
        # Rounding to bytes would make scores depend on the number of workers.
        return self._batched(dataset, train, workers, partial(pack, as_bytes=train), unpack)

    def unaugmented_batches(self, limit: int) -> Iterator[BoxBatch]:
        """Yield the same sample of training images at each call, as evaluation would show them."""
        plain = BoxBatches(self.dataset("train").split, self._view, None)
        return self._sampled(plain, limit)

    @property
    def network_arguments(self) -> dict[str, Any]:
        """The arguments of a network that these images decide."""
        return {"num_classes": len(self.class_names), "in_channels": self.channels}

    @property
    def export_metadata(self) -> dict[str, Any]:
        """The classes, and the preprocessing that an exported network expects."""
        steps: dict[str, Any] = {
            "channels": self.channels,
            "size": self.size,
            "resize": self.resize,
        }
        steps |= {"filter": FILTER, "fill": GREY, "pixel_range": [0, 1], "levels": self.levels}
        return asdict(self.categories) | {"preprocessing": steps}

    def example_images(self, count: int, rng: torch.Generator) -> Tensor:
        """Return noise in the shape of an evaluation batch, without touching the dataset."""
        return torch.rand(count, self.channels, *self.size, generator=rng)

    def unlabelled_dataloader(self, source: str | Path) -> tuple[list[str], DataLoader[Any]]:
        """Return the image files at or below `source`, and a loader of them in that order."""
        files = input_images(source)
        check_batch_pixels(min(self.batch_size, len(files)), self.size)
        files = readable_inputs(files, unreadable_files(files))
        sizes, _ = image_sizes(files)
        return files, self._loader(self._new_images.without_boxes(np.array(files), sizes))

    def unlabelled_sample(self, image: str | Held) -> tuple[Tensor, Boxes]:
        """Return one image on its canvas, and a target that says where it lies there."""
        return self._new_images.unlabelled_sample(image)

    @property
    def _new_images(self) -> NewCanvases:
        return NewCanvases(self.categories, self._view)

    def image_ids(self, files: list[str]) -> list[int | str]:
        """Return each file's id in the dataset's COCO files, or else its number or its name."""
        paths, root = [Path(file).absolute() for file in files], Path(self.root).expanduser()
        known: dict[str, Any] = {}
        if root.is_dir() and root.resolve() in paths[0].parent.resolve().joinpath("_").parents:
            # New images in the dataset's folders must not stop a prediction.
            data = DetectionData(**{key: getattr(self, key) for key in self.SOURCE_ARGUMENTS})
            data._lenient = True
            listing = data.listing
            for split in (listing[name] for name in SPLITS if name in listing):
                known |= zip(split.images.tolist(), split.ids.tolist(), strict=True)
        ids = [known.get(str(path.parent.resolve() / path.name)) for path in paths]
        if None not in ids:
            return ids  # type: ignore[return-value]
        return self._new_images.image_ids(files)


def _check_choice(name: str, value: str | None, choices: Any) -> None:
    if value not in (None, *get_args(choices)):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
