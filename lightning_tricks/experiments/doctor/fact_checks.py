"""Checks on a DataModule that describes its images with `facts()`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from lightning_tricks.data.decoding import read_image
from lightning_tricks.data.facts import DataFacts, SplitFacts
from lightning_tricks.experiments.doctor import duplicates
from lightning_tricks.experiments.doctor.findings import Finding

IMBALANCE = 10
# Searching more pairs of thumbnails, or decoding more files for them, takes minutes.
MAX_PAIRS = 2 * 10**9
MAX_FILES = 5_000
DECODED_SIZE = (4 * duplicates.THUMBNAIL, 4 * duplicates.THUMBNAIL)


def check_facts(facts: DataFacts) -> Iterator[Finding]:
    sizes = ", ".join(f"{len(split.names):,} {name}" for name, split in facts.splits.items())
    yield Finding("ok", "counts", f"{sizes} images; {len(facts.class_names):,} classes.")
    if facts.annotation_notes:
        yield Finding("note", "annotations", facts.annotation_notes)
    yield balance(facts.class_names, facts.class_counts, facts.balance_remedy)
    if "val" not in facts.splits:
        yield Finding("note", "counts", "Nothing is validated. Set --data.val_fraction.")
    if len(facts.splits) == 1:
        yield Finding("skipped", "duplicates", "No image is held out.")
    for name in facts.splits:
        if name != "train":
            yield from _duplicates(name, facts.splits[name], facts.splits["train"])


def balance(names: Sequence[object], counts: Sequence[int], remedy: str) -> Finding:
    if len(names) < 2:
        return Finding("skipped", "balance", "There is only one class.")
    rare = counts.index(min(counts))
    common = counts.index(max(counts))
    if rare == common:
        return Finding("ok", "balance", f"Each class has {counts[rare]:,} examples.")
    text = (
        f"Class {names[rare]!r} has {counts[rare]:,} examples and "
        f"class {names[common]!r} has {counts[common]:,}."
    )
    if counts[common] >= IMBALANCE * counts[rare]:
        return Finding("note", "balance", f"{text} That is imbalanced. {remedy}")
    return Finding("ok", "balance", text)


def _duplicates(split: str, held: SplitFacts, known: SplitFacts) -> Iterator[Finding]:
    twins = duplicates.equal_rows(held.keys.tolist(), known.keys.tolist())
    obstacle = _obstacle_to_thumbnails(held, known)
    if obstacle is None:
        from_files = held.decoded is None or known.decoded is None
        small = [_thumbnails(part, from_files) for part in (held, known)]
        twins = duplicates.lookalikes(*small) | twins

    if twins:
        yield duplicates.leak(split, twins, held.names, known.names)
    else:
        relation = "is identical to" if obstacle else "looks the same as"
        yield Finding("ok", "duplicates", f"No {split} image {relation} a training image.")
    if obstacle:
        text = f"Resized or re-saved copies in {split} were not looked for: {obstacle}"
        yield Finding("skipped", "near duplicates", text)


def _obstacle_to_thumbnails(held: SplitFacts, known: SplitFacts) -> str | None:
    if len(held.names) * len(known.names) > MAX_PAIRS:
        return f"there are over {MAX_PAIRS:,} pairs of images."
    if held.decoded is not None and known.decoded is not None:
        return None
    names = [*held.names, *known.names]
    if len(names) <= MAX_FILES and all(Path(name).is_file() for name in names):
        return None
    return "the images are not in memory. Set a small --data.image_size to have them checked."


def _thumbnails(split: SplitFacts, from_files: bool) -> Tensor:
    if from_files or split.decoded is None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            batches = list(pool.map(_read_small, split.names))
    elif isinstance(split.decoded, Tensor):
        batches = list(split.decoded.split(256))
    else:
        batches = [image[None] for image in split.decoded]
    return torch.cat([duplicates.thumbnails(batch) for batch in batches])


def _read_small(path: str) -> Tensor:
    return read_image(path, 1, DECODED_SIZE)[None]
