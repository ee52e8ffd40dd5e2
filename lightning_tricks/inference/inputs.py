"""From whatever a caller holds to single images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_tricks.data.decoding import Held
from lightning_tricks.data.folders import input_images
from lightning_tricks.data.verifying import readable_inputs, unreadable_files
from lightning_tricks.inference.video import is_video, read_frames

CHANNELS = 1, 3, 4


class Input(NamedTuple):
    image: str | Held
    source: str | None = None
    frame: int | None = None


def each_input(given: Any) -> Iterator[Input]:
    """Yield the images of a file, a folder, a PIL image, an array, or any number of those."""
    if isinstance(given, str | os.PathLike):
        yield from _from_path(Path(given).expanduser())
    elif isinstance(given, Image.Image):
        # Decoding would shrink and close the caller's own image.
        yield Input(Held("the image", given.copy()))
    elif isinstance(given, np.ndarray | Tensor) and given.ndim in (2, 3):
        yield Input(Held("the array", _as_image(given)))
    elif isinstance(given, np.ndarray | Tensor) and given.ndim != 4 and not _holds_text(given):
        raise ValueError(f"An array of the shape {tuple(given.shape)} is no image or batch.")
    elif isinstance(given, bytes):
        yield Input(Held("the bytes", given))
    elif isinstance(given, Iterable):
        for each in given:
            yield from each_input(each)
    else:
        raise TypeError(f"predict takes images, arrays, files and folders, not {given!r:.60}.")


def _holds_text(array: np.ndarray | Tensor) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "UO"


def _from_path(path: Path) -> Iterator[Input]:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if path.is_dir():
        files = input_images(path)
        for file in readable_inputs(files, unreadable_files(files)):
            yield Input(file, file)
    elif is_video(path):
        for number, frame in enumerate(read_frames(path)):
            yield Input(Held(f"{path}, frame {number}", frame), str(path), number)
    else:
        yield Input(str(path), str(path))


def _as_image(array: np.ndarray | Tensor) -> Image.Image:
    if isinstance(array, Tensor):
        on_host = array.detach().cpu()
        pixels = (on_host.float() if on_host.is_floating_point() else on_host).numpy()
    else:
        pixels = array
    if pixels.ndim == 3:
        pixels = _channels_last(pixels, is_tensor=isinstance(array, Tensor))
    if pixels.dtype == np.uint16 and pixels.ndim == 2:
        return Image.fromarray(pixels)
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(
                f"Float pixels must lie from 0 to 1, and these run from {pixels.min():g} to "
                f"{pixels.max():g}. Pass the image as it was before any normalisation, or as uint8."
            )
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise ValueError(f"Pixels must be uint8, floats or a grey uint16, not {pixels.dtype}.")
    return Image.fromarray(pixels)


def _channels_last(pixels: np.ndarray, is_tensor: bool) -> np.ndarray:
    """Where the shape allows both, torch has the channels first and NumPy has them last."""
    may_be_first = pixels.shape[0] in CHANNELS
    may_be_last = pixels.shape[2] in CHANNELS
    if not (may_be_first or may_be_last):
        raise ValueError(
            f"An image of the shape {pixels.shape} has no axis of 1, 3 or 4 channels at either "
            "end. Pass several grey images as a list."
        )
    if may_be_first and (is_tensor or not may_be_last):
        pixels = pixels.transpose(1, 2, 0)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
