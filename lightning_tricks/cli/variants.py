"""Reading the text of a `--variant`."""

import ast
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from lightning_tricks.cli.arguments import SHIPPED, config_path, shipped_configs
from lightning_tricks.cli.config_parser import ConfigParser
from lightning_tricks.cli.process import users_names
from lightning_tricks.core.signature import signature
from lightning_tricks.experiments.engine.script import ScriptSubject, split_command
from lightning_tricks.experiments.engine.subject import Variant

CALL = re.compile(r"[\w.]+\(.*\)")


def _parts(text: str) -> list[str]:
    if Path(text).is_file():
        return [text]
    is_plain = not re.search(r"[=(]|^-", text)
    return [part.strip() for part in (text.split("+") if is_plain else text.split(" + "))]


def config_flags(text: str) -> list[str]:
    """Return the flags of `fit` that a variant stands for."""
    flags = []
    for part in _parts(text):
        if CALL.fullmatch(part):
            flags.append(f"--trainer.callbacks+={json.dumps([_described(part)])}")
        elif "=" in part and not Path(part).is_file():
            flags.append(f"--{part.removeprefix('--')}")
        elif part.startswith("--"):
            flags += split_command(part)
        else:
            flags.append(f"--config={config_path(part)}")
    users_names(flags)
    return flags


def script_variant(subject: ScriptSubject, text: str) -> Variant:
    """Return the callbacks, and the further arguments of the script, that a variant stands for."""
    flags: list[str] = []
    arguments: list[str] = []
    for part in _parts(text):
        is_overlay = re.fullmatch(r"[^-=\s][^=\s]*(/[^=\s]+|\.ya?ml)", part) or Path(part).is_file()
        if is_overlay and not CALL.fullmatch(part):
            _require_only_callbacks(part)
        if is_overlay or CALL.fullmatch(part):
            flags += config_flags(part)
        else:
            arguments += split_command(part)
    callbacks = []
    if flags:
        parser = ConfigParser("fit")
        described = parser.parse(flags)[0]["trainer"]["callbacks"]
        callbacks = parser.trainer_options({"callbacks": described})["callbacks"]
    return subject.variant(
        text, callbacks if isinstance(callbacks, list) else [callbacks], arguments
    )


def _described(call: str) -> dict[str, Any]:
    """Turn `EMA(0.99)` into an entry of a config. Nothing in it is evaluated."""
    name = call.partition("(")[0]
    path = name if "." in name else f"lightning_tricks.callbacks.{name}"
    users_names([f"--trainer.callbacks+={path}"])
    module, _, attribute = path.rpartition(".")
    try:
        node: Any = ast.parse(call, mode="eval").body
        positional = map(ast.literal_eval, node.args)
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
        bound = signature(getattr(import_module(module), attribute)).bind(*positional, **named)
    except (AttributeError, ImportError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot read {call!r} as a callback with plain arguments: {error}"
        ) from None
    return {"class_path": path, "init_args": dict(bound.arguments)}


def _adds_only_callbacks(file: Path) -> bool:
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML: {error}") from error
    if not (isinstance(content, dict) and list(content) == ["trainer"]):
        return False
    return list(content["trainer"] or ()) in (["callbacks+"], ["callbacks"])


def general_overlays() -> list[str]:
    """Name the shipped tricks that suit any module."""
    files = {name: SHIPPED / f"{name}.yaml" for name in shipped_configs()}
    return [
        name
        for name, file in files.items()
        if name.startswith("tricks/") and b"# For:" not in file.read_bytes()
        if _adds_only_callbacks(file)
    ]


def _require_only_callbacks(name: str) -> None:
    if not _adds_only_callbacks(Path(config_path(name))):
        raise ValueError(
            f"{name} sets more than trainer.callbacks, which is all that can be added to a script. "
            f"To hand the script a file, give its flag too, as in '--config {name}'. These "
            f"overlays suit any module: {', '.join(general_overlays())}."
        )
