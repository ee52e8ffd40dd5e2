"""Image datasets of Hugging Face's `datasets`, which the extra `huggingface` brings."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_tricks.core.progress import progress
from lightning_tricks.data.classification.held_labels import labelled_rows
from lightning_tricks.data.classification.options import LayoutOptions
from lightning_tricks.data.decoding import Held, UnreadableImageError
from lightning_tricks.data.folders import walk
from lightning_tricks.data.identities import key_of
from lightning_tricks.data.labelled import ImageStore, LabelledImages
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import split_of

#: A root that begins so names what `datasets.load_dataset` is to load.
PREFIX = "hf:"
LABEL_COLUMNS = "label", "labels"


def _library() -> Any:
    try:
        return importlib.import_module("datasets")
    except ImportError as error:
        raise ImportError(
            "Hugging Face datasets need an extra: pip install 'lightning_tricks[huggingface]'"
        ) from error


def is_huggingface(dataset: Any) -> bool:
    return any(base.__module__.startswith("datasets.") for base in type(dataset).__mro__)


def load_named(root: str) -> Mapping[str, Any]:
    """Load `hf:<name>` or `hf:<name>:<configuration>`."""
    name, _, configuration = root.removeprefix(PREFIX).partition(":")
    return _library().load_dataset(name, configuration or None)


def is_saved(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote a folder."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def load_saved(folder: Path) -> Any:
    return _library().load_from_disk(str(folder))


def load_parquet(folder: Path) -> Mapping[str, Any]:
    """Load the Parquet files below a folder, as in a clone of a dataset's repository."""
    files: dict[str, list[str]] = {}
    for path in sorted(walk(folder, lambda name: name.endswith(".parquet"))):
        split = split_of(str(Path(path).relative_to(folder))) or "train"
        files.setdefault(split, []).append(path)
    for paths in files.values():
        if len({Path(path).parent for path in paths}) > 1:
            raise ValueError(
                f"{paths[0]} and {paths[-1]} may be of different datasets. Make the folder of one "
                "the root."
            )
    return {split: _library().Dataset.from_parquet(paths) for split, paths in files.items()}


class HuggingFaceStore(ImageStore):
    """Hands out the encoded files, so that they are decoded like those in a folder."""

    def __init__(self, dataset: Any, column: str) -> None:
        encoded = _library().Image(decode=False)
        self.column = column
        self.dataset = dataset.select_columns([column]).cast_column(column, encoded)

    def held(self, name: str, row: int) -> Held:
        try:
            return Held(name, _content(self.dataset[row][self.column]))
        except OSError as error:
            raise UnreadableImageError(f"{name}: {error}") from error

    def content_keys(self) -> np.ndarray:
        keys = np.arange(len(self.dataset), dtype=np.int64)
        for row, item in enumerate(progress(self.dataset, "Hashing images", len(keys))):
            # Decoding will name such a file.
            with suppress(OSError):
                keys[row] = key_of(_content(item[self.column]))
        return keys


def _content(image: Mapping[str, Any] | None) -> bytes:
    if image is None:
        raise OSError("it is missing")
    return image["bytes"] if image["bytes"] is not None else Path(image["path"]).read_bytes()


def _one_column(fitting: list[str], given: Any, flag: str, features: Mapping[str, Any]) -> str:
    chosen = fitting if given is None else [given]
    if len(chosen) != 1 or chosen[0] not in features:
        raise ValueError(f"The dataset has the columns {list(features)}. Choose with `{flag}`.")
    return chosen[0]


def _class_names(feature: Any) -> list[str]:
    """Return the names of a `ClassLabel`, or of a list of them."""
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return list(getattr(inner, "names", None) or [])


def read_huggingface(
    dataset: Any, split: str, names: Sequence[str], options: LayoutOptions, report: Report
) -> LabelledImages:
    if not hasattr(dataset, "__len__"):
        raise ValueError("A streamed dataset cannot be split. Load it without streaming=True.")
    dataset = dataset.with_format(None)
    features = dataset.features
    pictures = [name for name in features if isinstance(features[name], _library().Image)]
    store = HuggingFaceStore(
        dataset, _one_column(pictures, options.image_column, "image_column", features)
    )
    store.keys = store.content_keys()
    fitting = [name for name in features if name in LABEL_COLUMNS]
    fitting = fitting or [name for name in features if _class_names(features[name])]
    given = options.label_columns
    if len(given) > 1:
        columns = [_one_column([], name, "label_column", features) for name in given]
        labels = list(zip(*(dataset[column][:] for column in columns), strict=True))
        return labelled_rows(store, split, dict(enumerate(labels)), columns, options, report)
    if not (fitting or given) and (options.allow_unlabelled or split == "test"):
        return labelled_rows(store, split, dict.fromkeys(range(len(dataset))), [], options, report)
    column = _one_column(fitting, given[0] if given else None, "label_column", features)
    own_names = _class_names(features[column])
    labels_by_row = dict(enumerate(dataset[column][:]))
    return labelled_rows(
        store, split, labels_by_row, names or own_names, options, report, bool(own_names)
    )
