"""Reading a command line ahead of the parser, and finding the shipped configs."""

import json
from argparse import ArgumentError
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path

from lightning_tricks.storage.paths import as_path

PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them beside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
CONFIG_FLAGS = ("--config", "-c")


def shipped_configs() -> list[str]:
    paths = SHIPPED.glob("**/*.yaml")
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in paths)


def config_path(name: str) -> str:
    """Return the file of that path or, if there is none, the shipped config of that name."""
    if name.startswith("{"):
        return name
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return str(path)
    if (bare := name.removesuffix(".yaml")) in shipped_configs():
        return str(SHIPPED / f"{bare}.yaml")
    similar = ", ".join(get_close_matches(name, shipped_configs(), cutoff=0))
    raise FileNotFoundError(f"{name!r} is neither a file nor a shipped config. Closest: {similar}.")


def with_config_paths(args: Sequence[str]) -> list[str]:
    """Return the arguments with each config as `--config=<path>`."""
    resolved = []
    remaining = iter(args)
    for arg in remaining:
        flag, _, value = arg.partition("=")
        is_config = flag in CONFIG_FLAGS
        resolved.append(
            f"--config={config_path(value or next(remaining, ''))}" if is_config else arg
        )
    return resolved


def with_deep_nulls(args: Sequence[str]) -> list[str]:
    """Write `null` for an argument of a part as a mapping. jsonargparse would pass on `"None"`.

    >>> with_deep_nulls(["--model.network.backbone", "null", "--model.weights=null"])
    ['--model={"network": {"backbone": null}}', '--model.weights=null']
    """
    rewritten = []
    remaining = list(args)
    while remaining:
        arg = remaining.pop(0)
        flag, equals, value = arg.partition("=")
        section, *keys = flag.split(".")
        is_deep = section in ("--model", "--data") and len(keys) - keys.count("init_args") > 1
        if not (is_deep and ([value] if equals else remaining[:1]) == ["null"]):
            rewritten.append(arg)
            continue
        if not equals:
            remaining.pop(0)
        nested: object = None
        for key in reversed(keys):
            nested = {key: nested}
        rewritten.append(f"{section}={json.dumps(nested)}")
    return rewritten


def output_path(*suffixes: str) -> Callable[[str], Path]:
    """Return an argument type for a file to write."""

    def checked(text: str) -> Path:
        if (path := as_path(text)).suffix.lower() not in suffixes or path.is_dir():
            raise ArgumentError(
                None, f"--output must name a {' or '.join(suffixes)} file, not {text}."
            )
        return path

    return checked


def flag_values(args: Sequence[str], flag: str) -> list[str]:
    """Return what follows each `flag` or `flag=`."""
    return [
        following if arg == flag else arg.removeprefix(f"{flag}=")
        for arg, following in zip(args, [*args[1:], ""], strict=False)
        if arg == flag or arg.startswith(f"{flag}=")
    ]


def take_flag(args: Sequence[str], flag: str) -> tuple[list[str], list[str]]:
    """Return a flag's values, and the other arguments."""
    pairs = zip(args, ["", *args], strict=False)
    others = [arg for arg, before in pairs if flag not in (before, arg.partition("=")[0])]
    return flag_values(args, flag), others
