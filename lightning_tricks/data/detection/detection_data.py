"""The DataModule for object detection."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import Self

from lightning_tricks.data.decoding import Size, as_size, image_size
from lightning_tricks.data.detection.annotations import Report
from lightning_tricks.data.detection.batches import BoxBatch, BoxBatches, as_fetched
from lightning_tricks.data.detection.boxed import BOX, BoxedImages
from lightning_tricks.data.detection.canvas import BoxAugmentation, Resize
from lightning_tricks.data.detection.checking import SizeMismatch, checked, refuse_heavy_losses
from lightning_tricks.data.detection.coco import paused_collector
from lightning_tricks.data.detection.layout import Format, Layout
from lightning_tricks.data.detection.scenes import digit_scenes
from lightning_tricks.data.detection.splitting import split_entries
from lightning_tricks.data.facts import DataFacts
from lightning_tricks.data.folders import input_images
from lightning_tricks.data.labelled import read_class_names
from lightning_tricks.data.limits import check_batch_pixels
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.ordered_sides import shuffled_sides
from lightning_tricks.data.sides import Sides, SplitSettings, sides_by_content
from lightning_tricks.data.split_data import SplitData
from lightning_tricks.data.split_names import SPLITS
from lightning_tricks.reporting.box_plots import plot_boxed_images
from lightning_tricks.reporting.publish import run_folder
from lightning_tricks.storage.files import write_text

REPORTED_PLACES = 20
PLOTTED_IMAGES = 6
MILD = BoxAugmentation()


@dataclass(frozen=True)
class Categories:
    """The names of a detector's classes, and the id under which each is reported."""

    classes: list[str]
    category_ids: list[int]

    @classmethod
    def read(cls, state: dict[str, Any]) -> Self:
        """Take them from a stored state, trusting nothing about it."""
        classes = read_class_names(state)
        ids = state.get("category_ids")
        if not (isinstance(ids, list | tuple) and len(ids) == len(classes)):
            raise ValueError("The stored category_ids must be a list with one for each class.")
        if not all(isinstance(each, int | str) for each in ids):
            raise ValueError("The stored category_ids must be integers or names.")
        return cls(classes, list(ids))


