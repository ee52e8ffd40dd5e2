"""Building what a checkpoint describes within the memory that its tensors account for."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode

from lightning_tricks.core.names import plain_name

# Weights that are stored in half precision are built in full, and initialisation makes copies.
BYTES_PER_STORED_BYTE, SPARE_BYTES = 6, 2**27
MODULES_PER_TENSOR, SPARE_MODULES = 20, 5000
FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full, torch.eye
# These take only a shape or a type from their second tensor.
CONVERSIONS = Tensor.view_as, Tensor.reshape_as, Tensor.type_as, Tensor.to


class TooLargeError(BaseException):
    """Leaves a constructor. It is no `Exception`, which the constructor might catch."""


class _Budget(TorchFunctionMode):
    """Counts the tensors that are asked for, before they exist."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self.size = size
        self.used = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES and str(kwargs.get("device")) != "meta":
            self.used += func(*args, **kwargs | {"device": "meta"}).nbytes
        result_values = 0 if func in CONVERSIONS else _broadcast_values(args)
        if max(self.used, 4 * result_values) > self.size:
            raise TooLargeError
        return func(*args, **kwargs)


def _broadcast_values(args: Any) -> int:
    """Return the size of an elementwise result, which a view of few values can make huge."""
    shapes = [arg.shape for arg in args if type(arg) is Tensor and not arg.is_meta]
    if not shapes:
        return 0
    axes = max(map(len, shapes))
    padded = [(1,) * (axes - len(shape)) + tuple(shape) for shape in shapes]
    sides = [set(along) - {1} for along in zip(*padded, strict=True)]
    if any(len(along) > 1 for along in sides):
        return 0
    return math.prod(max(along, default=1) for along in sides)


def build_within[Built](
    build: Callable[[], Built], stored_bytes: float, stored_tensors: int
) -> Built:
    """Call `build`, and raise `TooLargeError` before it takes far more than was stored."""
    modules_left = MODULES_PER_TENSOR * stored_tensors + SPARE_MODULES

    def count_module(*_: Any) -> None:
        nonlocal modules_left
        modules_left -= 1
        if modules_left < 0:
            raise TooLargeError

    with ExitStack() as undo:
        undo.enter_context(register_module_module_registration_hook(count_module))
        undo.enter_context(_Budget(BYTES_PER_STORED_BYTE * stored_bytes + SPARE_BYTES))
        return build()


def omits_weights_by_design(build: Callable[[], nn.Module], stored: dict[str, Any]) -> bool:
    """Tell whether a user's module is larger than its checkpoint only by weights it never saves.

    That is judged on the meta device, where tensors take no memory.
    """
    try:
        with torch.device("meta"):
            outline = build_within(build, math.inf, len(stored) + SPARE_MODULES)
    except TooLargeError:
        return False
    except (NotImplementedError, RuntimeError):
        # Its constructor needs real values, as one that loads pretrained weights does.
        return True
    shapes = {plain_name(name): getattr(value, "shape", None) for name, value in stored.items()}
    lenient = not getattr(outline, "strict_loading", True)
    for name, parameter in outline.named_parameters():
        if plain_name(name) not in shapes:
            if parameter.requires_grad and not lenient:
                return False
        elif shapes[plain_name(name)] != parameter.shape:
            return False
    return True
