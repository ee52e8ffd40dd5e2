"""The arguments of the commands that are not LightningCLI's. Nothing here imports torch."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from lightning_tricks.cli.arguments import flag_values, output_path
from lightning_tricks.storage.paths import as_path

SWEEP = (0.04, 0.25, 0.5, 1.0, 1.5, 2.0, 4.0)
DEFAULT = "default: %(default)s"
Add = Callable[..., object]


def path(text: str) -> Path:
    return as_path(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"it must be at least 1, not {text}")
    return int(text)


def _saved(add: Add) -> None:
    add("--data.root", dest="root", help="where the data is now, if it has moved")


def _runs(add: Add) -> None:
    add("runs", nargs="+", type=path, metavar="RUN", help="folder or checkpoint")
    add(
        "--output",
        type=output_path(".json"),
        help="default: named after the command, in the first run",
    )
    _saved(add)


def _judged(add: Add) -> None:
    add("--metric", help="default: the one that the model monitors")
    add("--mode", choices=("min", "max"), help="whether its minimum or its maximum is best")


def doctor(add: Add) -> None:
    """It has only the flags of `fit`."""


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)([smhd]?)", text)
    if not match:
        raise ArgumentTypeError(f"write seconds, or such as 90s, 30m, 2h or 1d, not {text}")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _studied(add: Add) -> None:
    _judged(add)
    add("--weights", choices=("best", "last"), help="which to judge; default: what a run ships")
    add("--folder", type=path, help="where the runs are kept; default: below runs/")


def ablate(add: Add) -> None:
    add("--script", help='your own, in place of a config: "train.py --seed {seed}"')
    kinds = (
        "an overlay, a callback such as 'EMA(0.99)', KEY=VALUE or a script's arguments, or several "
        "of them joined by ' + '; default: the tricks that suit the module"
    )
    add("--variant", action="extend", nargs="+", default=[], help=kinds)
    add("--margin", type=float, help="the smallest gain that matters; default: the base's spread")
    add("--seeds", type=int, help="fixes their number; default: until each variant is settled")
    add("--max_seeds", type=int, help="the budget of seeds; default: 20")
    add("--max_time", type=duration, help="after which no run starts, such as 30m or 2h")
    add("--workers", type=count, default=1, help=f"runs side by side; {DEFAULT}")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help="submit the runs, with options of sbatch")
    add("--same_samples", action="store_true", help="variants differ only in preprocessing")
    add("--output", type=output_path(".json"), help="default: in the study's folder")
    _studied(add)


def tune(add: Add) -> None:
    add("--script", help='your own, with a place for each KEY: "train.py --lr {lr}"')
    add(
        "--search",
        action="extend",
        nargs="+",
        required=True,
        help="KEY=a,b,c or KEY=[log:]low..high",
    )
    add("--sampler", choices=("grid", "random", "bayesian", "evolutionary"), default="bayesian")
    add(
        "--trials", type=count, help="in all, earlier ones included; default: 20, or the whole grid"
    )
    add("--no_pruning", action="store_true", help="let every trial run to its end")
    add("--output", type=output_path(".yaml", ".yml"), help="default: in the study's folder")
    _studied(add)


def compare(add: Add) -> None:
    _runs(add)
    _judged(add)
    add("--swag_samples", type=count, default=30, help=DEFAULT)
    soup = "also average the runs' weights; default: if they were fine-tuned from the same"
    add("--soup", action="store_const", const=True, help=soup)
    add("--wandb", metavar="PROJECT", help="also log the table to this W&B project")


def robustness(add: Add) -> None:
    _runs(add)
    add("--strengths", nargs="+", type=float, help="in grey levels out of 255")
    add("--jpeg_quality", type=int, default=75, help=DEFAULT)


def probe(add: Add) -> None:
    _runs(add)
    add("--layers", nargs="+", help="name patterns; default: the blocks")


def geometry(add: Add) -> None:
    _runs(add)
    add("--paths", nargs="+", choices=("line", "bezier", "polychain"), default=["line", "bezier"])
    add("--steps", type=count, default=500, help=f"of training for a bend; {DEFAULT}")
    add("--points", type=count, default=11, help=f"scored on each path; {DEFAULT}")
    add("--images", type=count, default=512, help=f"for sharpness and training losses; {DEFAULT}")


def units(add: Add) -> None:
    add("model", help="a classifier's run or checkpoint, or a pretrained timm model")
    add("--layer", required=True, help="the name of a submodule")
    add("--input", required=True, help="a folder of images")
    add("--units", type=int, nargs="+", default=list(range(6)), help="channels of that layer")
    add("--count", type=count, default=5, help=f"images for each unit; {DEFAULT}")
    add("--stride", type=count, help="of the occluder; default: 3, or more in a large field")
    add("--image_size", type=count, help="for a timm model; default: its own")
    add("--output", type=output_path(".png"), help="default: units.png")


def sample(add: Add) -> None:
    add("--ckpt_path", type=path, required=True, help="a run, or the authors' G_ema.pth")
    add("--output", type=path, help="a .png grid, or a folder of files; default: samples.png")
    add("--classes", nargs="+", help="names or numbers; default: all, or ten in a grid")
    add(
        "--count",
        type=int,
        help="seeds for each class; default: 8, or 1 for a sweep or interpolation",
    )
    add("--seed", type=int, default=0, help="the first seed")
    add("--truncation", type=float, help="limit of the noise; lower is cleaner and less varied")
    add("--interpolate", type=int, metavar="STEPS", help="from class to class, or seed to seed")
    add("--sweep", nargs="*", type=float, metavar="T", help=f"truncations; default: {SWEEP}")
    add("--extractor", help="for the sweep's curve; default: the run's")
    _saved(add)


def export(add: Add) -> None:
    formats = ".safetensors", ".onnx", ".weights", ".ckpt"
    add("--output", type=output_path(*formats), required=True, help=f"one of {', '.join(formats)}")
    add("--ckpt_path", type=path, help="a checkpoint or a run folder")
    add("--use", metavar="NAME", help="which of its weights; default: those that it serves")
    add("--raw", action="store_const", const="raw", dest="use", help="short for --use raw")
    add("--truncation", type=float, help="the one for which a GAN's BatchNorm statistics are made")
    add(
        "--suppress",
        type=float,
        nargs="?",
        const=True,
        metavar="SCORE",
        help="make a detector's ONNX return final boxes above this score; default: its own",
    )
    add("--calibrate", action="store_true", help="first fit the temperature or threshold anew")
    add("--int8", action="store_true", help="quantise an .onnx, and print what that costs")
    add("--cfg", type=path, help="a Darknet .cfg, in place of a checkpoint")
    add("--weights", type=path, help="its .weights")
    add("--names", type=path, help="its class names")
    _saved(add)


def parse_onnx_prediction(args: Sequence[str]) -> Namespace:
    """Parse `predict` for an ONNX file. Any other model has the Trainer's flags."""
    parser = _Parser("lightning-tricks predict", allow_abbrev=False)
    add = parser.add_argument
    add("--ckpt_path", type=path)
    add("--input")
    add("--output", type=path)
    add("--pictures", type=path)
    add("--top_k", type=count)
    add("--min_score", type=float)
    of_trainer = dict.fromkeys(
        arg.partition("=")[0] for arg in args if arg.startswith("--trainer.")
    )
    for flag in of_trainer:
        add(flag)
        print(f"An ONNX file runs on the CPU, without a Trainer, so {flag} has no effect.")
    options, others = parser.parse_known_args(args)
    if others:
        raise ValueError(
            f"{options.ckpt_path} is a whole model, which runs on the CPU as it was exported. It "
            f"takes --input, --output, --pictures, --top_k and --min_score, and no {others[0]}."
        )
    return options


