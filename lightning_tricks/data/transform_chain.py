"""A user's list of torchvision transforms, and what it says about the images' format."""

from typing import Any

from torchvision.transforms import v2


def chained(transforms: list[v2.Transform], format: dict[str, Any]) -> v2.Compose | None:
    """Chain the transforms, and note in `format` their choice of normalisation or channels.

    That choice holds for all splits, so `Normalize` is left out of the chain.
    """
    steps: list[v2.Transform] = []
    for step in transforms:
        if isinstance(step, v2.Normalize):
            format.update(mean=list(step.mean), std=list(step.std))
        elif isinstance(step, v2.Grayscale) and step.num_output_channels == 1:
            format["channels"] = 1
        elif isinstance(step, v2.MixUp | v2.CutMix):
            raise ValueError("MixUp and CutMix change the labels: set them on the Classifier.")
        elif isinstance(step, v2.Compose):
            steps += filter(None, [chained(step.transforms, format)])
        else:
            steps.append(step)
            if isinstance(step, v2.RGB | v2.Grayscale):
                format["channels"] = 3
    return v2.Compose([*steps, v2.ToImage(), v2.ToPureTensor()]) if steps else None
