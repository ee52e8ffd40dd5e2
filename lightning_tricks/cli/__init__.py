"""The `lightning-tricks` command. Nothing heavy is imported before a subcommand needs it."""

import io
import os
import signal
import sys
import time
from argparse import ArgumentError
from collections.abc import Sequence
from importlib import import_module
from textwrap import fill
from typing import NoReturn

from lightning_tricks.cli.arguments import flag_values, shipped_configs, take_flag
from lightning_tricks.cli.errors import raised_in_users_code
from lightning_tricks.cli.short_help import FULL_HELP, short_help
from lightning_tricks.storage.paths import as_path, is_onnx

TRAINER = "trainer_commands"
# Each command's module, in which a function has its name, and its purpose.
COMMANDS = {
    "fit": (TRAINER, "train a model, or resume from --ckpt_path"),
    "validate": (TRAINER, "score a checkpoint on the validation split"),
    "test": (TRAINER, "score a checkpoint on the test split"),
    "predict": (TRAINER, "write a checkpoint's answers for --input images to --output"),
    "sample": ("sample", "draw images, interpolations or a truncation sweep from a GAN"),
    "export": ("export", "write safetensors, ONNX or Darknet weights"),
    "doctor": ("doctor", "check a config's data, initialisation and rate in about a minute"),
    "ablate": (
        "ablate",
        "run a script or a config, and its variants, on the same seeds: did it help?",
    ),
    "tune": ("tune", "search over the settings of a config or a script"),
    "compare": ("run_commands", "score the raw weights, averages and ensembles of runs"),
    "robustness": ("run_commands", "score runs under the fast gradient sign attack"),
    "probe": ("run_commands", "score a linear classifier on the layers of runs"),
    "geometry": ("run_commands", "measure the sharpness of runs, and the paths between two"),
    "units": ("units", "draw the best patches and the receptive fields of a layer's units"),
    "dashboard": ("dashboard", "build a W&B workspace for a task"),
}
# The extra that brings each optional package.
EXTRAS = {
    "optuna": "tune",
    "tensorly": "decompose",
    "wandb_workspaces": "dashboard",
    "submitit": "cluster",
}
EXTRAS |= dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "onnx")
TRACEBACK_VARIABLE = "LIGHTNING_TRICKS_TRACEBACK"


def usage() -> str:
    commands = [f"  {name:<12}{purpose}" for name, (_, purpose) in COMMANDS.items()]
    folders: dict[str, list[str]] = {}
    for config in shipped_configs():
        folder, _, name = config.rpartition("/")
        folders.setdefault(folder, []).append(name)
    configs = [
        fill(f"{folder}/: {' '.join(names)}", 100, initial_indent="  ", subsequent_indent=" " * 6)
        for folder, names in folders.items()
    ]
    return "\n".join(
        [
            "usage: lightning-tricks COMMAND [--config NAME_OR_FILE ...] [--help]",
            *("", "commands:", *commands),
            *("", "A checkpoint that names your own classes opens with --trust PACKAGE."),
            *("", "shipped configs, such as nf_resnet/digits:", *configs),
        ]
    )


def _run(command: str, args: Sequence[str], started: float, named: list[str]) -> None:
    """Run a command, and add the packages and classes that the user names to `named`."""
    from lightning_tricks.cli.parsers import parse, parse_onnx_prediction

    module, purpose = COMMANDS[command]
    trusted, args = take_flag(args, "--trust")
    arguments: tuple[object, ...]
    if command == "predict" and _names_onnx_file(args):
        module = command = "predict_onnx"
        arguments = (parse_onnx_prediction(args),)
    elif module == TRAINER:
        # The commands of the Trainer have LightningCLI's parser.
        arguments = args, started
    else:
        arguments = (parse(command, purpose, args),)

    from lightning_tricks.cli.process import prepare_process, users_names

    prepare_process(trusted)
    named += users_names(args)
    try:
        getattr(import_module(f"{__name__}.{module}"), command)(*arguments)
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on metric"):
            raise
        raise ValueError(error) from None
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        raise ValueError(
            f"This needs {error.name}. Install the extra [{EXTRAS[error.name]}]."
        ) from error
    except Exception as error:
        if type(error).__name__ != "MisconfigurationException":
            raise
        raise ValueError(error) from error


def _names_onnx_file(args: Sequence[str]) -> bool:
    paths = flag_values(args, "--ckpt_path")
    return bool(paths) and is_onnx(as_path(paths[-1])) and "--help" not in args


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake ends in a short message and exit status 1."""
    started = time.time()
    # A pipe on Windows is in cp1252, which lacks letters that help texts and class names have.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(usage())
        return
    if command not in COMMANDS:
        sys.exit(f"error: {command!r} is not a command. Choose from {', '.join(COMMANDS)}.")
    module, purpose = COMMANDS[command]
    if module == TRAINER:
        if {"-h", "--help"} & set(rest):
            print(short_help(command, purpose))
            return
        rest = ["--help" if arg == FULL_HELP else arg for arg in rest]
    named: list[str] = []
    try:
        _run(command, rest, started, named)
    except (ArgumentError, FloatingPointError, OSError, ValueError) as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        if bug := raised_in_users_code(error, named):
            raise bug from bug.__cause__
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        _stopped_by(signal.SIGINT, command)
    except SystemExit as stop:
        # Lightning ends with status 0, as if the work were done.
        if type(stop).__name__ == "SIGTERMException" or stop.code == 128 + signal.SIGTERM:
            _stopped_by(signal.SIGTERM, command)
        raise


def _stopped_by(number: signal.Signals, command: str) -> NoReturn:
    is_study = command in ("ablate", "tune")
    remedy = "Repeat the command to go on." if is_study else "A fit goes on with --ckpt_path RUN."
    print(f"Stopped by {number.name}. {remedy}", file=sys.stderr)
    sys.exit(128 + number)
