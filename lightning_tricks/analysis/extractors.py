"""The networks in whose features generated images are compared with real ones."""

import re
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

RANDOM, INCEPTION = "random_conv", "inception"
Extracted = tuple[Tensor, Tensor | None]


def metric_name(score: str, extractor: str) -> str:
    """Name a score after its extractor. Only the standard Inception earns the standard names.

    >>> metric_name("frechet", "inception"), metric_name("frechet", "resnet18.a1_in1k")
    ('fid', 'frechet_resnet18_a1_in1k')
    """
    if extractor == INCEPTION:
        return {"frechet": "fid", "kernel": "kid", "score": "inception_score"}.get(score, score)
    return f"{score}_{re.sub(r'[^A-Za-z0-9]+', '_', extractor)}"


def load_extractor(name: str) -> nn.Module:
    """Return a module from uint8 RGB images to their features and, if it has any, logits."""
    if name == RANDOM:
        return RandomConvFeatures().eval()
    if name == INCEPTION and not find_spec("torch_fidelity"):
        raise ValueError("The standard Inception needs torch-fidelity. Install the extra [fid].")
    try:
        return (StandardInception() if name == INCEPTION else TimmFeatures(name)).eval()
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"Cannot load the extractor {name!r}: {error}\nChoose {RANDOM}, which needs no "
            f"download, {INCEPTION}, or a pretrained timm model."
        ) from error


def texture(images: Tensor) -> Tensor:
    """Return the log contrast of uint8 images at four scales, from the finest at 32 px.

    Pooled features average this away, and so put noise and flat colour among the real images.
    """
    fine = F.interpolate(images / 255, (32, 32), mode="bilinear", antialias=True)
    contrasts = []
    for _ in range(4):
        coarse = F.avg_pool2d(fine, 2)
        detail = fine - F.interpolate(coarse, scale_factor=2)
        contrasts.append(detail.square().mean((1, 2, 3)).sqrt())
        fine = coarse
    # Contrast below one grey level is rounding.
    return (torch.stack(contrasts, 1) + 1 / 255).log()


class RandomConvFeatures(nn.Module):
    """Three fixed random convolutions at 32 px, each averaged over the quadrants of the image."""

    def __init__(self) -> None:
        super().__init__()
        # Unlike torch, RandomState promises the same numbers in every release.
        rng = np.random.RandomState(0)
        for index, (before, after) in enumerate(pairwise([3, 16, 32, 48])):
            filters = torch.from_numpy(rng.standard_normal((after, before, 3, 3))).float()
            filters -= filters.mean((1, 2, 3), keepdim=True) * (index > 0)
            self.register_buffer(f"filters{index}", filters * (3 / before / 9) ** 0.5)

    def forward(self, images: Tensor) -> Extracted:
        features = F.interpolate(images / 127.5 - 1, (32, 32), mode="bilinear", antialias=True)
        pooled = []
        for index, filters in enumerate(self.buffers()):
            features = F.conv2d(features, filters, stride=2 if index else 1, padding=1).relu()
            pooled.append(F.adaptive_avg_pool2d(features, 2).flatten(1))
        return torch.cat(pooled, 1), None


class StandardInception(nn.Module):
    """The TensorFlow Inception of published FID figures, as torch-fidelity ports it."""

    def __init__(self) -> None:
        super().__init__()
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

        self.network = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"])

    def forward(self, images: Tensor) -> Extracted:
        return self.network(images)


class TimmFeatures(nn.Module):
    """The pooled features of a pretrained timm model, DINOv2 included."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        import timm

        # DINOv2 is scored at 224 px (arXiv 2306.04675); timm's 518 costs five times that.
        options: dict[str, Any] = {"img_size": 224} if "dinov2" in name else {}
        self.network = timm.create_model(name, pretrained=True, **options)
        config = timm.data.resolve_model_data_config(self.network)
        self.size = options.get("img_size", config["input_size"][1:])
        for key in "mean", "std":
            self.register_buffer(key, 255 * torch.tensor(config[key])[:, None, None])

    def forward(self, images: Tensor) -> Extracted:
        resized = F.interpolate(images.float(), self.size, mode="bicubic", antialias=True)
        network: Any = self.network
        maps = network.forward_features((resized - self.mean) / self.std)
        logits = network.forward_head(maps) if network.num_classes else None
        return network.forward_head(maps, pre_logits=True), logits
