"""DataModules, with the readers and augmentation behind them."""

from typing import TYPE_CHECKING

from lightning_tricks.core.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_tricks.data.detection.canvas import BoxAugmentation
    from lightning_tricks.data.detection.detection_data import DetectionData
    from lightning_tricks.data.image_data import ImageData
    from lightning_tricks.data.lighting import PCALighting
    from lightning_tricks.data.resumable import ResumableLoader

__all__ = ["BoxAugmentation", "DetectionData", "ImageData", "PCALighting", "ResumableLoader"]

__getattr__ = lazy_names(
    __name__,
    {
        "BoxAugmentation": "detection.canvas",
        "DetectionData": "detection.detection_data",
        "ImageData": "image_data",
        "PCALighting": "lighting",
        "ResumableLoader": "resumable",
    },
)
