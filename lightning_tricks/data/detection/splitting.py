"""Working out which split each image belongs to."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from lightning_tricks.data.detection.annotations import Entry
from lightning_tricks.data.detection.layout import Layout
from lightning_tricks.data.detection.split_signs import ASIDE, Lists, Sign, Signs
from lightning_tricks.data.detection.split_tables import SETTLE_SPLIT
from lightning_tricks.data.pairing import folder_of
from lightning_tricks.data.split_names import HELD_OUT, SPLITS, split_of

SHOWN_ORIGINS = 3


@dataclass
class Members:
    """Each split's images, and the files or folders that say so.

    Without an origin for `train`, it has all the images that no other split takes.
    """

    images: dict[str, set[str]]
    origins: dict[str, list[str]] = field(default_factory=dict)

    def take(self, sign: Sign, split: str, name: str | None = None) -> None:
        self.images[split] = sign.images(name or split)
        self.origins[split] = sign.origins(name or split)


def split_entries(
    layout: Layout, entries: list[Entry], per_image: bool, lists: Lists | None
) -> tuple[dict[str, list[Entry]], dict[str, str]]:
    """Return each split's entries, and in a few words where they came from."""
    signs = Signs(layout, entries, per_image)
    members = _follow_signs(signs, lists)
    # One file that the caller chose is a whole dataset, whatever it is called.
    whole = layout.chosen and not (lists or layout.given_splits)
    if whole and signs.images in (members.images.get("val"), members.images.get("test")):
        members = Members({"train": signs.images})
    elif "train" not in members.origins:
        _spare_held_out_folders(signs, members)
    if not lists:
        _heed_tables(signs, members)
    _note_unlabelled_splits(layout, signs.images)

    real_path = _real_paths()
    held_out = {real_path(image) for split in HELD_OUT for image in members.images.get(split, ())}
    splits = defaultdict(list)
    for entry in entries:
        own = [split for split in SPLITS if entry.image in members.images.get(split, ())]
        if not own:
            layout.report.add("Left out, because it is in no split", entry.image)
            continue
        is_linked = own == ["train"] and bool(held_out) and real_path(entry.image) in held_out
        if is_linked or (own[0] == "train" and len(own) > 1 and "train" in members.origins):
            layout.report.add("Kept out of training, because it is also held out", entry.image)
        if not is_linked:
            splits[own[-1]].append(entry)
        # Choosing a model on test images would leak them, but many datasets list them twice.
        if own[-2:] == ["val", "test"]:
            splits["val"].append(entry)
            layout.report.add("In both the validation and the test split", entry.image)
    return dict(splits), {split: _in_brief(places) for split, places in members.origins.items()}


def _follow_signs(signs: Signs, lists: Lists | None) -> Members:
    """Follow the first sign that sets validation or test images apart."""
    members = Members({"train": signs.images})
    first_with_train = None
    empty = []
    for sign in signs.in_order(lists):
        train_name = "train" if sign.images("train") else "trainval"
        train = sign.images(train_name)
        # Demo datasets name their training images for validation too.
        held = [split for split in HELD_OUT if sign.images(split) not in (set(), train)]
        empty += [(s, place) for s in HELD_OUT if not sign.images(s) for place in sign.origins(s)]
        if train and (held or first_with_train is None):
            members.take(sign, "train", train_name)
            if train_name == "trainval" and "val" in held:
                members.images["train"] -= sign.images("val")
            first_with_train = sign
        if held or lists:
            for split in held:
                members.take(sign, split)
            if not train:
                members.images["train"] = members.images["train"] - sign.images(ASIDE)
            break
    if first_with_train and not first_with_train.deliberate and members.images.keys() == {"train"}:
        _doubt_the_rest(signs, first_with_train, members)
    # Where the caller chose the annotations, the lists may well be about others.
    for split, place in [] if signs.layout.chosen else empty:
        if split == "val" and split not in members.images:
            signs.layout.doubt(
                f"{place} in {signs.layout.root} should give the validation images, and gives no "
                "annotated image.",
                "Mend or remove it, or say what to use with --data.lists or --data.annotations.",
            )
        else:
            signs.layout.report.add("Not used, because it gives no annotated image", place)
    return members


def _heed_tables(signs: Signs, members: Members) -> None:
    """Keep what a table holds out from training, even where an earlier sign was followed."""
    for split in HELD_OUT:
        taken = set().union(*(members.images.get(held, ()) for held in HELD_OUT))
        stated = signs.tables.images(split)
        training = (stated & members.images["train"]) - taken
        if not training or stated == signs.images:
            continue
        if split in members.images:
            signs.layout.doubt(
                f"{signs.tables.origins(split)[0]} holds out {min(training)}, but "
                f"{members.origins[split][0]} does not.",
                SETTLE_SPLIT,
            )
        else:
            members.take(signs.tables, split)


def _doubt_the_rest(signs: Signs, sign: Sign, members: Members) -> None:
    """Beside something called `train`, with nothing held out, the rest may be meant for that."""
    if members.images["train"] | sign.images("trainval") != signs.images:
        other = next(iter(sign.origins("")), "") or "its top folder"
        train = members.origins["train"][0]
        signs.layout.doubt(
            f"{signs.layout.root} has {train}, and beside it {other}, which may be held out.",
            "Give each its split with --data.annotations or --data.images, as in "
            "'{train: a, val: b}'. To train on all, set --data.annotations '{train: .}'.",
        )
    if members.images["train"] != signs.images:
        members.images["train"] = signs.images
        members.origins["train"] += sign.origins("") + sign.origins("trainval")


def _spare_held_out_folders(signs: Signs, members: Members) -> None:
    """Keep folders such as `test` from training where the sign that was followed omits them."""
    folders = signs.folders(lambda entry: entry.image)
    taken = set().union(*(members.images.get(split, ()) for split in HELD_OUT))
    spared = set().union(*map(folders.images, (*HELD_OUT, ASIDE))) - taken
    if not spared or not members.images["train"] - spared - taken:
        return
    members.images["train"] = members.images["train"] - spared
    for split in HELD_OUT:
        if split not in members.images and folders.images(split) & spared:
            members.take(folders, split)
            members.images[split] &= spared


def _note_unlabelled_splits(layout: Layout, annotated: set[str]) -> None:
    """Name the folders that are called after a split, if no image of that name is annotated."""
    if layout.chosen:
        return
    used = {split_of(layout.relative(folder)) for folder in set(map(folder_of, annotated))}
    for folder in sorted(set(map(folder_of, layout.images))):
        if split_of(layout.relative(f"{folder}{os.sep}")) not in {None, *used}:
            layout.report.add("Not used, because none of its images is annotated", folder)


def _real_paths() -> Callable[[str], str]:
    """Return `realpath`, but quick for many files in few folders."""
    real_folder = cache(os.path.realpath)

    def real_path(path: str) -> str:
        if os.path.islink(path):  # noqa: PTH114  A Path costs as much again.
            return os.path.realpath(path)
        folder, name = os.path.split(path)
        return f"{real_folder(folder)}{os.sep}{name}"

    return real_path


def _in_brief(places: list[str]) -> str:
    text = ", ".join(place or "." for place in places[:SHOWN_ORIGINS])
    more = len(places) - SHOWN_ORIGINS
    return f"{text} and {more:,} more" if more > 0 else text
