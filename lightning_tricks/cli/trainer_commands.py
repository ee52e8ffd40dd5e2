"""`fit`, `validate`, `test` and `predict`."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from lightning_tricks.callbacks.averaging.serving import averagers
from lightning_tricks.cli.arguments import take_flag
from lightning_tricks.cli.requests import Request, read_request, resumed_after_requeue
from lightning_tricks.core.metrics import is_validated
from lightning_tricks.inference.answering import write_onnx_answers
from lightning_tricks.inference.model_files import is_model_file, open_model_file
from lightning_tricks.inference.video import is_video
from lightning_tricks.inference.video_answers import write_video_answers
from lightning_tricks.reporting.publish import run_folder
from lightning_tricks.runs import predictions
from lightning_tricks.runs.export import export_run
from lightning_tricks.runs.launch import Launch
from lightning_tricks.runs.overrides import refuse_other_average
from lightning_tricks.runs.run import Run
from lightning_tricks.runs.wishes import Wishes
from lightning_tricks.storage.paths import as_path, is_onnx
from lightning_tricks.storage.run_folder import RunFolder

tell = rank_zero_only(print)


def fit(args: Sequence[str], started: float) -> None:
    request = resumed_after_requeue(read_request("fit", args))
    launch = replace(request.launch(), started=started)
    folder = request.claim_folder()
    with launch.trainer(folder, mark=request.mark) as trainer, request.guarded_split(launch.data):
        launch.fit(trainer)
    if folder and trainer.is_global_zero and folder.summary.exists():
        _print_summary(folder)


def _print_summary(folder: RunFolder) -> None:
    summary = json.loads(folder.summary.read_text(encoding="utf-8"))
    seconds = summary.pop("seconds")
    # A detector has a score for each class too.
    validated = [name for name in summary if is_validated(name) and "_ap/" not in name]
    width = max([28, *map(len, validated or summary)])
    for name in validated or summary:
        print(f"{name:<{width}} {float('nan') if summary[name] is None else summary[name]:.4f}")
    print(f"{'seconds':<{width}} {seconds:.0f}")
    for place in folder.checkpoints, folder.figures:
        if place.exists():
            print(f"{place.name:<{width}} {place}")


@contextmanager
def _scoring(request: Request, started: float) -> Iterator[tuple[Launch, Trainer]]:
    """Yield a launch and its Trainer. Weights that `--use` names are in the model by then."""
    use = request.options["use"]
    checkpoint = request.checkpoint
    if use and checkpoint is None:
        raise ValueError("--use chooses among the weights of a run. Give that with --ckpt_path.")
    launch = replace(request.launch(), started=started)
    with ExitStack() as held:
        held.enter_context(request.guarded_split(launch.data))
        if checkpoint and use:
            # The generators are where the fit's were at its `setup`.
            run = Run(checkpoint, launch.model, lambda: launch.data, rewind=lambda: None)
            held.enter_context(run.preparation.held())
            held.enter_context(run.using(use))
            launch.checkpoint = None
        trainer = held.enter_context(launch.trainer(request.claim_folder()))
        if checkpoint and not use:
            refuse_other_average(checkpoint, averagers(trainer))
        yield launch, trainer


def _evaluate(command: str, args: Sequence[str], started: float) -> None:
    request = read_request(command, args)
    starts_from = request.config.get("model", {}).get("init_args", {}).get("weights")
    if request.checkpoint is None and not starts_from:
        rank_zero_warn("There is no --ckpt_path, so the model's initial weights are scored.")
    with _scoring(request, started) as (launch, trainer):
        if hasattr(launch.model, "writes_report"):
            launch.model.writes_report = True  # type: ignore[assignment]
        getattr(trainer, command)(
            launch.model,
            datamodule=launch.data,
            ckpt_path=launch.ckpt_path,
            verbose=request.options["verbose"],
            weights_only=True,
        )
        if trainer.is_global_zero and request.options["verbose"]:
            report = RunFolder(run_folder(trainer)).report("test" if command == "test" else "val")
            if report.exists():
                print(f"Wrote {report}")


def validate(args: Sequence[str], started: float) -> None:
    _evaluate("validate", args, started)


def test(args: Sequence[str], started: float) -> None:
    _evaluate("test", args, started)


@contextmanager
def _from_model_file(request: Request, path: Path) -> Iterator[tuple[Launch, Trainer]]:
    options = request.options
    if options["use"] or request.checkpoint or request.config.keys() & {"model", "data"}:
        raise ValueError(f"{path} is a whole model. It takes no run, --use, --model or --data.")
    model, data = open_model_file(path, options["cfg"], options["names"])
    launch = Launch("predict", request.config, request.parser, model, data)
    with launch.trainer(None) as trainer:
        yield launch, trainer


def _predict_in_int8(request: Request, wishes: Wishes) -> Path:
    assert request.checkpoint
    if any(arg.startswith(("--model", "--data", "--config")) for arg in request.args):
        raise ValueError("--int8 takes the run as it is. Leave out --model, --data and --config.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        export_run(Run.open(request.checkpoint.path), path, request.options["use"], int8=True)
        return write_onnx_answers(path, wishes)


def _predict_in_trainer(
    opened: AbstractContextManager[tuple[Launch, Trainer]], wishes: Wishes
) -> Path:
    with opened as (launch, trainer):
        if wishes.source and is_video(Path(wishes.source).expanduser()):
            return write_video_answers(launch, trainer, wishes)
        return predictions.predict(trainer, launch.model, launch.data, launch.ckpt_path, wishes)


def predict(args: Sequence[str], started: float) -> None:
    paths, others = take_flag(args, "--ckpt_path")
    file = as_path(paths[-1]) if paths and is_model_file(as_path(paths[-1])) else None
    request = read_request("predict", others if file else args)
    options = request.options
    if file and options["weights"]:
        raise ValueError("Give either --ckpt_path, or --cfg and --weights.")
    if darknet := options["weights"] or options["cfg"]:
        file = file or as_path(darknet)
    if file and options["int8"]:
        raise ValueError("--int8 needs a run and its data. A file runs as it was exported.")
    output, pictures = (options[key] and as_path(options[key]) for key in ("output", "pictures"))
    wishes = Wishes(options["input"], output, pictures, options["top_k"], options["min_score"])
    if file and is_onnx(file):
        raise ValueError(f"--cfg and --weights are for Darknet. Give {file} with --ckpt_path.")
    if file:
        written = _predict_in_trainer(_from_model_file(request, file), wishes)
    elif request.checkpoint is None:
        raise ValueError("predict needs trained weights. Give them with --ckpt_path.")
    elif options["names"]:
        raise ValueError("--names is for Darknet weights. A run knows its classes.")
    elif options["int8"]:
        written = _predict_in_int8(request, wishes)
    else:
        written = _predict_in_trainer(_scoring(request, started), wishes)
    tell(f"Wrote the predictions to {written}")
