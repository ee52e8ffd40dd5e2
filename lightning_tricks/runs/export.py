"""From a model with its weights in place to the files that others can load."""

import copy
import json
import tempfile
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_tricks.callbacks.rehearsal import quiet_lightning
from lightning_tricks.core.preserve import uncalibrated
from lightning_tricks.core.signature import signature
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.deploy.onnx_files import ByKeyword, checked_graph, write_graph
from lightning_tricks.runs import calibrating
from lightning_tricks.runs.ensembling import Joined, returns_logits
from lightning_tricks.runs.quantizing import measured_int8, require_quantizable
from lightning_tricks.runs.run import Run
from lightning_tricks.runs.weight_sets import RAW, STORED, WeightSet
from lightning_tricks.storage.files import copy_file
from lightning_tricks.storage.formats import (
    ARGUMENT_KEYS,
    AVERAGED_KEY,
    CLASSES_KEY,
    CONFIG_KEY,
    FORMAT_KEY,
    FORMAT_VERSION,
    PRECISION_KEY,
)
from lightning_tricks.storage.specs import class_path
from lightning_tricks.storage.torch_files import write_torch_file
from lightning_tricks.storage.weight_files import write_safetensors


def export_run(
    run: Run,
    output: Path,
    use: str | None = None,
    calibrate: bool = False,
    int8: bool = False,
    **options: Any,
) -> list[Path]:
    """Write one of a run's sets of weights, by default the served one, and return the files.

    With `calibrate`, their temperature or threshold is first fitted on the validation split.
    With `int8`, an ONNX file's convolutions are quantised.
    """
    if int8 and output.suffix.lower() != ".onnx":
        raise ValueError("Only an .onnx file can be int8.")
    chosen = run.weight_set(use or run.served)
    name = chosen.name
    if len(chosen.members) > 1:
        if calibrate or int8:
            flag = "--calibrate" if calibrate else "--int8"
            raise ValueError(f"{flag} is for one network, and {name} is an ensemble.")
        return _export_ensemble(run, chosen, output, options)
    notes: dict[str, Any] = {PRECISION_KEY: run.precision}
    if name != STORED:
        notes[AVERAGED_KEY] = [] if name == RAW else [name]
    if config := run.checkpoint.content.get(CONFIG_KEY):
        # Loggers and callbacks are of no use without the state of training.
        notes[CONFIG_KEY] = {key: value for key, value in config.items() if key != "trainer"}
    with closing(run.each_member(chosen)) as holders:
        holder = next(holders)
        if holder is not run:
            notes.pop(CONFIG_KEY, None)
        if calibrate:
            calibrating.calibrate(holder.model, run)
        return Export(holder.model, run.data, notes, int8).write(output, **options)


def _export_ensemble(
    run: Run, chosen: WeightSet, output: Path, options: dict[str, Any]
) -> list[Path]:
    if output.suffix.lower() not in (".onnx", ".safetensors"):
        raise ValueError(
            f"A {output.suffix} file holds one network, and {chosen.name} has "
            f"{len(chosen.members)}. Export to .onnx or .safetensors, or call predict with --use."
        )
    copies = [copy.deepcopy(holder.model) for holder in run.each_member(chosen)]
    offers: list[Exported] = []
    for model in copies:
        # What was fitted to one member does not hold for them all.
        with uncalibrated(model), quiet_lightning() if offers else nullcontext():
            offers.append(Export(model, run.data).offer(options))
    join = partial(Joined, shares=chosen.shares, logits=returns_logits(run.model))
    if part := getattr(run.model, "ensemble_part", ""):
        whole = copy.deepcopy(run.model)
        whole.set_submodule(part, join([model.get_submodule(part) for model in copies]))
        exported = Export(whole, run.data).offer(options)
    else:
        exported = replace(offers[0], network=join([offer.network for offer in offers]))
    exported.weights = join(
        [offer.network if offer.weights is None else offer.weights for offer in offers]
    )
    exported.metadata["members"] = len(copies)
    return Export(run.model, run.data).write_offer(exported, output)


