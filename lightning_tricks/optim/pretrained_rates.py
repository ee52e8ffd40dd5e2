"""How fast pretrained weights may learn."""

from collections.abc import Iterable
from statistics import median

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.core import shards

#: Adam's step as a share of a typical weight, at the rate `USUAL_RATE`.
CONVOLUTIONAL_STEP = 0.0025
TRANSFORMER_STEP = 0.001
USUAL_RATE = 0.001
#: For optimizers whose step is not of the size of their rate.
USUAL_FACTOR = 0.1


def pretrained_lr_factor(
    network: nn.Module, parameters: Iterable[Tensor], optimizer: Optimizer
) -> float:
    """Return the share of a new layer's learning rate that suits some pretrained parameters.

    Adam moves each weight by about its rate, and published weights differ widely in size: 0.25
    in `resnet18.a1_in1k`, and 0.015 in DINOv2. So the factor follows their size. Networks with
    LayerNorm, as transformers, get less.
    """
    sizes = [_root_mean_square(weight) for weight in parameters if weight.ndim > 1]
    sizes = [size for size in sizes if size > 0]
    is_adam = "betas" in optimizer.param_groups[0]
    if not (sizes and is_adam):
        return USUAL_FACTOR
    has_layer_norm = any(isinstance(layer, nn.LayerNorm) for layer in network.modules())
    step = TRANSFORMER_STEP if has_layer_norm else CONVOLUTIONAL_STEP
    factor = min(1.0, step * median(sizes) / USUAL_RATE)
    # Two digits can be typed again, and are the same on every device.
    return float(f"{factor:.2g}")


def _root_mean_square(weight: Tensor) -> float:
    return float(shards.whole(weight.detach()).float().square().mean().sqrt())
