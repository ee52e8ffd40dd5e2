"""An imitated CUDA device. Values are computed on the CPU, and a mark on a storage places it.

It raises on mixed devices and on `numpy()` as CUDA does, on float64 as MPS does, and on host
tensors in collectives as NCCL does. It counts operations, and the points at which the host would
wait. It knows nothing of real kernels, streams or memory.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from traceback import walk_stack
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.devices import tf32

CUDA = torch.device("cuda", 0)
HOST = torch.device("cpu")
MOVES = {"to", "cpu", "cuda", "type_as", "as_tensor", "asarray", "tensor", "new_tensor"}
# These return a Python value, or a tensor whose shape depends on values.
READING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "_linalg_check_errors"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
    "nms",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
COLLECTIVES = "all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce"


class DeviceError(BaseException):
    """No `Exception`, so that the code under test cannot swallow it and fall back."""


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def is_on_device(value):
    if not isinstance(value, Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return value.layout == torch.strided and hasattr(value.untyped_storage(), "on_device")


def _is_within(module):
    return any(frame.f_globals.get("__name__") == module for frame, _ in walk_stack(None))


def _place(result):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in([result]):
            if tensor.dtype == torch.float64 and not _is_within("torch.amp.grad_scaler"):
                raise DeviceError("MPS has no float64.")
            if tensor.layout == torch.strided:
                tensor.untyped_storage().on_device = True
    return result


def _kind(value):
    """Return the type of device that an argument names, if it names one."""
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda", "meta"):
        return value.partition(":")[0]
    return None


def _caller():
    """Name the innermost line of the library or of Lightning."""
    frame = sys._getframe()
    while frame:
        for package in "lightning_tricks", "lightning":
            if frame.f_globals.get("__name__", "").startswith(f"{package}."):
                return f"{frame.f_globals['__name__']}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"


class Device:
    """What has happened on the device.

    Attributes:
        waits: The line of each host wait, and its cause.
        operations: How often each operator ran, views and allocations aside.
    """

    def __init__(self, rounds_to_tf32, pools_as_mps):
        self.properties = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_mps": pools_as_mps}
        self.rounds_to_tf32 = rounds_to_tf32
        self.waits = []
        self.operations = Counter()
        self.is_allocating = False
        self.is_copying_freely = False
        self.is_checking = True
        self.is_paused = False

    def wait(self, cause):
        if self.is_checking:
            self.waits.append(f"{_caller()} {cause}")

    @contextmanager
    def setting(self, **flags):
        before = {name: getattr(self, name) for name in flags}
        vars(self).update(flags)
        try:
            yield
        finally:
            vars(self).update(before)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_device = _kind(device) == "cuda"

    @property
    def device(self):
        return CUDA if self.is_on_device else HOST


class _Calls(TorchFunctionMode):
    """Answers where a tensor is, and carries out the calls that name a device."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.device.is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            asked = getattr(func.__self__, "__name__", "")
            is_faked = asked in self.device.properties and is_on_device(args[0])
            return self.device.properties[asked] if is_faked else func(*args)
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        starts_there = any(map(is_on_device, tensors_in(args[:1])))
        target = self._target(name, args, kwargs, starts_there)
        ends_there = target == "cuda" if target else starts_there
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "is_on_device", False) != ends_there:
            raise DeviceError(f"{name} got a generator of another device.")
        if target in ("cpu", "cuda"):
            return self._on_target(func, name, args, kwargs, ends_there)
        if starts_there and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not kwargs.get("force"):
                raise DeviceError("A tensor on the device cannot become a NumPy array.")
            self.device.wait(name)
            with self.device.setting(is_checking=False):
                return func(*args, **kwargs)
        # Only the CPU's form of one_hot reads the labels to check them.
        is_checking = self.device.is_checking and not (name == "one_hot" and len(args) > 1)
        is_free = name == "copy_" and bool(kwargs.get("non_blocking"))
        with self.device.setting(
            is_allocating=starts_there, is_checking=is_checking, is_copying_freely=is_free
        ):
            result = func(*args, **kwargs)
        return _place(result) if starts_there and name == "__deepcopy__" else result

    def _target(self, name, args, kwargs, starts_there):
        if name in ("cpu", "cuda"):
            return name
        if named := _kind(kwargs.get("device")):
            return named
        if name in ("to", "type_as") and len(args) > 1:
            if isinstance(args[1], Tensor) and not args[1].is_meta:
                return "cuda" if is_on_device(args[1]) else "cpu"
            return _kind(args[1])
        return "cuda" if name == "new_tensor" and starts_there else None

    def _on_target(self, func, name, args, kwargs, ends_there):
        source = args[1] if name == "new_tensor" else next(iter(args), None)
        crosses = is_on_device(source) != ends_there
        args = [HOST if _kind(value) else value for value in args]
        if "device" in kwargs:
            kwargs = kwargs | {"device": HOST}
        if name in MOVES and not crosses:
            result = source if name in ("cpu", "cuda") else func(*args, **kwargs)
            return _place(result) if ends_there else result
        # What is made out of the operators' sight starts on the host.
        with self.device.setting(is_checking=False, is_allocating=False), _disable_current_modes():
            result = source if name in ("cpu", "cuda") else func(*args, **kwargs)
            if name in MOVES:
                result = result.clone()
        if name in MOVES and not (kwargs.get("non_blocking") or args[-1] is True):
            self.device.wait("blocking copy")
        if ends_there and not name.startswith(("empty", "new_empty")):
            self.device.operations[name] += 1
        return _place(result) if ends_there else result