class DetectionData(SplitData):
    """Images in [0, 1] as float NCHW batches, with a list of `boxes` and `labels` for each.

    COCO JSON, Pascal VOC XML and YOLO txt annotations are recognised below `root`. The classes
    and a record of the split are saved in checkpoints. The dataset is never written to.

    Args:
        root: A folder with images and annotations, or `digits` for scenes made of digits.
        batch_size: Images in a batch, in each process.
        val_fraction: Share of the images held out for validation when there is no such split.
            Each image's content decides its side, so the share is met on average.
        split_seed: Seed of that choice. It is apart from the run's seed, so that runs compare.
        image_size: Side, or height and width, of the canvas into which images are fitted.
        channels: 1 or 3.
        augmentation: What happens to training images; None only resizes them.
        annotations: The file or folder to read, or one for each of `train`, `val` and `test`.
        images: The folder of the images, or one for each split.
        names: A file of class names, for YOLO and VOC annotations.
        lists: For each split, the text files that name its images.
        annotation_format: The format to read where one folder holds several.
        on_size_mismatch: Where an annotation states another size than its image has, `drop` the
            image, `rescale` the boxes or `keep` them.
        memory_limit_gb: A split that is larger than this when decoded is streamed from disk.
        num_workers: Processes that prepare batches; by default none for a model on the CPU, and
            otherwise the free cores, up to 8.
        verify: Decode a streamed split once at the start, to name a broken file.
        resize: `letterbox` keeps an image's proportions, and `stretch` fills the canvas. By default
            it is the restored run's, or else the network's, which Darknet weights decide.
    """

    SOURCE_ARGUMENTS = (
        "root",
        "annotations",
        "images",
        "names",
        "lists",
        "annotation_format",
        "on_size_mismatch",
    )
    TEST_REMEDY = "name one with `annotations` or `lists`"

    def __init__(
        self,
        root: str | Path = "digits",
        batch_size: int = 16,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        image_size: int | tuple[int, int] = 416,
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
        verify: bool = False,
        resize: Resize | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers)
        if not 0 <= val_fraction <= 1:
            raise ValueError(f"val_fraction must be from 0 to 1, not {val_fraction}")
        for given in annotations, images, lists:
            if isinstance(given, dict) and not given.keys() <= set(SPLITS):
                raise ValueError(f"Splits are called train, val and test, not {list(given)}.")
        if channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, not {channels!r}")
        if resize not in (None, *get_args(Resize)):
            raise ValueError(f"resize must be letterbox or stretch, not {resize!r}")
        self._chosen_resize = resize
        self._restored_resize: Resize | None = None
        self._network_resize: Resize | None = None
        self.val_fraction, self.split_seed = val_fraction, split_seed
        self.size: Size = as_size(image_size)
        self.channels, self.augmentation, self.verify = channels, augmentation, verify
        self.annotations, self.images, self.names, self.lists = annotations, images, names, lists
        self.annotation_format, self.on_size_mismatch = annotation_format, on_size_mismatch
        self.memory_limit_gb = memory_limit_gb
        #: What was clipped, dropped or assumed in reading the dataset.
        self.report = Report()
        self._restored: Categories | None = None
        self._reported = False

    @cached_property
    def _read(self) -> tuple[dict[str, BoxedImages], Categories]:
        root = Path(self.root).expanduser()
        if not root.is_dir():
            if self.root != "digits":
                raise FileNotFoundError(f"The data root {self.root!r} is not a folder, or digits.")
            return digit_scenes(), Categories(list("0123456789"), list(range(10)))
        self.report = report = Report()
        with paused_collector():
            layout = Layout(root.resolve(), self.annotations, self.images)
            found = layout.read(self.annotation_format, self.names, report)
            listed = split_entries(layout, found.entries, self.lists, report)
            splits = {
                name: checked(entries, found, self.on_size_mismatch, report)
                for name, entries in listed.items()
            }
        refuse_heavy_losses(report, sum(map(len, splits.values())))
        if not found.classes:
            raise ValueError(f"The annotations in {root} name no class and hold no box.")
        return splits, Categories(found.classes, found.category_ids)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self._read_root)

    def _read_root(self) -> dict[str, BoxedImages]:
        return self._read[0]

    def _listing_of(self, source: dict[str, Any]) -> Listing:
        return DetectionData(**source).listing

    @property
    def settings(self) -> SplitSettings:
        return SplitSettings.of(self.val_fraction, self.split_seed)

    def _rule(self) -> Sides:
        keys = self.listing.identities("train").keys
        # An image shows any number of classes, so they have no say in its side.
        one_class = np.zeros(len(keys), np.int64)
        return sides_by_content(keys, one_class, self.settings, "val" in self.listing)

    def _ordered_rule(self, listing: Listing, settings: SplitSettings) -> Sides:
        return shuffled_sides(listing.count("train"), settings, "val" in listing)

    @property
    def categories(self) -> Categories:
        return self._restored or self._read[1]

    @property
    def class_names(self) -> list[str]:
        return self.categories.classes

    @property
    def resize(self) -> Resize:
        return self._chosen_resize or self._restored_resize or self._network_resize or "letterbox"

    def setup(self, stage: str) -> None:
        network = getattr(self.trainer.lightning_module, "network", None) if self.trainer else None
        if getattr(network, "resize", None) in get_args(Resize):
            self._network_resize = network.resize  # type: ignore[union-attr]
        self._forget_other_resizing()
        super().setup(stage)

    def _forget_other_resizing(self) -> None:
        if any(dataset.resize != self.resize for _, dataset in self._datasets.values()):
            self._datasets.clear()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.categories) | {"resize": self.resize, "split": self._split_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restored = Categories.read(state_dict)
        resize = state_dict.get("resize", "letterbox")
        if resize not in get_args(Resize):
            raise ValueError("The stored resize must be letterbox or stretch.")
        self._restore_split(state_dict)
        self._restored_resize = resize
        self._forget_other_resizing()
        if self._datasets and self.class_names != restored.classes:
            self._datasets.clear()
        self._restored = restored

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

    def _show_report(self) -> None:
        text, self._reported = self.report.text(REPORTED_PLACES), True
        if self.trainer and self.trainer.is_global_zero and text != self.report.text():
            write_text(path := run_folder(self.trainer) / "data_report.txt", self.report.text())
            text += f"\nAll of them are in {path}."
        if text:
            rank_zero_warn(f"In {self.root}:\n{text}")

    def _load_split(self, name: str) -> BoxBatches:
        split = self._split(name).relabel(self.class_names)
        check_batch_pixels(min(self.batch_size, len(split)), self.size)
        if not self._reported:
            self._show_report()
        augmentation = self.augmentation if name == "train" else None
        dataset = BoxBatches(split, self.channels, self.size, self.resize, augmentation)
        fits = dataset.decoded_bytes <= self.memory_limit_gb * 1e9
        if fits or self.verify:
            dataset.decode_all(keep=fits)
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
        return self._batched(dataset, train, self._workers(0 if busy else None), as_fetched)

    @property
    def network_arguments(self) -> dict[str, Any]:
        """The arguments of a network that these images decide."""
        return {"num_classes": len(self.class_names), "in_channels": self.channels}

    @property
    def export_metadata(self) -> dict[str, Any]:
        """The classes, and the preprocessing that an exported network expects."""
        steps = {"channels": self.channels, "size": self.size, "resize": self.resize}
        return asdict(self.categories) | {
            "preprocessing": steps | {"fill": 0.5, "pixel_range": [0, 1]}
        }

    def example_images(self, count: int, rng: torch.Generator) -> Tensor:
        """Return noise in the shape of an evaluation batch, without touching the dataset."""
        return torch.rand(count, self.channels, *self.size, generator=rng)

    def unlabelled_dataloader(self, source: str | Path) -> tuple[list[str], DataLoader[Any]]:
        """Return the image files at or below `source`, and a loader of them in that order."""
        files = input_images(source)
        check_batch_pixels(min(self.batch_size, len(files)), self.size)
        sizes, none = np.array(list(map(image_size, files))), np.zeros(0, BOX)
        split = BoxedImages.of(np.array(files), sizes, np.zeros(0), none, self.class_names)
        return files, self._loader(BoxBatches(split, self.channels, self.size, self.resize, None))

    def image_ids(self, files: list[str]) -> list[int | str]:
        """Return each file's id in the dataset's COCO files, or else its number or its name."""
        paths, root = [Path(file).absolute() for file in files], Path(self.root).expanduser()
        known: dict[str, Any] = {}
        if root.is_dir() and root.resolve() in paths[0].parent.resolve().joinpath("_").parents:
            for split in self._read[0].values():
                known |= zip(split.images.tolist(), split.ids.tolist(), strict=True)
        ids = [known.get(str(path.parent.resolve() / path.name)) for path in paths]
        if None not in ids:
            return ids  # type: ignore[return-value]
        names = [int(path.stem) if path.stem.isdecimal() else path.stem for path in paths]
        return names if len(set(names)) == len(names) else list(files)
