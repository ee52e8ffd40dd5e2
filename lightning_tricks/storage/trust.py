"""Which classes and functions a stored description may name."""

import inspect
import os
import pkgutil
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

TRUST_VARIABLE = "LIGHTNING_TRICKS_TRUST"
OWN_FOLDERS = "callbacks", "data", "layers", "losses", "networks", "optim", "tasks"
LIGHTNING_FOLDERS = "accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies"
KNOWN_PACKAGES = (
    *(f"lightning_tricks.{folder}" for folder in OWN_FOLDERS),
    *(f"lightning.pytorch.{folder}" for folder in LIGHTNING_FOLDERS),
    "lightning.pytorch.cli",
    "lightning.fabric.plugins",
    "timm",
    "torch.nn",
    "torch.optim",
    "torch._C._nn",
    "torchvision.models",
    "torchvision.ops",
    "torchvision.transforms",
)
DOTTED = re.compile(r"[^\W\d]\w*(\.(?!__)[^\W\d]\w*)+")


class UntrustedError(ValueError):
    """A stored description names something that the user has not vouched for."""


def is_known(path: str) -> bool:
    """Tell whether a dotted path lies in a package whose parts need no trust."""
    return _within(path, KNOWN_PACKAGES)


def _within(path: str, packages: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{package}.") for package in packages)


def trusted_by_environment() -> list[str]:
    return [name.strip() for name in os.environ.get(TRUST_VARIABLE, "").split(",") if name.strip()]


@dataclass(frozen=True)
class Trust:
    """What the user vouches for, beyond the known packages.

    Attributes:
        packages: Anything that is defined in one of these.
        names: Exactly these, because the user wrote them in a flag or a config.
    """

    packages: tuple[str, ...] = ()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, packages: Collection[str] = (), names: Iterable[str] = ()) -> "Trust":
        given = [packages] if isinstance(packages, str) else packages
        return cls((*given, *trusted_by_environment()), frozenset(names))

    def _is_named(self, path: str) -> bool:
        # A config is stored with a class's shortest path, which may not be the one that was typed.
        module, _, name = path.rpartition(".")
        return any(
            named.endswith(f".{name}") and _within(named, [module]) and not is_known(named)
            for named in self.names
        )

    def vouches_for(self, path: str, target: Any) -> bool:
        """Tell whether the user answers for a target, so that its kind needs no check."""
        home = getattr(target, "__module__", None) or ""
        return self._is_named(path) or (
            _within(path, self.packages) and _within(home, self.packages)
        )

    def resolve(self, path: Any) -> Any:
        """Import a class or function, if it is the user's or a part of a known package."""
        if not isinstance(path, str) or not DOTTED.fullmatch(path):
            raise UntrustedError(f"it would import {str(path)[:60]!r}, which is no dotted name.")
        if not (is_known(path) or _within(path, self.packages) or self._is_named(path)):
            raise refusal(path)
        try:
            target = pkgutil.resolve_name(path)
        except (AttributeError, ModuleNotFoundError) as error:
            raise ValueError(f"it names {path}, which cannot be imported: {error}") from error
        if not (callable(target) and (self.vouches_for(path, target) or _is_known_part(target))):
            raise refusal(path)
        return target


def _is_known_part(target: Any) -> bool:
    home = getattr(target, "__module__", None) or ""
    if not is_known(home):
        return False
    if inspect.isclass(target):
        return True
    if _within(home, ["torchvision.models"]):
        from torchvision.models import list_models

        return target.__name__ in list_models()
    if _within(home, ["timm"]):
        return target.__name__ == "create_model"
    return is_functional(target)


def is_functional(target: Any) -> bool:
    """Tell whether something is one of `torch.nn.functional`, such as an activation."""
    return getattr(F, getattr(target, "__name__", ""), None) is target


def refusal(path: str) -> UntrustedError:
    package = path.partition(".")[0]
    if package == "__main__":
        return UntrustedError(
            f"its {path.rpartition('.')[2]} was defined in a script, and cannot be imported. "
            "Pass that object in Python, as in Run.open(path, model=...)."
        )
    return UntrustedError(
        f"it would import {path}, which is no network, optimizer or part of a known package. "
        f"If you trust it, pass --trust {package}, or trust=[{package!r}] in Python."
    )


def names_in(config: Any) -> set[str]:
    """Return every text in a config that the user wrote, and so vouches for."""
    if isinstance(config, dict):
        config = list(config.values())
    if isinstance(config, list):
        return {name for item in config for name in names_in(item)}
    return {config} if isinstance(config, str) else set()
