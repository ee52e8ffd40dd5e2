"""Reading a stored description by the types that the code declares.

A description is plain data in the `class_path` form of LightningCLI. No parser ever sees it: text
becomes a class only where the argument's type is one, and otherwise stays the text that it is.
"""

import collections.abc
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

import torch
from jsonargparse.typing import get_registered_type
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_tricks.storage.signatures import (
    NO_DEFAULT,
    Argument,
    alternatives,
    arguments_of,
    return_type,
)
from lightning_tricks.storage.starting_points import (
    is_starting_point,
    refuse_other_sources,
    switched_off,
)
from lightning_tricks.storage.trust import Trust, is_functional, is_known, refusal

#: What a known package may supply where the argument's type does not say.
PARTS = nn.Module, Optimizer, LRScheduler
ARGUMENT_GROUPS = "init_args", "dict_kwargs"
MAX_TRANSFORMED_SIDE = 8192


class Text(str):
    """Text that a checkpoint chose freely, which must reach no parser."""


def with_texts(plain: Any, replace: Callable[[str], str]) -> Any:
    """Return a copy of plain data in which each text, also a key, went through `replace`."""
    if isinstance(plain, dict):
        return {with_texts(k, replace): with_texts(v, replace) for k, v in plain.items()}
    if isinstance(plain, list):
        return [with_texts(item, replace) for item in plain]
    return replace(plain) if isinstance(plain, str) else plain


def unmarked(plain: Any) -> Any:
    """Turn each `Text` into an ordinary string, as YAML and checkpoints need them."""
    return with_texts(plain, str.__str__)


class Reading(NamedTuple):
    """A checked value, as plain data with its free text marked, and how to build it."""

    plain: Any
    build: Callable[[], Any]


def _constant(plain: Any, value: Any) -> Reading:
    return Reading(plain, lambda: value)


