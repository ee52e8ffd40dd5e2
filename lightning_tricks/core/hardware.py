"""Where, and in which precision, this machine computes fastest."""

from typing import Any

import torch

ACCELERATORS = "cuda", "mps", "xpu"
AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def best_device() -> torch.device:
    for kind in ACCELERATORS:
        if torch.get_device_module(kind).is_available():
            return torch.device(kind)
    return torch.device("cpu")


def _cpu_computes_bf16() -> bool:
    # The public `get_capabilities` came with torch 2.11, whose wheels drop V100 and Pascal cards.
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def fastest_precision(accelerator: Any) -> str:
    """Return bf16 where the hardware computes in it, fp16 on older GPUs, and otherwise fp32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    is_cpu = accelerator == "cpu" or (accelerator == "auto" and best_device().type == "cpu")
    return "bf16-mixed" if is_cpu and _cpu_computes_bf16() else "32-true"


def preferred_precision(module: object, accelerator: Any = "auto") -> str:
    """Return the fastest precision for a module that sets `mixed_precision`, and else fp32."""
    return (
        fastest_precision(accelerator) if getattr(module, "mixed_precision", False) else "32-true"
    )


def fastest_dtype(device: torch.device) -> torch.dtype:
    return AUTOCAST.get(fastest_precision(device.type), torch.float32)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute in `dtype` if it is a half-precision one, and otherwise as the tensors are."""
    half = dtype in AUTOCAST.values()
    return torch.autocast(device.type, dtype if half else None, enabled=half)
