"""Working out which split each image belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lightning_tricks.data.detection.annotations import Entry, Report
from lightning_tricks.data.detection.layout import Layout
from lightning_tricks.data.detection.matching import SPLIT_WORD, folder_of, split_of
from lightning_tricks.data.detection.yolo_txt import read_lines, read_yaml
from lightning_tricks.data.split_names import HELD_OUT, SPLITS

LIST_NAME = re.compile(rf"[\d_-]*{SPLIT_WORD.pattern}[\d_-]*(list|files|images)?\.txt")
Lists = Mapping[str, str | Sequence[str]]
Members = dict[str, set[str]]


def split_entries(
    layout: Layout, entries: list[Entry], lists: Lists | None, report: Report
) -> dict[str, list[Entry]]:
    """Follow the first sign that sets validation or test images apart. Without one, all train."""
    images = {entry.image for entry in entries}
    members: Members = {"train": images}
    for found in _signs(layout, entries, lists, report):
        found = {split: paths & images for split, paths in found.items() if paths & images}
        train = found.pop("train", None) or found.get("trainval", set())
        # Demo datasets name their training images for validation too.
        held = {split: found[split] for split in HELD_OUT if found.get(split, train) != train}
        if held or lists:
            members = {"train": train or images, **held}
            break
    # One file that the caller chose is a whole dataset, whatever it is called.
    whole = layout.chosen and not (lists or layout.given_splits)
    if whole and images in (members.get("val"), members.get("test")):
        members = {"train": images}

    splits = defaultdict(list)
    for entry in entries:
        own = [split for split in SPLITS if entry.image in members.get(split, ())]
        if not own:
            report.add("Left out, because it is in no split", entry.image)
            continue
        splits[own[-1]].append(entry)
        if own[0] == "train" and len(own) > 1 and members["train"] is not images:
            report.add("Kept out of training, because it is also held out", entry.image)
        # Choosing a model on test images would leak them, but many datasets list them twice.
        if own[-2:] == ["val", "test"]:
            splits["val"].append(entry)
            report.add("In both the validation and the test split", entry.image)
    return dict(splits)


def _signs(
    layout: Layout, entries: list[Entry], lists: Lists | None, report: Report
) -> Iterator[Members]:
    def by(split_of_entry: Iterator[str | None]) -> Members:
        members = defaultdict(set)
        for entry, split in zip(entries, split_of_entry, strict=True):
            members[split or ""].add(entry.image)
        return members

    if lists:
        files = {s: [str(layout.located(path)) for path in _as_list(lists[s])] for s in lists}
        yield {split: _listed(layout, paths, report) for split, paths in files.items()}
    given = layout.given_splits
    yield by(given.get(entry.source) or given.get(entry.image) for entry in entries)
    if entries and entries[0].id is not None:
        named = {
            source: split_of(layout.relative(source)) for source in {e.source for e in entries}
        }
        yield by(named[entry.source] for entry in entries)
    for path in layout.dataset_yamls():
        yield _from_yaml(layout, Path(path), report)
    yield {split: _listed(layout, paths, report) for split, paths in _list_files(layout).items()}
    for paths in [entry.image for entry in entries], [entry.source for entry in entries]:
        folders = [folder_of(layout.relative(path)) for path in paths]
        of_folder = {folder: split_of(folder) for folder in set(folders)}
        yield by(of_folder[folder] for folder in folders)


def _as_list(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _list_files(layout: Layout) -> dict[str, list[str]]:
    paths = [Path(path) for path in layout.files if path.lower().endswith(".txt")]
    paths = [p for p in paths if LIST_NAME.fullmatch(p.name.lower()) and p.stem not in layout.index]
    # VOC has other lists for segmentation, layout and actions.
    main = [path for path in paths if path.parent.name.lower() == "main"]
    files = defaultdict(list)
    for path in main or paths:
        files[split_of(path.name) or ""].append(str(path))
    if "train" in files:
        files.pop("trainval", None)
    elif "trainval" in files and "val" in files:
        files["train"] = files.pop("trainval")
    return files


def _listed(layout: Layout, paths: Sequence[str], report: Report) -> set[str]:
    images = set()
    for path in paths:
        for number, line in read_lines(path):
            # Some lists follow a name with a number or with boxes.
            name = line if line in layout.index else line.split()[0]
            if image := layout.index.find(name, path):
                images.add(image)
            else:
                report.add("Listed, but there is no such image", f"{path}:{number}")
    return images


def _from_yaml(layout: Layout, path: Path, report: Report) -> Members:
    content = read_yaml(str(path))
    members: Members = defaultdict(set)
    for key, values in content.items():
        if not SPLIT_WORD.fullmatch(key) or isinstance(values, dict):
            continue
        for value in filter(None, _as_list(values)):
            # Such paths are often another machine's, so try ever shorter ends of them.
            steps = [
                s for s in re.split(r"[\\/]", f"{content.get('path', '')}/{value}") if s != ".."
            ]
            places = (path.parent.joinpath(*steps[start:]) for start in range(len(steps)))
            place = next(filter(Path.exists, places), None)
            if place is None:
                report.add("Named as a split, but not there", f"{path}: {value}")
            elif place.is_dir():
                below = f"{place}{os.sep}"
                members[split_of(key) or ""] |= {p for p in layout.images if p.startswith(below)}
            else:
                members[split_of(key) or ""] |= _listed(layout, [str(place)], report)
    return members
