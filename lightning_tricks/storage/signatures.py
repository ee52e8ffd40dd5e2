"""What a class or function declares of its arguments."""

import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from lightning_tricks.core.signature import signature

NO_DEFAULT: Any = object()
VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


@dataclass(frozen=True)
class Argument:
    """An argument's type, its default, and the module whose code declares it."""

    annotation: Any = Any
    default: Any = NO_DEFAULT
    home: str = ""


def arguments_of(target: Any) -> dict[str, Argument]:
    """Return the named arguments. A constructor with `**kwargs` also has those of its bases."""
    return _arguments_of(target)


@cache
def _arguments_of(target: Any) -> dict[str, Argument]:
    if not inspect.isclass(target):
        return _declared(target)
    found: dict[str, Argument] = {}
    for base in target.__mro__[:-1]:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            own = list(_declared(constructor).items())[1:]
            found |= {name: argument for name, argument in own if name not in found}
            kinds = [item.kind for item in signature(constructor).parameters.values()]
            if inspect.Parameter.VAR_KEYWORD not in kinds:
                break
    return found


def _declared(function: Callable[..., Any]) -> dict[str, Argument]:
    return {
        name: Argument(
            _resolved(parameter.annotation, function),
            NO_DEFAULT if parameter.default is parameter.empty else parameter.default,
            function.__module__,
        )
        for name, parameter in signature(function).parameters.items()
        if parameter.kind not in VARIADIC
    }


def return_type(function: Callable[..., Any]) -> Any:
    return _resolved(signature(function).return_annotation, function)


def _resolved(annotation: Any, function: Any) -> Any:
    """Evaluate one annotation of a function. It is `Any` if it names what is not imported."""
    if annotation is inspect.Parameter.empty:
        return Any
    alone = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return get_type_hints(alone, vars(typing) | inspect.unwrap(function).__globals__)["value"]
    except (AttributeError, NameError, SyntaxError, TypeError):
        return Any


def alternatives(annotation: Any) -> list[Any]:
    """Return the types that a union allows.

    >>> alternatives(Annotated[int | None, "a count"])
    [<class 'int'>, <class 'NoneType'>]
    """
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in alternatives(member)]
    if annotation is object or isinstance(annotation, typing.TypeVar):
        return [Any]
    return [annotation]
