"""Keeping a run of a function from changing what the next one starts with."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from torch import nn

from lightning_tricks.core.namespaces import has_class
from lightning_tricks.core.preserve import preserved_attributes
from lightning_tricks.experiments.engine.digests import MOST_SETTINGS, is_users

DEEPEST_SETTING = 4


@contextmanager
def left_as_found(
    variables: dict[str, Any], settings: Mapping[str, Any], notes: list[str]
) -> Iterator[None]:
    """Undo what a block does to the objects that outlive it.

    Those are networks, callbacks such as `EarlyStopping`, and configs that take the variant's
    settings. Other changes may be meant to last, as a list of results is, and get a note if they
    look like settings.
    """
    with ExitStack() as undo:
        for name, value in _reached(variables, DEEPEST_SETTING):
            if isinstance(value, nn.Module):
                undo.callback(_put_back, value, _movable_weights(value))
            elif has_class(value, "Callback") and not is_users(type(value)):
                undo.enter_context(preserved_attributes([value]))
            elif has_class(value, "DictConfig"):
                # OmegaConf changes its nodes in place.
                undo.callback(value.__setstate__, deepcopy(value).__getstate__())
            elif (items := _items_of(value)) is not None:
                undo.callback(_review, name, items, dict(items), settings, notes)
        yield


def _items_of(value: Any) -> dict[Any, Any] | None:
    """Return the items of what may be a config."""
    if has_class(value, "Module", "Callback", "LightningDataModule", "DictConfig"):
        return None
    if has_class(value, "Namespace", "SimpleNamespace") or is_users(type(value)):
        value = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return value if isinstance(value, dict) and len(value) <= MOST_SETTINGS else None


def _reached(items: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in list(items.items()):
        yield str(name), value
        inner = dict(enumerate(value[:MOST_SETTINGS])) if type(value) is list else _items_of(value)
        if depth and inner:
            yield from _reached(inner, depth - 1)


def _movable_weights(network: nn.Module) -> dict[str, Any]:
    tensors = [*network.named_buffers(), *network.named_parameters()]
    return {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in tensors
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    }


def _put_back(network: nn.Module, weights: dict[str, Any]) -> None:
    for name, tensor in [*network.named_buffers(), *network.named_parameters()]:
        if name in weights and tensor.shape == weights[name].shape:
            tensor.data.copy_(weights[name])


def _review(
    name: str,
    items: MutableMapping[Any, Any],
    before: dict[Any, Any],
    settings: Mapping[str, Any],
    notes: list[str],
) -> None:
    for key, value in list(items.items()):
        if key in settings and key in before:
            items[key] = before[key]
        elif key in settings:
            del items[key]
        elif isinstance(before.get(key), float | str | bool) and value != before[key]:
            owner = name.rpartition(".")[2]
            notes.append(
                f"train changes {key} of {owner}, which later runs see. Does it need a copy?"
            )