class Reader:
    """Checks a whole description, before any of it is built.

    Args:
        trust: What may be imported beyond the known packages.
        largest_size: Limit of the whole numbers given to known modules, which size tensors.
    """

    def __init__(self, trust: Trust, largest_size: float = float("inf")) -> None:
        self.trust = trust
        self.largest_size = largest_size
        #: Whether the description holds a class or function of the user's.
        self.met_users_code = False

    def read(self, value: Any, annotation: Any = Any, default: Any = NO_DEFAULT) -> Reading:
        """Read the value of an argument with that type and default."""
        options = alternatives(annotation)
        match value:
            case None | bool() | int() | float():
                return _constant(value, value)
            case str():
                return self._text(value, options, default)
            case list() | tuple():
                return self._sequence(value, options, default)
            case Mapping():
                return self._mapping(value, options, default)
        raise ValueError(f"its description holds a {type(value).__name__}, which is no plain data.")

    def arguments(self, target: Any, values: Any) -> Reading:
        """Read the keyword arguments of a class or function. They build into a dict."""
        if not isinstance(values, Mapping):
            raise ValueError(f"the arguments of {target.__name__} are no mapping.")
        declared = arguments_of(target)
        readings = {}
        for name, value in values.items():
            if not (isinstance(name, str) and name.isidentifier()) or name.startswith("__"):
                raise ValueError(f"{str(name)[:60]!r} is no name of an argument.")
            if name not in declared and _is_torchs_optimizer(target):
                # A config lists every default of its torch, which adds options that start off.
                if value is False or value is None:
                    continue
                raise ValueError(
                    f"{target.__name__} has no argument {name} in torch {torch.__version__}."
                )
            argument = declared.get(name, Argument(home=target.__module__))
            reading = self.read(value, argument.annotation, argument.default)
            if is_known(argument.home):
                refuse_other_sources(name, value, self.trust)
                if not argument.home.startswith(("lightning.", "lightning_tricks.callbacks")):
                    self._check_size(target, name, value)
                if is_starting_point(name, value):
                    reading = _constant(reading.plain, switched_off(value))
            readings[name] = reading
        return _joined(readings)

    def _check_size(self, target: Any, name: str, value: Any) -> None:
        sizes_tensors = not inspect.isclass(target) or issubclass(target, nn.Module)
        numbers = value if isinstance(value, list | tuple) else [value]
        is_transform = target.__module__.startswith("torchvision.transforms.")
        limit = MAX_TRANSFORMED_SIDE if is_transform else self.largest_size
        if sizes_tensors and "seed" not in name:
            for number in numbers:
                if isinstance(number, int) and abs(number) > limit:
                    raise ValueError(f"{name}={number} does not fit the tensors that it holds.")

    def _text(self, text: str, options: list[Any], default: Any) -> Reading:
        classes = _classes(options)
        for option in options:
            if get_origin(option) is Literal and text in get_args(option):
                return _constant(text, text)
        for option in classes:
            if issubclass(option, Enum) and text in option.__members__:
                return _constant(text, option[text])
        if torch.dtype in classes and text in DTYPES:
            return _constant(text, DTYPES[text])
        if callable(default) and _is_path_of(text, default):
            return _constant(f"{default.__module__}.{default.__name__}", default)
        if str in options or Any in options:
            return _constant(Text(text), str.__str__(text))
        for option in classes:
            if registered := get_registered_type(option):
                return _registered(text, registered.deserializer, options)
        if any(_is_type(option) or _is_callable(option) for option in options):
            target = self._resolve(text, options)
            if not (inspect.isclass(target) and _fits_an_instance(target, classes)):
                return _constant(text, target)
        elif not any(issubclass(option, PARTS) for option in classes):
            return _constant(Text(text), str.__str__(text))
        return self._part({"class_path": text}, options, default)

    def _sequence(self, values: Any, options: list[Any], default: Any) -> Reading:
        containers = [option for option in options if _is_container(option)]
        lengths = [option for option in containers if _item_types(option, len(values))]
        chosen = next(iter(lengths or containers), Any)
        types = _item_types(chosen, len(values)) or [Any] * len(values)
        items = [self.read(value, kind) for value, kind in zip(values, types, strict=False)]
        container = get_origin(chosen) or chosen
        if container not in (tuple, set, frozenset):
            container = tuple if chosen is Any and isinstance(default, tuple) else list
        plain = [item.plain for item in items]
        return Reading(plain, lambda: container(item.build() for item in items))

    def _mapping(self, values: Mapping[Any, Any], options: list[Any], default: Any) -> Reading:
        records = [option for option in _classes(options) if _is_record(option)]
        if "class_path" in values:
            name = str(values["class_path"]).rpartition(".")[2]
            records = [record for record in records if record.__name__ == name]
            if not records:
                return self._part(values, options, default)
            values = values.get("init_args", {})
        if records:
            fields = self.arguments(records[0], values)
            return Reading(fields.plain, lambda: records[0](**fields.build()))
        mappings = [option for option in options if _is_mapping(option)]
        if not mappings and Any not in options:
            raise ValueError(f"it has {list(values)[:3]} where its class takes no mapping.")
        value_type = next((get_args(m)[-1] for m in mappings if get_args(m)), Any)
        return _joined({_key(key): self.read(item, value_type) for key, item in values.items()})

    def _resolve(self, path: Any, options: list[Any]) -> Any:
        target = self.trust.resolve(path)
        if self.trust.vouches_for(path, target):
            self.met_users_code = True
        elif not _suits(target, options):
            raise refusal(path)
        return target

    def _part(self, values: Mapping[Any, Any], options: list[Any], default: Any) -> Reading:
        if odd := values.keys() - {"class_path", *ARGUMENT_GROUPS}:
            raise ValueError(f"it has {str(odd.pop())[:60]!r} beside a class_path.")
        target = self._resolve(values["class_path"], options)
        if is_functional(target):
            raise refusal(values["class_path"])
        groups = {
            key: self.arguments(target, values[key]) for key in ARGUMENT_GROUPS if key in values
        }
        plain = {"class_path": values["class_path"]} | {k: v.plain for k, v in groups.items()}

        def build() -> Any:
            keywords = {k: v for group in groups.values() for k, v in group.build().items()}
            if _wants_factory(target, options, default):
                return partial(target, **keywords) if keywords else target
            return target(**keywords)

        return Reading(plain, build)


DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _is_torchs_optimizer(target: Any) -> bool:
    is_optimizer = inspect.isclass(target) and issubclass(target, Optimizer)
    return is_optimizer and target.__module__.startswith("torch.optim.")


