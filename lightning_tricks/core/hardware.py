"""Where, and in which precision, this machine computes fastest."""

from typing import Any

import torch

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(True) or torch.device("cpu")


def fastest_precision(accelerator: Any) -> str:
    """Return bf16 where the hardware computes in it, fp16 on older GPUs, and otherwise fp32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    if accelerator == "cpu" or (accelerator == "auto" and not torch.accelerator.is_available()):
        features = torch.cpu.get_capabilities()
        if features.get("avx512_bf16") or features.get("amx_bf16"):
            return "bf16-mixed"
    return "32-true"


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
