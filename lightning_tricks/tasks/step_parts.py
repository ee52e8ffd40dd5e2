"""The parts of a training step that only compute, and that `compile=True` therefore compiles.

Logging, optimizers and draws on the host stay between them, so each part is one whole graph.
Nothing is wrapped or replaced in the module, whose `state_dict` and copies stay as they are.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_tricks.core.pooling import SafePooling

# Their hooks, such as that of `weight_norm`, are a lasting part of a network.
LIBRARIES = ("torch.", "timm.", "torchvision.")
HOOKED_CALLS_BEFORE_WARNING = 50


def step_part[Method: Callable[..., Any]](method: Method) -> Method:
    """Mark a task's method as one that takes and returns tensors, and has no other effect."""

    @wraps(method)
    def part(task: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(task, *args, **kwargs)
        run = task.compiler.form_of(method, task) if task.compiles else method
        on_mps = any(isinstance(value, Tensor) and value.is_mps for value in args)
        with SafePooling() if on_mps and torch.is_grad_enabled() else nullcontext():
            return run(task, *args, **kwargs)

    return cast(Method, part)


class Compiler:
    """Keeps one task's compiled parts. A copy starts without any."""

    def __init__(self) -> None:
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._hooked_calls = 0

    def __reduce__(self) -> Any:
        return Compiler, ()

    def form_of(self, method: Callable[..., Any], task: LightningModule) -> Callable[..., Any]:
        """Return a part as it is to run now: compiled, or as written."""
        trainer = task._trainer
        # In the first step errors stay readable, and callbacks can study the loss's graph.
        if not (trainer and trainer.training and task.training and trainer.global_step > 0):
            return method
        # Compiled code does not notice a hook that was added later, and would skip it.
        if any(map(_is_watched, task.modules())):
            self._hooked_calls += 1
            if self._hooked_calls == HOOKED_CALLS_BEFORE_WARNING:
                rank_zero_warn(
                    "compile=True has no effect while hooks, such as a callback's, watch the "
                    "network's layers."
                )
            return method
        self._hooked_calls = 0
        if method not in self._compiled:
            self._compiled[method] = _compile(method)
        return self._compiled[method]


def _is_watched(module: nn.Module) -> bool:
    hooks = [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]
    return any(not str(getattr(hook, "__module__", "")).startswith(LIBRARIES) for hook in hooks)


def _compile(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    # torch gives up on a code object after eight versions, which a study's tasks would use up.
    call.__code__ = call.__code__.replace(co_name=method.__qualname__.replace(".", "_"))
    return torch.compile(call)