@cache
def _is_composite(operator):
    if operator.namespace != "aten":
        return False
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel(COMPOSITE) and not has_kernel("CPU")


class _Operators(TorchDispatchMode):
    """Checks and counts each operator, those of the backward pass included."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # For inference, operators such as `to` and `conv2d` arrive before they are taken apart.
        if _is_composite(func):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        inputs = list(tensors_in([*args, *kwargs.values()]))
        strays = [tensor for tensor in inputs if not is_on_device(tensor)]
        is_there = len(strays) < len(inputs) if inputs else self.device.is_allocating
        if not is_there or name == "set_":
            return func(*args, **kwargs)
        if "empty" not in name and name != "_unsafe_view":
            self.device.operations[name] += 1
        if name in ("copy_", "_foreach_copy_"):
            # A host scalar travels as an argument of the kernel.
            is_scalar = all(tensor is args[1] and not tensor.ndim for tensor in strays)
            if not (is_scalar or self.device.is_copying_freely):
                self.device.wait("blocking copy")
            return func(*args, **kwargs)
        if self.device.is_checking:
            self._check(name, args, kwargs, strays)
        if self.device.rounds_to_tf32:
            args = tf32.rounded_arguments(name, args)
        return _place(func(*args, **kwargs))

    def _check(self, name, args, kwargs, strays):
        if name in INDEXING:
            if not is_on_device(args[0]):
                raise DeviceError(f"{name} got indices on the device for a tensor on the host.")
            indices = list(tensors_in(args[1]))
            strays = [tensor for tensor in strays if all(tensor is not i for i in indices)]
            for index in indices:
                if index.dtype == torch.bool or not is_on_device(index):
                    self.device.wait("index by a mask or from the host")
        is_written = name.endswith("_") and any(tensor is args[0] for tensor in strays)
        if is_written or any(tensor.ndim and tensor.numel() for tensor in strays):
            raise DeviceError(f"{name} got tensors on the device and on the host.")
        is_pooling_backward = "pool2d" in name and name.endswith("backward")
        if is_pooling_backward and self.device.properties["is_mps"] and not args[1].is_contiguous():
            raise DeviceError(f"MPS aborts in {name} in channels-last layout.")
        if name in READING or (name == "repeat_interleave" and not kwargs.get("output_size")):
            self.device.wait(name)


def _as_nccl(collective, device):
    def checked(*args, **kwargs):
        if not all(map(is_on_device, tensors_in([*args, *kwargs.values()]))):
            raise DeviceError(f"NCCL's {collective.__name__} takes no tensor on the host.")
        with device.setting(is_checking=False), _disable_current_modes():
            return collective(*args, **kwargs)

    return checked


def _cuda_functions(has_bf16):
    capability = (8, 0) if has_bf16 else (7, 0)
    properties = SimpleNamespace(major=capability[0], minor=0, total_memory=2**34, name="imitated")
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": has_bf16,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        # The device draws from the host's generator, so it has no state of its own.
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
    }
    answers |= dict.fromkeys(["set_device", "empty_cache", "synchronize"])
    answers |= dict.fromkeys(["set_rng_state", "set_rng_state_all"])
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


def _autocast_on_the_host():
    original = torch.autocast.__init__

    def init(self, device_type, *args, **kwargs):
        original(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return mock.patch.object(torch.autocast, "__init__", init)


def _unobserved(function, device):
    def call(*args, **kwargs):
        with _disable_current_modes(), device.setting(is_paused=True):
            return function(*args, **kwargs)

    return call


@contextmanager
def imitated_cuda(has_bf16=True, rounds_to_tf32=False, pools_as_mps=False):
    """Make torch and Lightning find one CUDA device, and yield its `Device`."""
    device = Device(rounds_to_tf32, pools_as_mps)
    collectives = {name: _as_nccl(getattr(dist, name), device) for name in COLLECTIVES}
    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **_cuda_functions(has_bf16)),
            mock.patch.multiple(dist, **collectives),
            mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", create=True),
            mock.patch.object(torch, "Generator", _Generator),
            mock.patch.multiple(
                torch.accelerator,
                current_accelerator=lambda *_, **__: CUDA,
                current_stream=lambda *_: SimpleNamespace(is_capturing=lambda: False),
                # A DataLoader would start a thread that pins memory.
                is_available=lambda: False,
            ),
            # The exporter traces a copy on the host, and brings modes of its own.
            mock.patch.object(torch.onnx, "export", _unobserved(torch.onnx.export, device)),
            _autocast_on_the_host(),
            _Operators(device),
            _Calls(device),
        ):
            stack.enter_context(context)
        yield device
