"""Contexts in which a measurement leaves no trace."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

RandomState = dict[str, Any]


def rng_state(device: torch.device) -> RandomState:
    """Return the global generators of Python, NumPy and torch, as data that a checkpoint takes."""
    kind, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state | {"torch": torch.get_rng_state()}


def set_rng_state(state: RandomState, device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu().clone())
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu().clone(), device)


@cache
def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


def seed_generators(seed: int) -> None:
    """Seed Python, NumPy and torch. Unlike `seed_everything`, this prints and exports nothing."""
    random.seed(seed)
    np.random.seed(seed)
    if _has_accelerator():
        torch.manual_seed(seed)
    else:
        # The other call takes a millisecond, to note the seed for devices that may come later.
        torch.default_generator.manual_seed(seed)


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """Restore the global generators, on the CPU and on `device`."""
    state = rng_state(device)
    try:
        yield
    finally:
        set_rng_state(state, device)


@contextmanager
def preserved_buffers_and_modes(network: nn.Module) -> Iterator[None]:
    """Restore every buffer, and every module's training flag."""
    modes = [(module, module.training) for module in network.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module, _ in modes
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for module, name, buffer, values in buffers:
            # Through `data`, a graph that saved the buffer can still run backward.
            buffer.data.copy_(values)
            setattr(module, name, buffer)


@contextmanager
def preserved_attributes(objects: Iterable[object], tensors: bool = False) -> Iterator[None]:
    """Restore the attributes of objects, and one level of what they hold.

    That level is the items of lists, dicts and sets, the state of random generators and, on
    request, the values of tensors.
    """
    with ExitStack() as undo:
        for attributes in (vars(owner) for owner in objects if hasattr(owner, "__dict__")):
            for value in (attributes, *attributes.values()):
                if restore := _restorer(value, tensors):
                    undo.callback(restore)
        yield


def _restorer(value: Any, tensors: bool) -> Callable[[], object] | None:
    match value:
        case list():
            return partial(value.__setitem__, slice(None), value.copy())
        case dict() | set():
            items = dict(value) if isinstance(value, dict) else set(value)
            return lambda: (value.clear(), value.update(items))
        case torch.Tensor() if tensors and not (value.requires_grad or value.is_inference()):
            return partial(value.data.copy_, value.clone())
        case torch.Generator():
            return partial(value.set_state, value.get_state())
        case random.Random():
            return partial(value.setstate, value.getstate())
        case np.random.RandomState():
            return partial(value.set_state, value.get_state())
        case np.random.Generator():
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


@contextmanager
def shadowed(owner: object, **methods: Any) -> Iterator[None]:
    """Put functions or values in front of an object's own for the length of a block."""
    before = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(owner)[name]
        vars(owner).update(before)


def uncalibrated(module: nn.Module) -> AbstractContextManager[None]:
    """Keep a module from applying its fitted temperature or threshold, if it has any."""
    if not hasattr(module, "fitted_calibration"):
        return nullcontext()
    return shadowed(module, fitted_calibration=lambda: None)
