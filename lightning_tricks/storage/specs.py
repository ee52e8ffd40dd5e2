"""Constructor arguments as plain data, in the `class_path` form of LightningCLI.

A checkpoint that holds only such data loads with `weights_only=True`.
"""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tricks.layers.recorded import RecordedModule

# Lists the arguments that have no plain form, such as a lambda or somebody else's network.
UNSAVED = "_unsaved"


class NotDescribableError(TypeError):
    """A value cannot be written as plain data."""


def import_path(target: Any) -> str:
    """Return the shortest public path of a class or function."""
    name = getattr(target, "__qualname__", "<instance>")
    if "<" in name:
        raise NotDescribableError(name)
    if target.__module__.startswith("lightning_tricks."):
        # Checkpoints outlive the layout of the files within a folder.
        return ".".join([*target.__module__.split(".")[:2], name])
    return f"{target.__module__}.{name}"


def describe(value: Any) -> Any:
    """Return the plain data from which jsonargparse builds an equal value."""
    match value:
        case Tensor() | np.ndarray() | np.generic():
            return value.tolist()
        case None | bool() | int() | float() | str():
            return value
        case Path():
            return str(value)
        case list() | tuple() | range():
            return [describe(item) for item in value]
        case Mapping():
            return {key: describe(item) for key, item in value.items()}
        case RecordedModule():
            return {"class_path": import_path(type(value)), "init_args": _arguments(value)}
        case partial(args=()) if inspect.isclass(value.func):
            return {"class_path": import_path(value.func), "init_args": describe(value.keywords)}
        case partial(args=(*_, type() as cls)) if value.func.__module__.startswith("jsonargparse"):
            return describe(partial(cls, **value.keywords))
        case _ if is_dataclass(value) and not isinstance(value, type):
            return describe(asdict(value))
        case type():
            return describe(partial(value))
    raise NotDescribableError(type(value).__name__)


def _arguments(module: RecordedModule) -> dict[str, Any]:
    """An argument that is annotated as a class, not as a factory, is written as its bare path."""
    parameters = inspect.signature(type(module).__init__).parameters
    return {
        name: import_path(value)
        if isinstance(value, type)
        and name in parameters
        and str(parameters[name].annotation).startswith("type[")
        else describe(value)
        for name, value in module.init_args.items()
    }


def describe_arguments(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the `locals()` of `cls.__init__`, and list the rest under `UNSAVED`."""
    described: dict[str, Any] = {"_class_path": import_path(cls)}
    for name in (inspect.signature(cls).parameters.keys() & values.keys()) - {"kwargs"}:
        try:
            described[name] = describe(values[name])
        except NotDescribableError:
            described[UNSAVED] = sorted([*described.get(UNSAVED, []), name])
    return dict(sorted(described.items()))
