"""What one pass over a split's loaders leaves to be checked."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_tricks.experiments.doctor import samples
from lightning_tricks.experiments.doctor.duplicates import thumbnails

MAX_SAMPLES = 200_000
MAX_SECONDS = 20.0
# So many samples show whether the inputs are made of a few values, as categories and tokens are.
VOCABULARY_SAMPLES = 1000


@dataclass
class Reading:
    """The inputs of a split's samples, in the order in which they came.

    Attributes:
        keys: A hash of each sample's inputs.
        thumbnails: Each sample's first image, if it has one.
        compared: The places in the batch that were taken for inputs.
        shapes: The shapes that those had.
        classes: How often each label came. A label that is no class counts as None.
        not_finite: The number of samples with a NaN or an infinity among their inputs.
        values: The numbers in the first samples.
        is_whole: Whether the pass reached its end.
    """

    keys: list[bytes] = field(default_factory=list)
    thumbnails: list[Tensor] = field(default_factory=list)
    compared: set[str] = field(default_factory=set)
    shapes: set[tuple[Any, ...]] = field(default_factory=set)
    classes: Counter[int | None] = field(default_factory=Counter)
    not_finite: int = 0
    values: set[float] = field(default_factory=set)
    is_whole: bool = True

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def has_images(self) -> bool:
        return len(self.thumbnails) == len(self)

    @property
    def is_discrete(self) -> bool:
        """Whether there are fewer values than samples, so that two samples may well be equal."""
        return not self.thumbnails and len(self.values) < min(len(self), VOCABULARY_SAMPLES)

    def add(self, sample: samples.Fields) -> None:
        inputs = samples.inputs_of(sample)
        if not inputs:
            raise samples.UnclearBatchError("the batches hold no input tensors or texts")
        tensors = [x for _, x in sorted(inputs.items()) if isinstance(x, Tensor)]
        self.keys.append(_digest(inputs))
        self.compared.update(inputs)
        self.shapes.add(tuple(tensor.shape for tensor in tensors))
        self.classes[samples.class_of(sample)] += 1
        self.not_finite += not all(tensor.isfinite().all() for tensor in tensors)
        images = samples.first_images(inputs)
        if images is not None and len(images) == 1:
            self.thumbnails.append(thumbnails(images.nan_to_num(0, 0, 0))[0])
        elif len(self) <= VOCABULARY_SAMPLES and len(self.values) < VOCABULARY_SAMPLES:
            for tensor in tensors:
                self.values.update(_numbers(tensor).unique().tolist())


def _numbers(tensor: Tensor) -> Tensor:
    """Return values that are the same bytes whichever type held them, with -0.0 as 0.0."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.double().nan_to_num() + 0.0


def _digest(inputs: samples.Fields) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for _, value in sorted(inputs.items()):
        if isinstance(value, str):
            digest.update(ascii(value).encode())
        else:
            digest.update(f"{value.numel()}:".encode())
            digest.update(_numbers(value).numpy().tobytes())
    return digest.digest()


def read(loaders: Sequence[Iterable[Any]], limit: int | None = None) -> Reading:
    """Read the loaders in turn, up to a number of samples and of seconds."""
    reading = Reading()
    deadline = time.monotonic() + MAX_SECONDS
    for sample in chain.from_iterable(map(samples.samples_of, loaders)):
        is_late = len(reading) > 0 and time.monotonic() > deadline
        if is_late or len(reading) == (limit or MAX_SAMPLES):
            reading.is_whole = False
            break
        reading.add(sample)
    return reading
