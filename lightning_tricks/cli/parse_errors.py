"""One line, with a suggestion, in place of the parser's account of each type that it tried."""

import re
import sys
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from importlib import import_module

from lightning_tricks.storage.signatures import arguments_of
from lightning_tricks.storage.trust import OWN_FOLDERS

CLASS_HOMES = (
    *(f"lightning_tricks.{folder}" for folder in OWN_FOLDERS),
    *("lightning.pytorch.callbacks", "lightning.pytorch.loggers", "torch.optim", "torch.nn"),
)
# The first cause is that of the first type of a union, which is the one that users mean.
CAUSE = re.compile(
    r"Option '(?P<option>[\w.]+)' is not accepted"
    r"|Expected a dot import path string: (?P<name>\w+)$"
    r"|Expected a (?P<kind>[^\n]+?)\. Got value: (?P<value>[^\n]*)",
    re.MULTILINE,
)


def in_short(message: str, flags: Collection[str]) -> str:
    """Shorten a message of jsonargparse, or return it as it is if its cause is of another kind."""
    if unknown := re.fullmatch(r"unrecognized arguments: (--[\w.]+).*", message):
        return f"There is no flag {unknown[1]}.{_similar_flag(unknown[1], flags)}"
    cause = CAUSE.search(message)
    if cause is None:
        return message
    before = message[: cause.start()]
    keys = re.findall(r'Parser key "([\w.]+)"', before)
    if not keys:
        return message
    flag = "--" + ".".join(keys).replace(".init_args", "")
    if cause["option"]:
        return _unknown_option(flag, cause["option"].removeprefix("init_args."), message, cause)
    if cause["name"]:
        paths = dict(_public_classes())
        similar = [paths[name] for name in get_close_matches(cause["name"], paths, 1)]
        return f"{flag} takes a class's import path, not {cause['name']}.{_meant(similar)}"
    kind = re.sub(r"<class '(\w+)'>|typing\.", lambda found: found[1] or "", cause["kind"])
    return f"{flag} takes {kind}, not {cause['value']}."


def _meant(similar: list[str]) -> str:
    return f" Did you mean {similar[0]}?" if similar else ""


def _similar_flag(flag: str, flags: Collection[str]) -> str:
    section, dot, rest = flag.partition(".")
    # The flags below a section depend on its class, and the parser does not list them.
    sections = get_close_matches(section, [each for each in flags if "." not in each], 1)
    if dot and sections and sections != [section]:
        return _meant([f"{sections[0]}.{rest}"])
    return _meant(get_close_matches(flag, flags, 1))


def _unknown_option(flag: str, option: str, message: str, cause: re.Match[str]) -> str:
    # A factory's class follows the cause, and any other class precedes it.
    following = re.match(r"\. Got value: Namespace\(class_path='([\w.]+)'", message[cause.end() :])
    preceding = re.findall(r"given class_path '([\w.]+)'", message[: cause.start()])
    home, _, owner = (following[1] if following else "".join(preceding[-1:])).rpartition(".")
    # The parser has imported it. Nothing is imported for a message, which may quote any text.
    target = getattr(sys.modules.get(home), owner, None)
    if not callable(target):
        return f"There is no flag {flag}.{option}."
    names = list(arguments_of(target))
    similar = [f"{flag}.{name}" for name in get_close_matches(option, names, 1, cutoff=0.5)]
    advice = _meant(similar) or f" It takes {', '.join(names) or 'none'}."
    return f"{owner} has no argument {option}, as in {flag}.{option}.{advice}"


def _public_classes() -> Iterator[tuple[str, str]]:
    """Yield names with their import paths, ours last."""
    for home in reversed(CLASS_HOMES):
        for name, member in vars(import_module(home)).items():
            if isinstance(member, type):
                yield name, f"{home}.{name}"
