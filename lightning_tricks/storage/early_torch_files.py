"""Weights that torch saved before 1.6, as BigGAN's are. torch 2.16 opens them only unsafely.

Such a file is five pickles: three of header, the content, and the keys of its storages. The
storages follow in that order, each as a count of values and then their bytes.
"""

import pickle
import pickletools
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

STORED_TYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


class _TensorsOnly(pickle.Unpickler):
    """Builds plain containers, and views of storages that are filled afterwards."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.bytes_left = size
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what it is given, so each function is a new one.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", _ if name in STORED_TYPES:
                return STORED_TYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda values, at, shape, strides, *_: values.as_strided(shape, strides, at)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"{module}.{name} is no tensor or plain container")

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _, count, view = pid
        if view is not None:
            raise pickle.UnpicklingError("a storage is a view of another")
        if key not in self.storages:
            self.bytes_left -= count * dtype.itemsize
            if self.bytes_left < 0:
                raise pickle.UnpicklingError("its storages are larger than the file")
            self.storages[key] = torch.zeros(count, dtype=dtype)
        return self.storages[key]


def _next_pickle(file: IO[bytes], size: int) -> tuple[Any, dict[str, Tensor]]:
    start = file.tell()
    # Python makes room for as many objects as the largest number that a pickle gives to one.
    for operation, number, _ in pickletools.genops(file):
        if operation.name.endswith("PUT") and int(number or 0) > size:
            raise pickle.UnpicklingError("it numbers more objects than it holds")
    file.seek(start)
    unpickler = _TensorsOnly(file, size)
    return unpickler.load(), unpickler.storages


def read_early_torch_file(file: IO[bytes], size: int) -> Any:
    """Return the content of a file of so many bytes, on the CPU."""
    if _next_pickle(file, size)[0] != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("torch did not write it")
    _protocol, _system, (content, storages), (keys, _) = (
        _next_pickle(file, size) for _ in range(4)
    )
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("it lists other storages than it uses")
    for key in keys:
        values = storages[key]
        count = int.from_bytes(file.read(8), "little")
        stored = bytearray(file.read(values.nbytes))
        if count != len(values) or len(stored) != values.nbytes:
            raise EOFError("a storage is cut short")
        if stored:
            values.copy_(torch.frombuffer(stored, dtype=values.dtype))
    return content
