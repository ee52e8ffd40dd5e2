"""What each task offers for export."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_tricks.analysis.sampling import seeded_noise
from lightning_tricks.answers.calibration import Calibration, in_use
from lightning_tricks.deploy import save_darknet
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.deploy.onnx_files import EXAMPLES, Decoded, Tempered
from lightning_tricks.deploy.onnx_suppression import with_suppression
from lightning_tricks.layers import HashedLinear
from lightning_tricks.storage.files import write_text


def _images(task: Any, data: Any) -> dict[str, Tensor]:
    """Return example images, or nothing where neither the data nor the task knows their shape."""
    if hasattr(data, "example_images"):
        return {"images": data.example_images(EXAMPLES, torch.Generator().manual_seed(0))}
    return {} if task.example_input_array is None else {"images": task.example_input_array}


def _metadata(task: Any, data: Any, part: str = "network") -> dict[str, Any]:
    return getattr(data, "export_metadata", {}) | {"network": task.hparams.get(part)}


def embedding_export(task: Any, data: Any) -> Exported:
    return Exported(task, _images(task, data), ["embeddings"], _metadata(task, data), task.network)


def classifier_export(task: Any, data: Any) -> Exported:
    exported = Exported(task, _images(task, data), ["logits"], _metadata(task, data), task.network)
    exported.forward_through = lambda graph: partial(_logits_through, graph)
    exported.metadata["classifier"] = {
        "flip_average": task.flip_average,
        "shift_average": task.shift_average,
        "network_suffices": task.network_suffices,
    }
    calibration = in_use(task)
    exported.metadata["calibration"] = asdict(calibration)
    if calibration.temperature != 1:
        exported.network = Tempered(task, calibration.temperature)
    if task.multi_label:
        # Each logit goes through a sigmoid of its own, and not through a softmax.
        exported.metadata["multi_label"] = True
    if task.preprocess:
        reason = "The network alone would lack its preprocess layer. Export to .onnx."
        exported.refusals[".safetensors"] = reason
    if any(isinstance(layer, HashedLinear) for layer in task.modules()):
        reason = "ONNX cannot hold the tables of a HashedLinear. Use .safetensors."
        exported.refusals[".onnx"] = reason
    return exported


def _logits_through(graph: Callable[..., list[Tensor]], images: Tensor) -> Tensor:
    return graph(images.cpu())[0].to(images.device)


def _boxes_through(graph: Callable[..., list[Tensor]], selection: Any, images: Tensor) -> list[Any]:
    outputs = [output.to(images.device) for output in graph(images.cpu())]
    return list(map(selection.among, *outputs))


def generator_export(task: Any, data: Any, truncation: float | None) -> Exported:
    sampler = task.sampler
    inputs = {
        "noise": seeded_noise(range(EXAMPLES), sampler.noise_size),
        "labels": torch.arange(EXAMPLES) % sampler.num_classes,
    }
    metadata = _metadata(task, data, "generator")
    metadata.pop("preprocessing", None)
    metadata |= {"noise_size": sampler.noise_size, "truncation": truncation, "pixel_range": [-1, 1]}
    standing = partial(sampler.standing, truncation)
    return Exported(task.generator, inputs, ["images"], metadata, context=standing)


def detector_export(
    task: Any, data: Any, suppress: float | Literal[True] | None = None
) -> Exported:
    """`suppress` is the lowest score of the final boxes, or True for the model's threshold."""
    coding = task.loss.box_coding
    decoded = Decoded(task.network, coding)
    metadata = _metadata(task, data)
    exported = Exported(decoded, _images(task, data), ["boxes", "scores"], metadata, task.network)
    selection = task.selection
    metadata["detector"] = {
        "box_coding": task.stored_arguments().get("box_coding"),
        "score_threshold": selection.min_score,
        "nms_threshold": selection.max_overlap,
        "max_detections": selection.limit,
        "box_voting": selection.voting,
    }
    if suppress is None or suppress is True:
        calibration = in_use(task)
    else:
        calibration = Calibration(threshold=suppress)
    metadata["calibration"] = asdict(calibration)
    if suppress is True:
        suppress = calibration.threshold
    exported.forward_through = lambda graph: partial(_boxes_through, graph, selection)
    exported.writers[".weights"] = partial(_write_darknet, task.network, data)
    if type(coding) is not type(task.network.box_coding):
        exported.refusals[".weights"] = f"Darknet cannot decode {type(coding).__name__}."
    if suppress is not None:
        if not 0 <= suppress < 1:
            raise ValueError(f"--suppress takes the lowest score to keep, below 1, not {suppress}.")
        metadata["suppressed_below"] = suppress
        exported.extend_onnx = partial(with_suppression, selection=selection, min_score=suppress)
        reason = "Only an .onnx file can hold suppression. Leave --suppress out."
        exported.refusals |= dict.fromkeys((".weights", ".safetensors", ".ckpt"), reason)
    return exported


def _write_darknet(network: Any, data: Any, path: Path) -> None:
    if size := getattr(data, "size", None):
        network.sections[0].set(height=size[0], width=size[1])
    save_darknet(network, path, path.with_suffix(".cfg"), getattr(data, "resize", None))
    if names := getattr(data, "class_names", None):
        lines = [" ".join(name.split()) + "\n" for name in names]
        write_text(path.with_suffix(".names"), "".join(lines))
    rank_zero_info(
        "Darknet's files hold neither a threshold nor the settings of suppression, so their boxes "
        "may differ from the run's. The other formats keep both."
    )
