"""What the config files of a command line say, before they are parsed."""

import re
from collections.abc import Sequence
from pathlib import Path

from lightning_tricks.cli.arguments import flag_values, take_flag
from lightning_tricks.storage.files import read_text


def config_files(args: Sequence[str]) -> list[str]:
    # A pipe can be read only once, and that is for the parser.
    configs = (config for config in flag_values(args, "--config") if not config.startswith("{"))
    return [config for config in configs if Path(config).is_file()]


def named_classes(args: Sequence[str]) -> list[str]:
    """Return the dotted names in some arguments and their config files. The user trusts those."""
    # Whoever made a checkpoint also chose its name.
    typed = take_flag(args, "--ckpt_path")[1]
    text = " ".join([*typed, *map(read_text, config_files(args))])
    return re.findall(r"(?<![\w./-])[^\W\d]\w*(?:\.\w+)+", text)


def decoded(args: Sequence[str]) -> list[str]:
    """Replace config files by their text where the parser would misread them by the locale."""
    texts = {
        f"--config={file}": f"--config={read_text(file)}"
        for file in config_files(args)
        if not Path(file).read_bytes().isascii()
    }
    return [texts.get(arg, arg) for arg in args]
