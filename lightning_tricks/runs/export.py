"""From a checkpoint, or from Darknet's files, to the files that others can load."""

import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from lightning_tricks.analysis.sampling import seeded_noise
from lightning_tricks.data import DetectionData, ImageData
from lightning_tricks.data.detection.yolo_txt import read_names
from lightning_tricks.deploy import load_darknet, save_darknet
from lightning_tricks.deploy.onnx_files import Decoded, save_onnx
from lightning_tricks.layers import HashedLinear
from lightning_tricks.runs.building import rebuild
from lightning_tricks.runs.checkpoints import read_checkpoint
from lightning_tricks.runs.saved_run import SavedRun
from lightning_tricks.storage.files import replacing, write_text
from lightning_tricks.storage.specs import UNSAVED
from lightning_tricks.storage.weight_files import load_weights, write_safetensors
from lightning_tricks.tasks import GAN, AdaNetClassifier, Detector
from lightning_tricks.tasks.task import Task

EXAMPLES = 3


@dataclass
class Exportable:
    """A task with its weights in place, and the data that knows its classes and preprocessing."""

    model: Task
    data: Any

    @classmethod
    def from_checkpoint(
        cls, path: Path, raw: bool = False, root: str | None = None
    ) -> "Exportable":
        checkpoint = read_checkpoint(path)
        model, data = rebuild(checkpoint, path, root)
        if not (isinstance(model, Task) and isinstance(data, ImageData | DetectionData)):
            raise ValueError(f"{path} is not a run of one of our tasks on one of our DataModules.")
        if raw and isinstance(model, AdaNetClassifier):
            # The saved thresholds are those of the averaged weights.
            (run := SavedRun(path, root=root)).load_raw()
            return cls(run.model.cpu(), run.data)
        weights = dict(checkpoint["state_dict"])
        for state in checkpoint.get("callbacks", {}).values() if raw else ():
            weights |= state.get("raw", {})
        load_weights(model, weights, str(path))
        return cls(model.eval(), data)

    @classmethod
    def from_darknet(cls, cfg: Path, weights: Path, names: Path | None) -> "Exportable":
        network = load_darknet(cfg, weights)
        classes = read_names(str(names)) if names else list(map(str, range(network.num_classes)))
        if len(classes) != network.num_classes:
            raise ValueError(f"{names} has {len(classes)} names for {network.num_classes} classes.")
        data = DetectionData(image_size=network.image_size, channels=network.channels)  # type: ignore[arg-type]
        data.load_state_dict({"classes": classes, "category_ids": list(range(len(classes)))})
        return cls(Detector(network).eval(), data)

    @property
    def part(self) -> str:
        return "generator" if isinstance(self.model, GAN) else "network"

    def metadata(self, truncation: float | None) -> dict[str, str]:
        """Return JSON texts: the classes, the preprocessing, and how to build the network."""
        facts: dict[str, Any] = {"classes": self.data.class_names}
        if isinstance(self.data, DetectionData):
            facts["category_ids"] = self.data.categories.category_ids
            facts["preprocessing"] = {
                "channels": self.data.channels,
                "size": self.data.size,
                "resize": "letterbox",
                "fill": 0.5,
                "pixel_range": [0, 1],
            }
        elif isinstance(self.model, GAN):
            facts |= {
                "noise_size": self.model.sampler.noise_size,
                "truncation": truncation,
                "pixel_range": [-1, 1],
            }
        else:
            steps = {
                key: value for key, value in asdict(self.data.format).items() if key != "classes"
            }
            arguments = self.data.hparams
            unsaved = arguments.get(UNSAVED, [])
            custom = arguments.get("eval_transforms") or "eval_transforms" in unsaved
            resize = "the run's eval_transforms" if custom else "scale and centre crop"
            facts["preprocessing"] = steps | {"resize": resize, "pixel_range": [0, 1]}
        facts["network"] = self.model.hparams.get(self.part)
        return {key: json.dumps(value) for key, value in facts.items()}

    def write(self, output: Path, truncation: float | None = None) -> list[Path]:
        """Write the format that the suffix names, and return the files."""
        model = self.model
        if truncation is not None and not isinstance(model, GAN):
            raise ValueError("--truncation is for a GAN.")
        writers = {
            ".safetensors": self._safetensors,
            ".onnx": self._onnx,
            ".weights": self._darknet,
            ".ckpt": self._checkpoint,
        }
        with model.sampler.standing(truncation) if isinstance(model, GAN) else nullcontext():
            companions = writers[output.suffix.lower()](output, self.metadata(truncation))
        return [output, *(companions or [])]

    def _safetensors(self, output: Path, metadata: dict[str, str]) -> None:
        if getattr(self.model, "preprocess", None):
            raise ValueError("The network alone would lack its preprocess layer. Export to .onnx.")
        state = self.model.get_submodule(self.part).state_dict()
        write_safetensors(output, state, metadata)

    def _onnx(self, output: Path, metadata: dict[str, str]) -> None:
        model, rng = self.model, torch.Generator().manual_seed(0)
        if any(isinstance(layer, HashedLinear) for layer in model.modules()):
            raise ValueError("ONNX cannot hold the tables of a HashedLinear. Use .safetensors.")
        network: nn.Module
        inputs: dict[str, Tensor]
        if isinstance(model, GAN):
            network, outputs = model.generator, ["images"]
            labels = torch.arange(EXAMPLES) % model.sampler.num_classes
            inputs = {
                "noise": seeded_noise(range(EXAMPLES), model.sampler.noise_size),
                "labels": labels,
            }
        elif isinstance(model, Detector):
            network, outputs = Decoded(model.network, model.loss.box_coding), ["boxes", "scores"]
            inputs = {
                "images": torch.rand(EXAMPLES, self.data.channels, *self.data.size, generator=rng)
            }
        else:
            network, outputs = model, ["logits"]
            inputs = {"images": self.data.example_images(EXAMPLES, rng)}
        save_onnx(network, output, inputs, outputs, metadata)

    def _darknet(self, output: Path, metadata: dict[str, str]) -> list[Path]:
        model = self.model
        if not isinstance(model, Detector):
            raise ValueError("Only a detector can be written as Darknet weights.")
        if type(model.loss.box_coding) is not type(model.network.box_coding):
            raise ValueError(f"Darknet cannot decode {type(model.loss.box_coding).__name__}.")
        model.network.sections[0].set(height=self.data.size[0], width=self.data.size[1])
        cfg, names = output.with_suffix(".cfg"), output.with_suffix(".names")
        save_darknet(model.network, output, cfg)
        write_text(names, "".join(" ".join(name.split()) + "\n" for name in self.data.class_names))
        return [cfg, names]

    def _checkpoint(self, output: Path, metadata: dict[str, str]) -> None:
        checkpoint = {
            "state_dict": self.model.state_dict(),
            "hyper_parameters": dict(self.model.hparams),
            "datamodule_hyper_parameters": dict(self.data.hparams),
            type(self.data).__qualname__: self.data.state_dict(),
            "pytorch-lightning_version": lightning.__version__,
        }
        self.model.on_save_checkpoint(checkpoint)
        with replacing(output) as temporary:
            torch.save(checkpoint, temporary)