def dashboard(add: Add) -> None:
    add("task", choices=("classifier", "adanet", "gan", "detector"))
    add("--entity", help="save the workspace to W&B, for this user or team")
    add("--project", default="lightning_tricks", help=DEFAULT)
    add("--extractor", default="random_conv", help=f"of a GAN's runs; {DEFAULT}")


# These pass every flag that they do not know on to `fit`.
STUDIES = "doctor", "ablate", "tune"


def parse(command: str, description: str, args: Sequence[str]) -> Namespace:
    """Parse a command's arguments. A YAML file of them can be given as `--options`."""
    is_study = command in STUDIES
    epilog = "Give the base with --config, and with any other flags of `fit`." if is_study else None
    parser = _Parser(f"lightning-tricks {command}", None, description, epilog, allow_abbrev=False)
    parser.add_argument(
        "--options", type=path, help="a YAML file with further flags, as `flag: value`"
    )
    globals()[command](parser.add_argument)
    args = [
        *args,
        *(flag for file in flag_values(args, "--options") for flag in _flags_in(path(file))),
    ]
    if not is_study:
        return parser.parse_args(args)
    # A script's variant may look like a flag of ours: `--variant --lr=0.1`.
    args = [
        f" {arg}" if before == "--variant" and arg.startswith("-") else arg
        for before, arg in zip(["", *args], args, strict=False)
    ]
    options, others = parser.parse_known_args(args)
    options.fit_args = others
    return options


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def _flags_in(file: Path) -> list[str]:
    try:
        content = yaml.safe_load(file.read_bytes()).items()
    except (AttributeError, yaml.YAMLError) as error:
        raise ValueError(f"{file} must be YAML with lines of `flag: value`: {error}") from error
    flags = []
    for flag, value in content:
        if value is False or value is None:
            continue
        flags.append(f"--{flag}")
        if value is not True:
            flags += map(str, value if isinstance(value, list) else [value])
    return flags
