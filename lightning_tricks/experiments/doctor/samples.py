"""Reading anybody's loader sample by sample, and telling a sample's inputs from the rest."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

#: A sample's tensors and texts, each under its place in the batch, such as `batch['input_ids']`.
Fields = dict[str, Tensor | str]

LABEL_KEYS = {"label", "labels", "target", "targets", "y"}
BOOKKEEPING_KEYS = {"id", "idx", "index", "weight", "weights", "path"}
SMALLEST_SIDE = 8


class UnclearBatchError(ValueError):
    """A batch whose samples cannot be told apart."""


def samples_of(loader: Iterable[Any]) -> Iterator[Fields]:
    """Yield the samples of one pass.

    A plain DataLoader is read in batches of one, so that no sample is dropped, and none is padded
    to the length of its neighbours. Other loaders have their batches cut along the first axis.
    """
    singly = _one_by_one(loader)
    if singly is not None:
        batches = iter(singly)
        try:
            first = [next(batches)]
        except (AssertionError, IndexError, RuntimeError, StopIteration):
            # Some collate functions need pairs. If the fault is another, the loader repeats it.
            pass
        else:
            yield from map(fields_of, chain(first, batches))
            return
    for batch in loader:
        yield from _rows(fields_of(batch))


def _one_by_one(loader: Iterable[Any]) -> DataLoader | None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    if loader.batch_sampler is None:
        return None
    order: Any = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        order = None
    elif loader.batch_size is None:
        order = chain.from_iterable(loader.batch_sampler)
    return DataLoader(
        loader.dataset,
        batch_size=1,
        sampler=order,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _rows(batch: Fields) -> Iterator[Fields]:
    tensors = {name: x for name, x in batch.items() if isinstance(x, Tensor) and x.ndim > 0}
    lengths = {len(tensor) for tensor in tensors.values()}
    if len(lengths) != 1:
        raise UnclearBatchError("the batches have no tensors that share a first axis")
    for row in range(lengths.pop()):
        yield {name: tensor[row : row + 1] for name, tensor in tensors.items()}


def fields_of(value: Any, name: str = "batch") -> Fields:
    """Flatten a batch. Whatever holds neither numbers nor text is left out."""
    if isinstance(value, Tensor):
        dense = value if value.layout is torch.strided else value.to_dense()
        return {name: dense.detach().cpu()}
    if isinstance(value, str):
        return {name: value}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuf":
            return {name: torch.from_numpy(np.array(value))}
        return fields_of(value.tolist(), name)
    if isinstance(value, int | float):
        return {name: torch.tensor(value)}

    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, int | float) for item in value):
            return {name: torch.tensor(value)}
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value):
        parts = [(part.name, getattr(value, part.name)) for part in dataclasses.fields(value)]
    fields: Fields = {}
    for key, part in parts:
        fields |= fields_of(part, f"{name}[{key!r}]")
    return fields


def _label_names(sample: Fields) -> list[str]:
    """Name the second half of a pair, or else what is called a label."""
    outermost = {name.partition("]")[0] for name in sample}
    if outermost == {"batch[0", "batch[1"}:
        return [name for name in sample if name.startswith("batch[1]")]
    return [name for name in sample if _has_key(name, LABEL_KEYS)]


def _has_key(name: str, keys: set[str]) -> bool:
    return any(f"[{key!r}]" in name for key in keys)


def inputs_of(sample: Fields) -> Fields:
    """Return a sample's arrays, or else its texts, or else its numbers, but not its labels.

    A number or a text beside an array is often an index or a file name, which would hide a copy.
    """
    labels = _label_names(sample)
    rest = {
        name: value
        for name, value in sample.items()
        if name not in labels and not _has_key(name, BOOKKEEPING_KEYS)
    }
    arrays = {name: x for name, x in rest.items() if isinstance(x, Tensor) and x.ndim > 1}
    texts = {name: x for name, x in rest.items() if isinstance(x, str)}
    return dict(arrays or texts or rest)


def class_of(sample: Fields) -> int | None:
    """Return the sample's label, if that is one whole number."""
    labels = [sample[name] for name in _label_names(sample)]
    if len(labels) != 1 or not isinstance(labels[0], Tensor) or labels[0].numel() != 1:
        return None
    label = float(labels[0])
    return int(label) if label.is_integer() else None


def as_images(value: Tensor | str) -> Tensor | None:
    """Return a field as NCHW if it holds grey or colour images, and otherwise None."""
    if not isinstance(value, Tensor) or value.ndim != 4:
        return None
    if not (value.is_floating_point() or value.dtype == torch.uint8):
        return None
    for images in value, value.movedim(-1, 1):
        if images.shape[1] in (1, 3) and min(images.shape[2:]) >= SMALLEST_SIDE:
            return images
    return None


def first_images(fields: Fields) -> Tensor | None:
    found = (as_images(value) for value in fields.values())
    return next((images for images in found if images is not None), None)
