"""Sets of weights that `compare` made of others, kept so that they can be deployed by name."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.files import write_json
from lightning_tricks.storage.paths import absolute, as_path, is_remote
from lightning_tricks.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Ingredient:
    """A named set of weights of a checkpoint.

    Attributes:
        path: The checkpoint, relative to the recipe's run where both are local.
        step: Its `global_step`, by which one that was replaced is noticed.
        name: One of that run's names.
    """

    path: str
    step: int | None
    name: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str, folder: Path) -> "Ingredient":
        path = str(absolute(checkpoint.path))
        if not (is_remote(path) or is_remote(folder)) and as_path(path).drive == folder.drive:
            path = os.path.relpath(path, folder)
        return cls(path, checkpoint.content.get("global_step"), name)

    def read(self, folder: Path) -> Checkpoint:
        if is_remote(self.path) and not (is_remote(folder) and _host(self.path) == _host(folder)):
            raise ValueError(f"A run's files may not send us to {self.path}.")
        checkpoint = Checkpoint.read(self.path if is_remote(self.path) else folder / self.path)
        if checkpoint.content.get("global_step") != self.step:
            raise ValueError(f"{checkpoint.path} has changed since it was compared. Compare again.")
        return checkpoint


def _host(url: object) -> list[str]:
    return str(url).split("/")[:3]


@dataclass(frozen=True)
class Recipe:
    """An `ensemble` of all networks of the ingredients, or a `soup`: the mean of their weights.

    Attributes:
        source: The checkpoint that it belongs to. A folder may hold several.
        shares: Of each network in an ensemble; by default equal.
    """

    kind: Literal["ensemble", "soup"]
    source: Ingredient
    ingredients: tuple[Ingredient, ...]
    shares: tuple[float, ...] | None = None


def read_recipes(folder: Path) -> dict[str, Recipe]:
    path = RunFolder(folder).recipes
    if not path.is_file():
        return {}
    try:
        return {name: _recipe(**fields) for name, fields in json.loads(path.read_bytes()).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged. Delete it, and compare again: {error}") from error


def _recipe(kind: Any, source: Any, ingredients: Any, shares: Any) -> Recipe:
    first, *parts = (
        Ingredient(str(x["path"]), x["step"], str(x["name"])) for x in (source, *ingredients)
    )
    are_shares = all(0 <= share < math.inf for share in shares or ())
    if not (parts and are_shares and kind in ("ensemble", "soup")):
        raise ValueError("it holds no recipe")
    return Recipe(kind, first, tuple(parts), None if shares is None else tuple(shares))


def write_recipes(folder: Path, recipes: dict[str, Recipe]) -> None:
    write_json(
        RunFolder(folder).recipes, {name: asdict(recipe) for name, recipe in recipes.items()}
    )
