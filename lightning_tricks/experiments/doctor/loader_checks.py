"""Checks on anybody's data, by the samples that its loaders give."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities import is_overridden

from lightning_tricks.experiments.doctor import duplicates
from lightning_tricks.experiments.doctor.fact_checks import balance
from lightning_tricks.experiments.doctor.findings import Finding
from lightning_tricks.experiments.doctor.readings import Reading, read
from lightning_tricks.experiments.doctor.samples import UnclearBatchError

Source = LightningDataModule | LightningModule
SECOND_PASS_SAMPLES = 256
# Whole numbers with fewer samples for each value are taken for a regression's targets.
SAMPLES_PER_CLASS = 10


def check_loaders(source: Source) -> Iterator[Finding]:
    """Check a DataModule, or a module with loaders of its own, which is set up for `fit`."""
    loaders = _flattened(source.train_dataloader())
    try:
        train = read(loaders)
    except UnclearBatchError as error:
        for check in "counts", "inputs", "balance", "duplicates":
            yield Finding("skipped", check, f"The samples cannot be told apart: {error}.")
        return
    if not train:
        yield Finding("fault", "counts", "The training loader gives no samples.")
        return
    yield _count("train", train)
    yield _finite("train", train)
    yield _balance(train)

    second_pass = read(loaders, SECOND_PASS_SAMPLES)
    is_random = not set(second_pass.keys) <= set(train.keys)
    splits = [split for split in ("val", "test") if _has_loader(source, split)]
    if not splits:
        yield Finding("skipped", "duplicates", "There is no val_dataloader or test_dataloader.")
    for split in splits:
        yield from _check_held_out(source, split, train, is_random)


def _flattened(loaders: Any) -> list[Iterable[Any]]:
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
    return [loader for loader in combined.flattened if loader is not None]


def _has_loader(source: Source, split: str) -> bool:
    parent = LightningModule if isinstance(source, LightningModule) else LightningDataModule
    return is_overridden(f"{split}_dataloader", source, parent)


def _check_held_out(
    source: Source, split: str, train: Reading, is_random: bool
) -> Iterator[Finding]:
    try:
        if split == "test":
            source.setup("test")
        held = read(_flattened(getattr(source, f"{split}_dataloader")()))
    except Exception as error:
        # `fit` never asks for the test data, which need not be here yet.
        if split != "test" and not isinstance(error, UnclearBatchError):
            raise
        yield Finding("skipped", "duplicates", f"The {split} samples could not be read: {error!r}")
        return
    if not held:
        yield Finding("skipped", "duplicates", f"The {split} loader gives no samples.")
        return
    yield _count(split, held)
    if held.not_finite:
        yield _finite(split, held)
    yield _duplicates(split, held, train, is_random)


def _count(split: str, reading: Reading) -> Finding:
    if reading.is_whole:
        return Finding("ok", "counts", f"{len(reading):,} {split} samples.")
    return Finding("note", "counts", f"Only the first {len(reading):,} {split} samples were read.")


def _finite(split: str, reading: Reading) -> Finding:
    if reading.not_finite:
        text = f"{reading.not_finite:,} of {len(reading):,} {split} samples hold NaN or infinity."
        return Finding("fault", "inputs", f"{text} Fill or drop those values.")
    if reading.shapes == {()}:
        return Finding("skipped", "inputs", "They are texts, with no numbers to check.")
    if not reading.is_whole:
        return Finding("note", "inputs", "Those read are finite, and the rest are unchecked.")
    return Finding("ok", "inputs", f"All {split} inputs are finite.")


def _balance(train: Reading) -> Finding:
    labels = list(train.classes)
    if None in labels or len(labels) * SAMPLES_PER_CLASS > len(train):
        return Finding("skipped", "balance", "The labels do not look like one class a sample.")
    if not train.is_whole:
        return Finding("skipped", "balance", "Not all training samples were read.")
    return balance(labels, list(train.classes.values()), "Weight the loss or the sampler.")


def _duplicates(split: str, held: Reading, train: Reading, is_random: bool) -> Finding:
    places = ", ".join(sorted(train.compared))
    twins = duplicates.equal_rows(held.keys, train.keys)
    are_images = held.has_images and train.has_images
    if are_images:
        small = [torch.stack(reading.thumbnails) for reading in (held, train)]
        twins = duplicates.lookalikes(*small) | twins
    method = f"Compared {'as images' if are_images else 'exactly'}: {places}."

    if twins and train.is_discrete and _repeats_as_often(train, len(twins) / len(held)):
        text = (
            f"{len(twins):,} of {len(held):,} {split} samples equal a training sample, and "
            "training samples equal each other about as often. Inputs with few values can do that "
            "by chance. If they are copies, remove them before splitting."
        )
        return Finding("note", "duplicates", f"{text}\n{method}")
    if twins:
        found = duplicates.leak(split, twins, _names(split, held), _names("train", train))
        return found._replace(message=f"{found.message}\n{method}")
    if reason := _reason_for_blindness(split, held, train, is_random, are_images):
        return Finding("skipped", "duplicates", f"None were seen, but {reason}.")
    return Finding("ok", "duplicates", f"No {split} sample is also a training sample. {method}")


def _repeats_as_often(train: Reading, share: float) -> bool:
    repeated = sum(count for count in Counter(train.keys).values() if count > 1)
    return share <= 2 * repeated / len(train)


def _names(split: str, reading: Reading) -> list[str]:
    return [f"{split} sample {row}" for row in range(len(reading))]


def _reason_for_blindness(
    split: str, held: Reading, train: Reading, is_random: bool, are_images: bool
) -> str | None:
    """Say why a copy could have gone unseen, if it could."""
    if not (held.is_whole and train.is_whole):
        return f"only {len(train):,} train and {len(held):,} {split} samples were compared"
    if is_random:
        return (
            "the training loader gives other samples on each pass. Run this once without its "
            "augmentation or random draws"
        )
    if are_images:
        return None
    differ_in_shape = held.shapes.isdisjoint(train.shapes) and len(train.shapes) == 1
    if differ_in_shape or len(held.compared) != len(train.compared):
        return f"the {split} and the training inputs differ in form, so none could be equal"
    return None
