"""Networks on their way to and from files."""

from typing import TYPE_CHECKING

from lightning_tricks.core.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_tricks.deploy.biggan_files import load_biggan
    from lightning_tricks.deploy.darknet_files import load_darknet, save_darknet
    from lightning_tricks.deploy.decomposition import decompose
    from lightning_tricks.deploy.freezing import freeze
    from lightning_tricks.deploy.frozen import Frozen
    from lightning_tricks.deploy.onnx_files import save_onnx

__all__ = [
    "Frozen",
    "decompose",
    "freeze",
    "load_biggan",
    "load_darknet",
    "save_darknet",
    "save_onnx",
]

__getattr__ = lazy_names(
    __name__,
    {
        "Frozen": "frozen",
        "decompose": "decomposition",
        "freeze": "freezing",
        "load_biggan": "biggan_files",
        "load_darknet": "darknet_files",
        "save_darknet": "darknet_files",
        "save_onnx": "onnx_files",
    },
)