def _joined(readings: dict[Any, Reading]) -> Reading:
    plain = {key: reading.plain for key, reading in readings.items()}
    return Reading(plain, lambda: {key: reading.build() for key, reading in readings.items()})


def _key(key: Any) -> Any:
    if isinstance(key, str):
        is_word = key.isidentifier() and not key.startswith("_") and key not in ARGUMENT_GROUPS
        return key if is_word else Text(key)
    if key is None or isinstance(key, int | float):
        return key
    raise ValueError(f"its description has a {type(key).__name__} as a key.")


def _registered(text: str, deserialize: Callable[[str], Any], options: list[Any]) -> Reading:
    """Read text as a type such as `timedelta`, or a path that must exist."""
    value = deserialize(text)
    # A parser checks these, so it needs the text. Beside a class it could take it for a config.
    closed = all(option is type(None) or get_registered_type(option) for option in options)
    return _constant(text if closed else Text(text), value)


def _is_path_of(text: str, target: Any) -> bool:
    module, _, name = text.rpartition(".")
    home = getattr(target, "__module__", None)
    return name == getattr(target, "__name__", None) and f"{home}.".startswith(f"{module}.")


def _classes(options: list[Any]) -> list[type]:
    """Return the classes of which an instance is wanted."""
    origins = [get_origin(option) or option for option in options if not _is_callable(option)]
    return [kind for kind in origins if inspect.isclass(kind) and kind not in (Any, type)]


def _is_protocol(option: Any) -> bool:
    return bool(getattr(option, "_is_protocol", False))


def _is_callable(option: Any) -> bool:
    if (get_origin(option) or option) is collections.abc.Callable:
        return True
    return _is_protocol(option) and "__call__" in vars(option)


def _is_type(option: Any) -> bool:
    return (get_origin(option) or option) is type


def _has_origin(option: Any, kind: Any) -> bool:
    origin = get_origin(option) or option
    return inspect.isclass(origin) and issubclass(origin, kind)


def _is_mapping(option: Any) -> bool:
    return _has_origin(option, Mapping)


def _is_container(option: Any) -> bool:
    other = str | bytes | Mapping | os.PathLike | nn.Module | torch.Tensor
    return _has_origin(option, collections.abc.Iterable) and not _has_origin(option, other)


def _is_record(kind: type) -> bool:
    """Tell whether a class is a dataclass, or its like from attrs or pydantic."""
    return is_dataclass(kind) or hasattr(kind, "__attrs_attrs__") or hasattr(kind, "model_fields")


def _item_types(container: Any, count: int) -> list[Any]:
    """Return the type of each of so many items, or none for a tuple of another length."""
    given = list(get_args(container))
    if get_origin(container) is tuple and ... not in given:
        return given if len(given) == count else []
    return given[:1] * count


def _products(options: list[Any]) -> list[type]:
    """Return the classes that an argument's factories make, or that it takes as classes."""
    results: list[Any] = []
    for option in options:
        if _is_type(option) or (_is_callable(option) and not _is_protocol(option)):
            results += get_args(option)[-1:]
        elif _is_callable(option):
            results.append(return_type(option.__call__))
    return _classes([kind for result in results for kind in alternatives(result)])


def _fits_an_instance(target: type, classes: list[type]) -> bool:
    return any(issubclass(target, kind) for kind in classes if not _is_protocol(kind))


def _suits(target: Any, options: list[Any]) -> bool:
    """Tell whether a part of a known package is of a kind that an argument takes."""
    wanted = [*_classes(options), *_products(options)]
    unspecific = any(
        option is Any or option is type or _is_protocol(option) or _is_callable(option)
        for option in options
    )
    if not inspect.isclass(target):
        return unspecific or nn.Module in wanted
    return _fits_an_instance(target, wanted) or (unspecific and issubclass(target, PARTS))


def _wants_factory(target: Any, options: list[Any], default: Any) -> bool:
    if not inspect.isclass(target):
        return nn.Module in _products(options)
    if _fits_an_instance(target, _classes(options)):
        return False
    if _fits_an_instance(target, _products(options)) or any(map(_is_type, options)):
        return True
    # An argument without a type shows by its default, or by needing parameters, what it takes.
    return isinstance(default, type | partial) or issubclass(target, Optimizer | LRScheduler)
