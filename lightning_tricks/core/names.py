"""Picking modules and parameters by name."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

Patterns = str | Sequence[str]


def plain_name(name: str) -> str:
    """Remove the level that `torch.compile` adds to a name."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def match_names(names: Iterable[str], patterns: Patterns, what: str) -> list[str]:
    """Return the names that match a shell-style pattern. Each pattern must match something."""
    plain = {name: plain_name(name) for name in names}
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in plain if fnmatchcase(plain[name], plain_name(pattern))}
        if not found:
            similar = get_close_matches(pattern, list(filter(None, plain.values())), 4, cutoff=0)
            raise ValueError(f"No {what} matches {pattern!r}. The closest names are {similar}.")
        matched |= found
    return [name for name in plain if name in matched]


def select_modules(network: nn.Module, patterns: Patterns) -> list[nn.Module]:
    """Return the submodules whose names match."""
    modules = dict(network.named_modules(remove_duplicate=False))
    return [modules[name] for name in match_names(modules, patterns, "module")]


def outermost(names: Iterable[str]) -> list[str]:
    """Drop each module name that lies inside another. Parents must come before their children."""
    kept: list[str] = []
    for name in names:
        if not kept or not name.startswith(kept[-1] + "."):
            kept.append(name)
    return kept
