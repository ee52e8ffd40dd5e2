"""Reading the generator checkpoints of the authors' BigGAN-PyTorch."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_tricks.networks import BigGANDeepGenerator, BigGANGenerator
from lightning_tricks.storage.torch_files import read_torch_file
from lightning_tricks.storage.weight_files import read_weights

# Their names and ours, as regular expressions that are applied in turn.
RENAMED = {
    r"^shared\.": "embedding.",
    r"\.bn\.(stored|running)_": ".stored_",
    r"^output_layer\.0\.gain": "norm.weight",
    r"^output_layer\.0\.stored_": "norm.running_",
    r"^output_layer\.0\.": "norm.",
    r"^output_layer\.2\.": "output.",
    r"\.stored_": ".norm.running_",
    r"\.conv_sc\.": ".shortcut.",
    r"\.theta\.": ".query.",
    r"\.phi\.": ".key.",
    r"\.g\.": ".value.",
    r"\.o\.": ".output.",
    r"\.gamma$": ".gain",
    r"\.u0$": ".u",
}
# Logged singular values, the vectors of the lesser ones, and counters.
UNUSED = re.compile(r".*\.(sv\d+|u[1-9]\d*|accumulation_counter|num_batches_tracked)")


def load_biggan(path: str | Path, eps: float = 1e-5) -> BigGANGenerator:
    """Return the generator of a `G.pth` or `G_ema.pth`, in evaluation mode.

    Args:
        path: The file. Its tensors decide the architecture, BigGAN-deep included.
        eps: The `BN_eps` of its training, which it does not hold. Those from TF Hub have 1e-4.
    """
    saved = read_weights(Path(path).expanduser())
    if not is_biggan(saved):
        raise ValueError(
            f"{path} is not a generator of the authors' BigGAN-PyTorch. Look for its G_ema.pth or "
            "G.pth. Ports such as Hugging Face's have other layers, and are not read."
        )
    deep = "blocks.0.0.conv4.weight" in saved
    try:
        with torch.device("meta"):
            network = (BigGANDeepGenerator if deep else BigGANGenerator)(
                **_sizes(saved, deep), eps=eps
            )
        counters = [key for key in network.state_dict() if key.endswith("num_batches_tracked")]
        weights = rename(saved, 1 + deep) | dict.fromkeys(counters, torch.tensor(0))
        network.to_empty(device="cpu").load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is no generator that BigGAN has: {str(error)[:400]}") from error
    return network.eval()


def is_bare_weights(path: Path) -> bool:
    """Tell a file of tensors alone, which is for `load_biggan`, from a run or its checkpoint."""
    if path.is_dir():
        return False
    return path.suffix == ".safetensors" or "state_dict" not in read_torch_file(path)[0]


def is_biggan(weights: Mapping[str, Tensor]) -> bool:
    return {"linear.weight", "output_layer.2.weight"} <= weights.keys()


def _sizes(saved: Mapping[str, Tensor], deep: bool) -> dict[str, Any]:
    depth, last = (2, "conv4") if deep else (1, "conv2")
    count = sum(bool(re.fullmatch(r"blocks\.\d+\.0\.conv1\.weight", key)) for key in saved)
    ends = range(depth - 1, count, depth)
    widths = [len(saved["linear.weight"]) // 16]
    widths += [len(saved[f"blocks.{end}.0.{last}.weight"]) for end in ends]
    first_size, gains = saved["linear.weight"].shape[1], saved["blocks.0.0.bn1.gain.weight"]
    classes, embedding = (
        saved["shared.weight"].shape if "shared.weight" in saved else (len(gains), 0)
    )
    sizes = {
        "resolution": 4 << len(ends),
        "num_classes": classes,
        "width": math.gcd(*widths),
        "multipliers": [width // math.gcd(*widths) for width in widths],
        "channels": len(saved["output_layer.2.weight"]),
        "embedding_size": embedding,
        "attention": [8 << i for i, end in enumerate(ends) if f"blocks.{end}.1.gamma" in saved],
    }
    if deep:
        return sizes | {"noise_size": first_size - embedding}
    split = 0 < embedding < gains.shape[1]
    return sizes | {"split_noise": split, "noise_size": first_size * (len(widths) if split else 1)}


def rename(saved: Mapping[str, Tensor], depth: int) -> dict[str, Tensor]:
    """Return their tensors under our names. They list `depth` blocks of a stage apart."""

    def place(match: re.Match[str]) -> str:
        stage, block = divmod(int(match[1]), depth)
        return f"stages.{stage}.{block + int(match[2])}"

    converted = {}
    for key, tensor in saved.items():
        if UNUSED.fullmatch(key):
            continue
        # Their own BatchNorm keeps standing statistics as sums.
        if ".stored_" in key and (
            count := saved.get(key.rsplit(".", 1)[0] + ".accumulation_counter")
        ):
            tensor = tensor / count
        for theirs, ours in RENAMED.items():
            key = re.sub(theirs, ours, key)
        key = re.sub(r"^blocks\.(\d+)\.(\d+)", place, key)
        key = re.sub(r"\.conv(\d)", lambda match: f".convs.{int(match[1]) - 1}", key)
        key = re.sub(r"\.bn(\d)", lambda match: f".rectifiers.{int(match[1]) - 1}.norm", key)
        converted[key] = tensor.flatten() if key.endswith(".u") else tensor
    return converted
