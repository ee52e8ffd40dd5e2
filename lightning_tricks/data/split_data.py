"""What the DataModules share: three splits, a record of them, and a loader for each."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn, suggested_max_num_workers
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_tricks.data.amounts import FEWEST_VAL_IMAGES, USUAL_VAL_SHARE, val_fraction_for
from lightning_tricks.data.division import Division, Part
from lightning_tricks.data.facts import SplitFacts
from lightning_tricks.data.identities import Identities, Keys
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.loading import StagedLoader, Stages, start_method, unchanged
from lightning_tricks.data.report import UNREADABLE, Report
from lightning_tricks.data.resumable import ResumableLoader
from lightning_tricks.data.sides import Sides, SplitSettings, share_met_exactly
from lightning_tricks.data.split_names import HELD_OUT, SPLITS
from lightning_tricks.data.split_record import SplitRecord
from lightning_tricks.data.summary import DataSummary, SplitSummary
from lightning_tricks.data.unrecorded_split import UnrecordedSplit, rebuild_split
from lightning_tricks.data.verifying import readable_rows
from lightning_tricks.reporting.publish import run_folder
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.described import Described
from lightning_tricks.storage.files import write_text
from lightning_tricks.storage.paths import PathLike

REPORTED_PLACES = 20


class SplitData(Described, LightningDataModule):
    """Serves `train`, `val` and `test` from datasets that hand out whole batches.

    Its state records the split that trained. With that state restored, known images keep their
    side, and `val` and `test` leave out whatever the run has trained on.
    """

    #: The arguments that decide which images are listed.
    SOURCE_ARGUMENTS: tuple[str, ...] = ("root",)
    #: How to get a test split.
    TEST_REMEDY = ""

    config_section = "data"
    val_fraction: float | Literal["auto"]
    split_seed: int

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: PathLike | IO[bytes], trust: Collection[str] = (), **kwargs: Any
    ) -> Self:
        """Rebuild a run's data, with its classes and its split.

        Args:
            checkpoint_path: A file, a URL that fsspec opens, or a binary stream.
            trust: Packages whose classes the checkpoint may name, beside the known ones.
            **kwargs: Constructor arguments that replace the stored ones, such as `root`.
        """
        checkpoint = Checkpoint.read(checkpoint_path)
        data = cls.rebuilt(checkpoint, trust, kwargs)
        checkpoint.restore_data(data)
        return data

    def __init__(self, root: str | Path, batch_size: int, num_workers: int | None) -> None:
        super().__init__()
        self.record_arguments(logger=False)
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, not {batch_size}")
        self.root = str(root)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self._history: SplitRecord | UnrecordedSplit | None = None
        self._stage: str | None = None
        self._served: Identities | None = None
        self._kept: dict[str, Keys] = {}
        self._datasets: dict[str, tuple[Part, Any]] = {}
        self._warned: set[str] = set()
        #: What was left out, clipped or assumed in reading the dataset.
        self.report = Report()
        self._unreadable: set[str] = set()
        self._shown_report = ""
        self._shown_summary = ""

    # What a kind of dataset provides.

    @cached_property
    def listing(self) -> Listing:
        raise NotImplementedError

    @property
    def settings(self) -> SplitSettings:
        raise NotImplementedError

    @property
    def class_names(self) -> list[str]:
        raise NotImplementedError

    def _rule(self) -> Sides:
        """Return the side of each listed training image, for a new run."""
        raise NotImplementedError

    def _ordered_rule(self, listing: Listing, settings: SplitSettings) -> Sides:
        """Return the sides that a run of format 1 gave those images."""
        raise NotImplementedError

    def _sign_of_change(self, run: UnrecordedSplit, listed: Any, trained: Any) -> str | None:
        """Say what shows that a run of format 1 did not have these images."""
        newer = run.newer_file(listed.images)
        return f"{newer} is newer than the checkpoint" if newer else None

    def _listing_of(self, source: dict[str, Any]) -> Listing:
        """Return the images that other values of `SOURCE_ARGUMENTS` give."""
        raise NotImplementedError

    def summary(self) -> DataSummary | None:
        """Say how the dataset was read. `fit` prints this before training."""
        return None

    def _load_split(self, name: str) -> Any:
        """Return a dataset of `_split(name)`, less the rows that it hands to `_leave_out`."""
        raise NotImplementedError

    def _loader(self, dataset: Any, train: bool = False) -> DataLoader[Any]:
        raise NotImplementedError

    # The splits.

    def _val_share(self) -> float:
        if self.val_fraction != "auto":
            return self.val_fraction
        # A run keeps its share when images are added, so that none changes sides.
        if isinstance(self._history, SplitRecord):
            return self._history.settings.val_fraction
        count = self.listing.count("train")
        share = val_fraction_for(count)
        if not 1 < count <= FEWEST_VAL_IMAGES / USUAL_VAL_SHARE:
            return share
        # In a small set, chance could halve the number of images that a share gets.
        return share_met_exactly(self.listing.identities("train").keys, share, self.split_seed)

    @cached_property
    def _division(self) -> Division:
        if not isinstance(self._history, UnrecordedSplit):
            return Division(self.listing, self.settings, self._rule, self._history)
        listing = self._listing_then(self._history)
        if listing is None:
            return Division(self.listing, self.settings, self._rule)
        record, refusal = rebuild_split(
            self._history, listing, self._ordered_rule, self._sign_of_change
        )
        return Division(self.listing, self.settings, self._rule, record, refusal)

    def _listing_then(self, run: UnrecordedSplit) -> Listing | None:
        """Find the images of a run of format 1 where they were, or else at today's root."""
        now = {name: getattr(self, name) for name in self.SOURCE_ARGUMENTS}
        then = now | run.source(self.SOURCE_ARGUMENTS)
        for source in then, then | {"root": self.root}, now:
            listing = self.listing if source == now else self._listing_of(source)
            if listing.exists():
                return listing
        if self.listing.is_apart("test"):
            rank_zero_warn(
                f"The run kept no record of its split and {then['root']} is gone, so the test "
                "images are assumed to be new to it."
            )
        return None

    def _part(self, name: str) -> Part:
        if name not in SPLITS:
            raise ValueError(f"Splits are called train, val and test, not {name!r}.")
        part = self._division.part(name)
        if self._unreadable and len(part.rows):
            files = self.listing[part.source].images[part.rows]
            if files.ndim == 1:
                part = replace(part, rows=part.rows[~np.isin(files, list(self._unreadable))])
        if name in self._kept:
            kept = np.isin(self._division.identities(part).keys, self._kept[name])
            return replace(part, rows=part.rows[kept])
        return part

    def share_seen_by(self, state: Mapping[str, Any]) -> float:
        """Return the share of the validation images that another run's state records as trained."""
        recorded = state.get("split")
        if not (isinstance(recorded, dict) and "trained" in recorded and self.has_split("val")):
            return 0.0
        images = self._division.identities(self._part("val"))
        return float(SplitRecord.read(recorded).leaks(images, "val").mean())

    def has_split(self, name: str) -> bool:
        """Tell whether `train`, `val` or `test` has any images."""
        return len(self._part(name).rows) > 0

    @property
    def splits(self) -> Mapping[str, Any]:
        """The images, before decoding, of those of the root's splits that have any."""
        names = [name for name in SPLITS if not self.listing.is_apart(name)]
        return {name: self._split(name) for name in names if self.has_split(name)}

    def _split(self, name: str) -> Any:
        part = self._part(name)
        if len(part.rows):
            return self.listing[part.source].select(part.rows)
        if part.left_out:
            raise ValueError(
                f"The run trained on all {part.left_out:,} image(s) of this {name} split, so none "
                f"is left to score: {self._cause()}. Undo that, or give it images that are new."
            )
        if name == "val" and self.settings.validates("val" in self.listing):
            raise ValueError(
                f"{self.root} has no val split, and no image to spare for one: each class keeps a "
                "training image, and copies of an image share a side. Add different images."
            )
        remedy = self.TEST_REMEDY if name == "test" else "set val_fraction"
        raise ValueError(f"{self.root} has no {name} split. Add one, or {remedy}.")

    def _cause(self) -> str:
        record = self._division.record
        changes = self.settings.changes_since(record.settings) if record else []
        return ", ".join(changes) or "they were among its training files"

    def sample_keys(self, split: str) -> Keys:
        """Return a hash of the content of each image of a split, in the order of its dataset."""
        if split in HELD_OUT and self.has_split(split):
            # Only loading shows which images are left out.
            self.dataset(split)
        return self._division.identities(self._part(split)).keys

    def trained_keys(self) -> Keys:
        """Return the keys of all images that the run is known to have trained on."""
        record = self._history if isinstance(self._history, SplitRecord) else self._division.record
        return np.unique(record.trained.keys) if record else np.zeros(0, np.int64)

    def keep_only(self, split: str, keys: ArrayLike | None) -> None:
        """Score only those images of `val` or `test` that have one of `keys`. None undoes that."""
        if split not in HELD_OUT:
            raise ValueError(f"Only val and test can be narrowed, not {split!r}.")
        if keys is None:
            self._kept.pop(split, None)
            return
        keys = np.asarray(keys, np.int64)
        if not np.isin(self._division.identities(self._division.part(split)).keys, keys).any():
            raise ValueError(f"None of those images is in the {split} split of {self.root}.")
        self._kept[split] = keys

    def dataset(self, name: str) -> Any:
        """Return a split, loading it on first use."""
        part = self._part(name)
        if name not in self._datasets or not self._datasets[name][0].same_images(part):
            # Free the old images before the new ones come.
            self._datasets.pop(name, None)
            loaded = self._load_split(name)
            part = self._part(name)
            self._datasets[name] = part, loaded
            if self._stage != "fit":
                self._warn_of_report()
        if part.left_out and name not in self._warned:
            self._warned.add(name)
            rank_zero_warn(
                f"Left {part.left_out:,} image(s) out of the {name} split, because the run "
                f"trained on them: {self._cause()}. {len(part.rows):,} remain."
            )
        return self._datasets[name][1]

    def _leave_out(self, images: NDArray, errors: dict[int, str]) -> NDArray[np.intp]:
        """Drop a split's unreadable images, given their errors by row. Return the other rows."""
        lost = Report()
        for error in errors.values():
            lost.add(UNREADABLE, error)
        lost.refuse_heavy_losses({UNREADABLE: "Replace or remove them."}, len(images) - len(errors))
        for row, error in errors.items():
            self._unreadable.add(str(images[row]))
            self.report.add(UNREADABLE, error)
        return readable_rows(len(images), errors)

    def _split_summaries(self, origins: Mapping[str, str]) -> dict[str, SplitSummary]:
        """Count each split's images. `origins` says where the listed splits came from."""
        summaries = {}
        for name in filter(self.has_split, SPLITS):
            part = self._part(name)
            origin = f"from {origins.get(part.source, self.root)}"
            if part.source != name:
                fold = self.settings.fold
                setting = f"fold {fold}" if fold else f"val_fraction {self.val_fraction}"
                origin = f"held out of the training images ({setting})"
            summaries[name] = SplitSummary(len(part.rows), origin)
        return summaries

    def _warn_of_report(self) -> None:
        """List what was left out or assumed, if there is anything new."""
        whole = self.report.text()
        if whole == self._shown_report:
            return
        self._shown_report = whole
        text = self.report.text(REPORTED_PLACES)
        if self.trainer and self.trainer.is_global_zero and text != whole:
            path = run_folder(self.trainer) / "data_report.txt"
            write_text(path, whole)
            text += f"\nAll of them are in {path}."
        rank_zero_warn(f"In {self.root}:\n{text}")

    def image_names(self, split: str) -> list[str]:
        """Return each image's file, or else its number."""
        images = self._split(split).images
        on_disk = images.ndim == 1
        return images.tolist() if on_disk else [f"image {row}" for row in range(len(images))]

    def _split_facts(self, name: str, decoded: Tensor | list[Tensor] | None) -> SplitFacts:
        return SplitFacts(self.image_names(name), self.sample_keys(name), decoded)

    def setup(self, stage: str) -> None:
        self._stage = stage
        self._served = None
        if stage == "fit":
            # A fault in any split should show now, not after hours of training.
            for name in ("train", *filter(self.has_split, HELD_OUT)):
                self.dataset(name)
            summary = str(self.summary() or "")
            if summary != self._shown_summary:
                self._shown_summary = summary
                rank_zero_info(summary)
            self._warn_of_report()

    # The record.

    def _split_state(self) -> dict[str, Any] | None:
        return self._history.state() if self._history else None

    def _restore_split(self, state_dict: Mapping[str, Any]) -> None:
        history = self._read_history(state_dict)
        running = self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING
        if not running or self._served is None:
            self._adopt(history)
            return
        # The Trainer took its loader before it restored this state, and will go on with it.
        restored_before = self._division.record is not None
        if isinstance(history, UnrecordedSplit) and not restored_before:
            self._adopt(history)
            history = self._division.record
        if isinstance(history, SplitRecord):
            self._adopt(history.also_trained_on(self._served))

    def _adopt(self, history: SplitRecord | UnrecordedSplit | None) -> None:
        if history != self._history:
            self._history = history
            self._warned.clear()
            vars(self).pop("_division", None)

    def _read_history(self, state_dict: Mapping[str, Any]) -> SplitRecord | UnrecordedSplit | None:
        if "split" not in state_dict:
            # Format 1, whose own arguments only an earlier call can have brought.
            if isinstance(self._history, UnrecordedSplit):
                return self._history
            return UnrecordedSplit(dict(self.hparams))
        state = state_dict["split"]
        if state is None:
            return None
        if isinstance(state, dict) and "format_1" in state:
            return UnrecordedSplit.read(state["format_1"])
        return SplitRecord.read(state)

    def _is_training(self) -> bool:
        """Tell training from other uses of its images, such as refitting BatchNorm."""
        stage = self.trainer.state.fn if self.trainer else self._stage
        if stage is None:
            return self._history is None
        return stage == "fit"

    # The loaders.

    def _workers(self, default: int | None = None) -> int:
        """Return the caller's choice, or else the default, or else the free cores up to 8."""
        free_cores = suggested_max_num_workers(self.trainer.num_devices if self.trainer else 1)
        return next(n for n in (self.num_workers, default, min(8, free_cores)) if n is not None)

    def _device(self) -> torch.device:
        """Return where batches are finished. A Trainer that is done has left the device."""
        if self.trainer is None or self.trainer.state.stopped:
            return torch.device("cpu")
        return self.trainer.strategy.root_device

    def _batched(
        self,
        dataset: Any,
        train: bool,
        workers: int,
        finish: Callable[[Any], Any] = unchanged,
        on_device: Callable[[Any], Any] = unchanged,
    ) -> DataLoader[Any]:
        """Return a loader. Workers `finish` a batch, which `on_device` gets once it is moved."""
        share = math.ceil(len(dataset) / (self.trainer.world_size if self.trainer else 1))
        # A batch that needs nothing more is moved by the Trainer, through the module's hooks.
        device = torch.device("cpu") if on_device is unchanged else self._device()
        workers = min(workers, math.ceil(share / self.batch_size))
        return (ResumableLoader if train else StagedLoader)(
            dataset,
            batch_size=self.batch_size,
            shuffle=train,
            # A last batch of a few images is a noisy step, and one image breaks BatchNorm.
            drop_last=train and share > self.batch_size,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context=start_method(workers),
            collate_fn=Stages(finish, on_device, device),
            pin_memory=self._device().type == "cuda",
        )

    def _sampled(self, dataset: Any, limit: int) -> Iterator[Any]:
        rows = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        for batch in rows[:limit].split(self.batch_size):
            yield dataset.__getitems__(batch.tolist())

    def train_dataloader(self) -> DataLoader[Any]:
        loader = self._loader(self.dataset("train"), train=True)
        if self._is_training():
            self._history = self._division.record_after_training()
            self._served = self._division.identities(self._part("train"))
        return loader

    def val_dataloader(self) -> Any:
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        if fitting and not self.has_split("val") and not self._part("val").left_out:
            return []
        return self._loader(self.dataset("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.dataset("test"))
