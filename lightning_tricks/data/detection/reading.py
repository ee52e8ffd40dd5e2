"""Reading a dataset's annotations, and pairing each with its image."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning_tricks.data.detection.annotations import Annotations, ClassNumbers, Entry
from lightning_tricks.data.detection.formats import PER_IMAGE, READERS, TITLES, Format
from lightning_tricks.data.detection.formats.coco import read_coco
from lightning_tricks.data.detection.formats.names import NAME_FILES, read_names
from lightning_tricks.data.detection.formats.yolo_txt import LongRows, has_rows, read_yolo
from lightning_tricks.data.detection.layout import Layout
from lightning_tricks.data.detection.recognising import Recognition
from lightning_tricks.data.pairing import Mention, folder_of, parts
from lightning_tricks.data.report import NO_IMAGE, TOLERATED_IMAGES
from lightning_tricks.data.split_names import split_of

Unlabelled = Literal["background", "skip"]
# YOLO sets have up to a tenth of images that show no object. Far more means unfinished labelling.
MAX_BACKGROUND_SHARE = 0.2
NOT_ANNOTATED = "Left out, because there is no annotation"
CHOOSE_NAMES = "Choose with --data.names, or remove the wrong one."
CHOOSE_FILES = "Mend or remove that file, or name the files to read with --data.annotations."


@dataclass(frozen=True)
class Choices:
    """The arguments of `DetectionData` that settle how annotations are read."""

    format: Format | None
    names: str | Path | None
    long_rows: LongRows | None


def read_annotations(layout: Layout, choices: Choices) -> tuple[Format, Annotations]:
    """Return the format that is there, and the entries that have an image."""
    found = Recognition(layout.sources, layout.index, choices.format)
    format = found.chosen(layout.root)
    _account_for_other_files(layout, found, format)
    files = found.files[format]
    names = str(layout.located(choices.names)) if choices.names else None
    if format not in PER_IMAGE:
        files = _in_split_order(layout, files)
    if format in ("yolo", "keras_yolo"):
        files = dict.fromkeys(files, names) if names else _names_files(layout, files)
    if format == "coco":
        annotations = read_coco(files)
    elif format == "yolo":
        annotations = read_yolo(files, choices.long_rows)
    else:
        classes = ClassNumbers(read_names(names) if names else None)
        read = READERS[format]
        entries = [e for path in files for e in read(path, files[path], classes, layout.report)]
        annotations = classes.annotations(entries, normalised=format == "label_studio")
    for path in sorted(files.keys() - {entry.source for entry in annotations.entries}):
        _note_empty_file(layout, path)
    annotations.entries = _paired(layout, annotations.entries, format in PER_IMAGE)
    return format, annotations


def _file_split(layout: Layout, path: str) -> str | None:
    return layout.given_splits.get(path) or split_of(layout.relative(path))


def _account_for_other_files(layout: Layout, found: Recognition, format: Format) -> None:
    for path, other in found.lost(format).items():
        if path in found.unlabelled and _file_split(layout, path) == "test":
            layout.report.add("Not used, because it has no boxes", path)
        elif format in PER_IMAGE:
            raise ValueError(other.reason)
        else:
            layout.doubt(other.reason, CHOOSE_FILES)
    for other_format, files in found.files.items():
        if other_format != format:
            reason = f"Not read: {TITLES[other_format]}, which --data.annotation_format can choose"
            layout.report.add(reason, min(files))


def _note_empty_file(layout: Layout, path: str) -> None:
    if _file_split(layout, path) == "val":
        layout.doubt(f"{path} should hold the validation images, and names none.", CHOOSE_FILES)
    else:
        layout.report.add("Not used, because it names no annotated image", path)


def _in_split_order(layout: Layout, files: dict[str, Any]) -> dict[str, Any]:
    """Put the training file first, and drop one that only repeats it with the validation file."""
    splits = {path: split_of(layout.relative(path)) for path in files}
    paths = sorted(files, key=lambda path: splits[path] != "train")
    if "train" in splits.values():
        paths = [path for path in paths if splits[path] != "trainval"]
    return {path: files[path] for path in paths}


def _names_files(layout: Layout, label_files: Collection[str]) -> dict[str, str | None]:
    """Give each label file the list of classes in its own folder, or in the nearest one above."""
    lists = [
        path
        for path in sorted({*layout.files, *layout.sources})
        if path.lower().endswith(NAME_FILES)
        and Path(path).stem not in layout.index
        and path not in label_files
    ]
    candidates = layout.dataset_yamls or lists
    by_folder = _by_folder(candidates)
    rivals = _by_folder(lists if layout.dataset_yamls else [])
    chosen: dict[str, str | None] = {}
    elsewhere: list[str] = []
    for path in label_files:
        if folder_of(path) not in chosen:
            above = next((by_folder[up] for up in Path(path).parents if up in by_folder), None)
            if above is None:
                elsewhere = elsewhere or _nearest(candidates, path)
            chosen[folder_of(path)] = _one_of(above or elsewhere)
            _doubt_nearer_lists(layout, path, chosen[folder_of(path)], rivals)
    return {path: chosen[folder_of(path)] for path in label_files}


def _by_folder(paths: list[str]) -> dict[Path, list[str]]:
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[Path(path).parent].append(path)
    return by_folder


def _doubt_nearer_lists(
    layout: Layout, label_file: str, yaml: str | None, lists: dict[Path, list[str]]
) -> None:
    """Stop at a list that contradicts the YAML file and is as near. Either may be the stale one."""
    if yaml is None:
        return
    for folder in Path(label_file).parents:
        for other in lists.get(folder, ()):
            try:
                pairs = zip(read_names(yaml), read_names(other), strict=False)
            except ValueError:
                continue
            # A list that only ends sooner gives no number another meaning.
            if any(first != second for first, second in pairs):
                layout.doubt(f"{yaml} and {other} name other classes.", CHOOSE_NAMES)
        if folder == Path(yaml).parent:
            return


def _nearest(candidates: list[str], reference: str) -> list[str]:
    """Return the paths that share the most parts with another."""
    wanted = set(parts(reference))
    shared = {path: len(wanted.intersection(parts(path))) for path in candidates}
    most = max(shared.values(), default=0)
    return [path for path in shared if shared[path] == most]


def _one_of(names_files: list[str]) -> str | None:
    if len(names_files) > 1:
        first = read_names(names_files[0])
        for other in names_files[1:]:
            if read_names(other) != first:
                raise ValueError(f"{names_files[0]} and {other} name other classes. {CHOOSE_NAMES}")
    return names_files[0] if names_files else None


def _mention(layout: Layout, entry: Entry, per_image: bool) -> Mention:
    for name in entry.names:
        if images := layout.candidates(name, entry.source):
            break
    if per_image:
        # The folder of such a file says more than a path within it, which may be stale.
        return Mention(parts(name)[-1], folder_of(entry.source), images)
    return Mention(name, entry.source, images)


def _paired(layout: Layout, entries: list[Entry], per_image: bool) -> list[Entry]:
    paired: dict[str, Entry] = {}
    mentions = [_mention(layout, entry, per_image) for entry in entries]
    for entry, image in zip(entries, layout.find_images(mentions), strict=True):
        entry.image = image or ""
    # Where splits are numbered apart, a label whose image is gone finds its namesake in another.
    for entry in sorted(entries, key=lambda entry: _crosses_splits(layout, entry)):
        first = paired.setdefault(entry.image, entry) if entry.image else None
        if first is entry:
            continue
        if first and not (entry.id is None and _crosses_splits(layout, entry)):
            raise ValueError(
                f"{entry.image} is annotated twice, in {first.source} and in {entry.source}. "
                "Choose with --data.annotations, or remove one."
            )
        layout.report.add(NO_IMAGE, f"{entry.source}: {entry.names[0]}")
    return list(paired.values())


def _crosses_splits(layout: Layout, entry: Entry) -> bool:
    splits = {split_of(folder_of(layout.relative(path))) for path in (entry.source, entry.image)}
    return len(splits - {None}) > 1


def add_unannotated(
    layout: Layout, format: Format, entries: list[Entry], unlabelled: Unlabelled | None
) -> None:
    """Account for the files without a partner, in the folders where others have one."""
    paired = {path for entry in entries for path in (entry.image, entry.source)}
    folders = set(map(folder_of, paired))
    alone = [path for path in layout.images if path not in paired and folder_of(path) in folders]
    if unlabelled is None:
        unlabelled = "background" if format == "yolo" else "skip"
        usual = max(TOLERATED_IMAGES, MAX_BACKGROUND_SHARE * (len(entries) + len(alone)))
        if format == "yolo" and len(alone) > usual:
            layout.doubt(
                f"{len(alone):,} images, such as {alone[0]}, have no label file, and "
                f"{len(entries):,} have one.",
                "If they show no object, set --data.unlabelled background. If they are not "
                "labelled yet, set --data.unlabelled skip.",
            )
    for image in alone:
        if unlabelled == "background":
            entries.append(Entry(image, (image,), image=image))
            layout.report.add("Taken to show no object, because there is no label file", image)
        else:
            layout.report.add(NOT_ANNOTATED, image)
    if format == "yolo":
        for path in layout.sources:
            if path not in paired and folder_of(path) in folders and _is_orphan(layout, path):
                layout.report.add(NO_IMAGE, path)


def _is_orphan(layout: Layout, path: str) -> bool:
    """Tell a label file whose image is missing from a list or a note."""
    if not path.lower().endswith(".txt") or Path(path).stem in layout.index:
        return False
    rows = has_rows(path)
    return not split_of(Path(path).name) if rows is None else rows
