"""Constructor arguments as plain data, in the `class_path` form of LightningCLI.

A checkpoint that holds only such data loads with `weights_only=True`.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tricks.core.signature import signature
from lightning_tricks.layers.recorded import RecordedModule
from lightning_tricks.storage.signatures import NO_DEFAULT, arguments_of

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


def class_path(value: object) -> str:
    """Return the path of an object's class. One from within a function passes for a script's."""
    try:
        return import_path(type(value))
    except NotDescribableError:
        return f"__main__.{type(value).__name__}"


def describe(value: Any) -> Any:
    """Return the plain data from which an equal value is built."""
    match value:
        case Tensor() | np.ndarray() | np.generic():
            return value.tolist()
        case Enum():
            return value.name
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
    parameters = signature(type(module).__init__).parameters
    return {
        name: import_path(value)
        if isinstance(value, type)
        and name in parameters
        and str(parameters[name].annotation).startswith("type[")
        else describe(value)
        for name, value in module.init_args.items()
    }


def given_arguments(cls: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of a call of a class, with the defaults that it leaves."""
    constructor = cls.__init__  # type: ignore[misc]
    declared = arguments_of(cls)
    # Where a user's subclass passes `**kwargs` on, it may also set some of its base's itself.
    is_ours = constructor.__module__.startswith("lightning_tricks.")
    own = signature(constructor).parameters
    defaults = {
        name: argument.default
        for name, argument in declared.items()
        if argument.default is not NO_DEFAULT and (is_ours or name in own)
    }
    by_keyword = [name for name, item in own.items() if item.kind is item.KEYWORD_ONLY]
    by_position = [name for name in declared if name not in by_keyword]
    return defaults | dict(zip(by_position, args, strict=False)) | dict(kwargs)


def describe_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Describe each value that has a plain form, and list the others under `UNSAVED`."""
    described: dict[str, Any] = {}
    for name, value in values.items():
        try:
            described[name] = describe(value)
        except NotDescribableError:
            described[UNSAVED] = [*described.get(UNSAVED, []), name]
    return described
