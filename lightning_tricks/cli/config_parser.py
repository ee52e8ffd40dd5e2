"""LightningCLI's parser, between a command line and a config of plain data."""

import copy
from argparse import ArgumentError
from collections.abc import Sequence
from numbers import Number
from pathlib import Path
from typing import Any, Literal

import yaml
from jsonargparse import Namespace
from jsonargparse.typing import PositiveInt, register_type
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from lightning_tricks.cli.arguments import with_deep_nulls
from lightning_tricks.cli.config_texts import config_files, decoded
from lightning_tricks.cli.errors import chain
from lightning_tricks.cli.parse_errors import in_short
from lightning_tricks.data import DetectionData, ImageData  # noqa: F401  Flags may name them alone.
from lightning_tricks.runs.inheriting import SECTION_TYPES
from lightning_tricks.storage.checkpoints import Config

RUN_KEYS = "seed_everything", "trainer", "model", "data"
DEFAULT_CLASSES = yaml.safe_load(Path(__file__).with_name("defaults.yaml").read_bytes())
UNSERIALIZED = "Unable to serialize instance"


class ConfigParser(LightningCLI):
    """Parses what the user wrote, and builds it as LightningCLI does. It runs nothing itself."""

    def __init__(self, command: str) -> None:
        self.command = command
        # torchvision's transforms take a `Number`, which would be saved as an error message.
        register_type(Number, lambda number: number, float, fail_already_registered=False)
        super().__init__(
            save_config_callback=None,
            parser_kwargs={"prog": f"lightning-tricks {command}", "exit_on_error": False},
            run=False,
            auto_configure_optimizers=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        # A checkpoint may describe either.
        for name, base in SECTION_TYPES.items():
            parser.add_lightning_class_args(base, name, subclass_mode=True, required=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        text = str | None
        parser.add_argument("--ckpt_path", type=text, help="A checkpoint or a run folder.")
        parser.add_argument("--weights_only", type=Literal[True] | None, help="Always so here.")
        if self.command != "fit":
            parser.add_argument("--use", type=text, help="Stored weights: raw, EMA, an ensemble.")
        if self.command in ("validate", "test"):
            parser.add_argument("--verbose", type=bool, default=True, help="Print the scores.")
        if self.command == "predict":
            parser.add_argument("--input", type=text, help="An image, a folder or a video.")
            parser.add_argument("--output", type=text, help="A .csv, .pt or a detector's .json.")
            parser.add_argument("--pictures", type=text, help="A folder for drawn boxes.")
            parser.add_argument("--top_k", type=PositiveInt | None, help="Classes to name.")
            parser.add_argument("--min_score", type=float | None, help="Of a box or a label.")
            parser.add_argument("--int8", action="store_true", help="Quantise the run first.")
            parser.add_argument("--cfg", type=text, help="A Darknet .cfg, in place of a run.")
            parser.add_argument("--weights", type=text, help="Its .weights.")
            parser.add_argument("--names", type=text, help="Its class names.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse nothing yet: `parse` does, as often as it is needed."""
        self.config = Namespace(seed_everything=False)

    def instantiate_classes(self) -> None:
        """Build nothing yet: `section` and `trainer_options` do."""

    def parse(
        self, args: Sequence[str], base: Config | None = None, given: Sequence[str] = ()
    ) -> tuple[Config, dict[str, Any]]:
        """Return the config that some arguments make, and the command's other options.

        Args:
            args: Flags, and configs as `--config=<path or text>`.
            base: What they overlay.
            given: The sections that must not get a default class.
        """
        first = [
            f"--{section}={path}"
            for section, path in DEFAULT_CLASSES.items()
            if section not in given and any(arg.startswith(f"--{section}.") for arg in args)
        ]
        if base:
            first.append(
                f"--config={yaml.safe_dump(base, default_flow_style=True, sort_keys=False)}"
            )
        try:
            parsed = self.parser.parse_args([*first, *with_deep_nulls(decoded(args))])
        except ArgumentError as error:
            message = in_short(str(error), list(self.parser._option_string_actions))
            raise ValueError(f"{self._culprit(first, args, error)}{message}") from error
        dump = self.parser.dump(parsed, skip_unset=False, skip_validation=True)
        plain = _without_unserialized(yaml.safe_load(dump))
        config = {key: plain.pop(key) for key in RUN_KEYS if plain.get(key) is not None}
        return config, plain

    def _culprit(self, first: list[str], args: Sequence[str], error: ArgumentError) -> str:
        """Name the config file with which an error first appears."""
        for file in config_files(args):
            end = args.index(f"--config={file}")
            with_it, without = (self._error([*first, *args[:stop]]) for stop in (end + 1, end))
            if with_it == str(error) != without:
                return f"In {file}: "
        return ""

    def _error(self, args: Sequence[str]) -> str | None:
        try:
            self.parser.parse_args(with_deep_nulls(decoded(args)))
        except ArgumentError as error:
            return str(error)
        return None

    def section(self, name: str, description: Config) -> Any:
        self.config = self.parser.parse_object({name: copy.deepcopy(description)})
        # LightningCLI gives a module its hyperparameters from this copy of the config.
        vars(self).pop("config_dump", None)
        try:
            return self.parser.instantiate(Namespace({name: self.config[name]}))[name]
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot build the {name}: {_reason(error)}{_remedy(error)}"
            ) from error

    def trainer_options(self, settings: Config) -> dict[str, Any]:
        parsed = self.parser.parse_object({"trainer": copy.deepcopy(settings)})
        try:
            built = self.parser.instantiate(Namespace(trainer=parsed.trainer))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot build the Trainer's parts: {_reason(error)}") from error
        return dict(built.trainer.items(nested=False))


def _remedy(error: BaseException) -> str:
    if not any(type(cause).__module__.startswith("huggingface_hub") for cause in chain(error)):
        return ""
    return (
        "\nIts pretrained weights could not be downloaded. Offline, name a folder in timm's format "
        "as local-dir:FOLDER in the model's place, or give --model.weights."
    )


def _reason(error: BaseException) -> BaseException:
    """Return what a constructor raised. jsonargparse wraps that in a dump of the whole config."""
    for cause in chain(error):
        traceback = cause.__traceback__
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        if traceback and "jsonargparse" not in traceback.tb_frame.f_globals.get("__name__", ""):
            return cause
    return chain(error)[-1]


def _without_unserialized(value: Any) -> Any:
    """Leave out the defaults that have no plain form, such as `nn.ReLU()`. They apply anyway."""
    if isinstance(value, list):
        return [_without_unserialized(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_unserialized(item)
        for key, item in value.items()
        if not (isinstance(item, str) and item.startswith(UNSERIALIZED))
    }
