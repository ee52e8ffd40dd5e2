"""Opening what `torch.save` wrote, without running any of it or believing its sizes."""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lightning_tricks.storage.early_torch_files import read_early_torch_file
from lightning_tricks.storage.files import replacing
from lightning_tricks.storage.paths import may_map

UNREADABLE = (
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)
# A constant, such as a mask, may be stored as a view of fewer values.
SPARE_BYTES = 2**26


class Unopened:
    """Stands in for a pickled object, such as a `Namespace` among the hyperparameters."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _empty_mapping(*_: Any) -> dict[Any, Any]:
    return OrderedDict()


def read_torch_file(source: Path | IO[bytes], mapped: bool = True) -> tuple[dict[str, Any], int]:
    """Return a file's content on the CPU, and its size. Tensors are mapped where that is safe."""
    if is_path := not hasattr(source, "read"):
        path: Any = source
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no checkpoint {path}. Look for checkpoints/last.ckpt."
            )
    stream: Any = source
    with stream.open("rb") if is_path else nullcontext(stream) as file:
        start = file.tell()
        size = file.seek(0, io.SEEK_END) - start
        mappable = source if mapped and is_path and may_map(stream) else None
        try:
            content = _load(file, start, size, mappable)
        except UNREADABLE as error:
            raise ValueError(
                f"{source} is not a checkpoint, is cut short, or holds pickled objects."
            ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{source} is not a checkpoint: it holds a {type(content).__name__}.")
    if _tensor_bytes(content) > 8 * size + SPARE_BYTES:
        raise ValueError(f"{source} describes far larger tensors than it holds.")
    return content, size


def _load(file: IO[bytes], start: int, size: int, mappable: Any) -> Any:
    # Only the format of torch 1.6 and later is an archive, and can be mapped.
    if not zipfile.is_zipfile(file):
        file.seek(start)
        return read_early_torch_file(file, size)
    if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > size:
        raise zipfile.BadZipFile("torch.save compresses nothing")
    file.seek(start)
    pickled = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stand_ins: list[Any] = [
        (_empty_mapping if name.lower().endswith("dict") else Unopened, name) for name in pickled
    ]
    file.seek(start)
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(mappable or file, "cpu", weights_only=True, mmap=mappable is not None)


def leaves(content: Any) -> Iterator[Any]:
    """Yield what nested containers hold. One that is shared is entered once."""
    seen: set[int] = set()
    waiting = [content]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, Mapping | list | tuple | set):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += value.values() if isinstance(value, Mapping) else value


def _tensor_bytes(content: Any) -> int:
    """Add up what the tensors would take as copies. Tied weights count once."""
    sizes: dict[tuple[int, Any], int] = {}
    for value in leaves(content):
        if isinstance(value, Tensor):
            place = value.data_ptr() if value.layout is torch.strided else id(value)
            sizes[place, value.shape] = value.numel() * value.element_size()
    return sum(sizes.values())


def write_torch_file(path: Path, content: Any) -> None:
    """Save so that a kill or a full disk leaves the previous file whole."""
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {path}, so it is as it was: {cause}") from error