@dataclass
class Export:
    """A model and its data, ready to be written.

    Attributes:
        model: Its optional `exported` decides what the files hold.
        data: Its DataModule, or None.
        notes: Further entries of a `.ckpt`.
        int8: Whether to quantise an ONNX graph.
    """

    model: LightningModule
    data: Any
    notes: dict[str, Any] = field(default_factory=dict)
    int8: bool = False

    def write(self, output: Path, **options: Any) -> list[Path]:
        """Write the format that the suffix names, and return the files."""
        return self.write_offer(self.offer(options), output)

    def write_offer(self, exported: Exported, output: Path) -> list[Path]:
        suffix = output.suffix.lower()
        if reason := exported.refusals.get(suffix):
            raise ValueError(reason)
        with exported.context():
            if suffix in exported.writers:
                return _write_with_companions(exported.writers[suffix], output)
            if suffix == ".safetensors":
                holder = exported.network if exported.weights is None else exported.weights
                state = holder.state_dict()
                tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
                write_safetensors(output, tensors, _as_text(exported.metadata))
            elif suffix == ".onnx":
                self._write_onnx(exported, output)
            elif suffix == ".ckpt":
                write_torch_file(output, self._checkpoint())
            else:
                raise ValueError(f"{type(self.model).__name__} cannot be written as {suffix}.")
        return [output]

    def _write_onnx(self, exported: Exported, output: Path) -> None:
        if not exported.inputs:
            raise ValueError("ONNX needs example inputs. Set the module's example_input_array.")
        if self.int8:
            require_quantizable(self.model, self.data, exported)
        graph = checked_graph(exported.network, exported.inputs, exported.outputs)
        if self.int8:
            graph = measured_int8(self.model, self.data, exported, graph)
        write_graph(graph, output, _as_text(exported.metadata), exported.extend_onnx)

    def offer(self, options: dict[str, Any]) -> Exported:
        member: Any = getattr(self.model, "exported", None)
        taken = signature(member).parameters if member else {}
        if odd := [name for name in options if name not in taken]:
            raise ValueError(f"--{odd[0]} has no meaning for a {type(self.model).__name__}.")
        if member:
            return member(self.data, **options)
        inputs = _example_inputs(self.model)
        by_keyword = isinstance(self.model.example_input_array, dict)
        network = ByKeyword(self.model, list(inputs)) if by_keyword else self.model
        return Exported(network, inputs, weights=self.model)

    def _checkpoint(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = {
            "state_dict": self.model.state_dict(),
            "pytorch-lightning_version": lightning.__version__,
            FORMAT_KEY: FORMAT_VERSION,
            CLASSES_KEY: {},
        }
        for section, part in {"model": self.model, "data": self.data}.items():
            if hasattr(part, "hparams"):
                checkpoint[ARGUMENT_KEYS[section]] = dict(part.hparams)
                checkpoint[CLASSES_KEY][section] = class_path(part)
        if hasattr(self.data, "hparams") and (state := self.data.state_dict()):
            checkpoint[type(self.data).__qualname__] = state
        self.model.on_save_checkpoint(checkpoint)
        return checkpoint | self.notes


def _as_text(metadata: dict[str, Any]) -> dict[str, str]:
    return {key: json.dumps(value) for key, value in metadata.items()}


def _example_inputs(model: LightningModule) -> dict[str, Tensor]:
    """Name the `example_input_array` by the arguments of `forward`, as Lightning passes it."""
    example = model.example_input_array
    if example is None or isinstance(example, dict):
        return dict(example or {})
    tensors = example if isinstance(example, tuple) else (example,)
    names = list(signature(model.forward).parameters)
    if len(names) < len(tensors):
        names = [f"input_{index}" for index in range(len(tensors))]
    return dict(zip(names, tensors, strict=False))


def _write_with_companions(writer: Any, output: Path) -> list[Path]:
    """Write a format of several files. Only the one that the user named may replace another."""
    with tempfile.TemporaryDirectory() as folder:
        writer(Path(folder, output.name))
        made = {output.with_name(path.name): path for path in sorted(Path(folder).iterdir())}
        for target, path in made.items():
            if target != output and target.exists() and target.read_bytes() != path.read_bytes():
                raise ValueError(
                    f"That would overwrite {target}, which you did not name. Move it, or choose "
                    "another --output."
                )
        for target, path in made.items():
            copy_file(path, target)
    return [output, *(target for target in made if target != output)]
