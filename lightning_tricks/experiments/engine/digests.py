"""Digests of live objects, which are the same in every process that builds the same objects.

A pickle would not do: it names a function without its code, and orders a set by chance.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.core.libraries import is_installed

#: The items of a dict with more keys than this are no settings.
MOST_SETTINGS = 100


def digest(value: Any) -> str:
    return Description(value, apart=False).digest


def is_users(owner: Any) -> bool:
    """Tell whether a module, function or class is from outside the installed libraries."""
    name = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    module = sys.modules.get(name)
    if module is None or name == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return file is not None and not is_installed(file)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class Description:
    """Walks an object, the user's code in it, and every variable that this code reads.

    Attributes:
        digest: Of all that, but for the `variables`.
        variables: With `apart`, the values of those variables, by their names.
    """

    def __init__(self, value: Any, apart: bool = True) -> None:
        self.variables: dict[str, Any] = {}
        self._apart = apart
        self._hash = hashlib.sha256()
        # It holds the objects too, so that no id is used twice.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._add(value)
        self.digest = self._hash.hexdigest()[:16]

    def _write(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode(errors="backslashreplace"))

    def _add(self, value: Any) -> None:
        if value is None or isinstance(value, int | float | complex | str | bytes | PurePath):
            self._write(value)
        elif type(value) is tuple:
            self._add_each(value)
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_each(self, values: Any) -> None:
        self._write(len(values))
        for value in values:
            self._add(value)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.memmap) and value.filename:
            status = Path(value.filename).stat()
            self._write(value.shape, value.offset, status.st_size, status.st_mtime_ns)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._write(value.dtype, value.shape)
            self._hash.update(value.tobytes())
        elif type(value) is list:
            self._add_each(value)
        elif type(value) is dict:
            self._add_each(list(value.items()))
        elif isinstance(value, set | frozenset):
            self._write(sorted(map(digest, value)))
        elif isinstance(value, ModuleType):
            self._write(value.__name__)
        elif isinstance(value, CodeType):
            self._add((value.co_code, value.co_names, value.co_varnames, value.co_consts))
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, MethodType):
            self._add((value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__)
        elif isinstance(value, property):
            self._add((value.fget, value.fset))
        elif isinstance(value, type):
            self._add_class(value)
        else:
            self._add_instance(value)

    def _add_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return
        values = tensor.detach().cpu().to_dense().contiguous()
        self._write(values.dtype, values.shape)
        self._hash.update(values.flatten().view(torch.uint8).numpy().data)

    def _add_function(self, function: FunctionType) -> None:
        self._write(function.__qualname__)
        self._add(getattr(function, "__wrapped__", None))
        if not is_users(function):
            return
        code = function.__code__
        self._add((code, function.__defaults__, function.__kwdefaults__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                self._add_variable(f"{function.__qualname__}.{name}", cell.cell_contents)
        scope = function.__globals__
        names = list(dict.fromkeys(_names_in(code)))
        if "globals" in names:
            names += [name for name, item in scope.items() if isinstance(item, FunctionType | type)]
        self._add_globals(scope, names, ())

    def _add_globals(self, scope: dict[str, Any], names: list[str], via: tuple[Any, ...]) -> None:
        for name in filter(scope.__contains__, names):
            value = scope[name]
            self._add_variable(f"{scope.get('__name__')}.{name}", value)
            # `data.TABLE` is read by two names.
            if isinstance(value, ModuleType) and is_users(value) and value not in via:
                self._add_globals(vars(value), names, (*via, value))

    def _add_class(self, cls: type) -> None:
        self._write(cls.__qualname__)
        if not is_users(cls):
            self._write(cls.__module__)
            return
        self._add(cls.__bases__)
        for name, member in list(vars(cls).items()):
            # Python and pickle note things of their own under such names.
            if callable(member) or not name.startswith(("__", "_abc")):
                self._add_variable(f"{cls.__qualname__}.{name}", member)

    def _add_variable(self, name: str, value: Any) -> None:
        code = FunctionType | ModuleType | type | staticmethod | classmethod | property
        if not self._apart or isinstance(value, code):
            self._add(value)
            return
        while self.variables.get(name, value) is not value:
            name += "'"
        self.variables[name] = value

    def _add_instance(self, value: Any) -> None:
        self._add(type(value))
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            # A lock or an open file: there is no more to know of it.
            return
        if isinstance(reduced, str):
            self._add((reduced, getattr(value, "__wrapped__", None)))
            return
        items = [list(part or ()) for part in reduced[3:5]]
        self._add((*reduced[1:3], *items))


class Variables:
    """What the variables that some code reads held when a study began.

    A list that the code itself fills, or a number that it counts up, is no input of a run.
    """

    def __init__(self, roots: Any) -> None:
        self._roots = roots
        values = self._values()
        self._sizes = {name: _size(value) for name, value in values.items()}
        self.digests = {name: digest(value) for name, value in values.items()}

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in Description(self._roots).variables.items():
            if type(value) is dict and len(value) <= MOST_SETTINGS:
                values[name] = list(value)
                values |= {f"{name}[{key!r}]": item for key, item in value.items()}
            else:
                values[name] = value
        return values

    def forget_tallies(self) -> None:
        """Leave out the variables that runs have added to."""
        for name, value in self._values().items():
            if _size(value) != self._sizes.get(name):
                self.digests.pop(name, None)

    def are_as(self, recorded: dict[str, str]) -> bool:
        return recorded.items() <= self.digests.items()


def _size(value: Any) -> int | None:
    if isinstance(value, list | set | dict):
        return len(value)
    return value if isinstance(value, int) else None
