"""What would help? The tricks that suit any module, fitted to one run of it."""

import math
from dataclasses import dataclass
from typing import Any

import yaml

from lightning_tricks.callbacks import EMA, SWA, GradientClipping, ScaledRate, WeightPenalty
from lightning_tricks.experiments.ablate.rows import Row

Callbacks = dict[type, dict[str, Any]]


@dataclass(frozen=True)
class Trick:
    """A callback with its arguments. Of each family, only the best is kept."""

    family: str
    cls: type
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return call_text(self.cls, self.arguments)


def call_text(cls: type, arguments: dict[str, Any]) -> str:
    return f"{cls.__name__}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def suited_tricks(facts: dict[str, Any]) -> list[Trick]:
    """Choose by the `facts` of a base's run, leaving out what it has already."""
    tricks = []
    if not facts["has_average"]:
        # It remembers about a twentieth of the run.
        decay = 1 - float(f"{min(0.2, 20 / max(1, facts['steps'])):.1g}")
        tricks.append(Trick("average", EMA, {"decay": round(decay, 12)}))
        if facts["stops_early"]:
            tricks.append(Trick("average", SWA, {"start": "plateau"}))
        elif facts["has_length"]:
            tricks.append(Trick("average", SWA, {"start": 0.75}))
    norm = facts["gradient_norm"]
    if norm and math.isfinite(norm) and not facts["has_clipping"]:
        tricks.append(Trick("clipping", GradientClipping, {"threshold": float(f"{norm:.2g}")}))
    tricks += [Trick("rate", ScaledRate, {"factor": factor}) for factor in (0.3, 3.0)]
    if facts["has_length"] and not (facts["has_schedule"] or facts["stops_early"]):
        tricks.append(Trick("schedule", ScaledRate, {"decay": "cosine"}))
    if facts["has_matrices"]:
        tricks.append(Trick("decay", WeightPenalty, {"l2": 1e-3}))
    return tricks


def finalists(tricks: list[Trick], rows: list[Row], sign: int, margin: float) -> list[Callbacks]:
    """Return the winners together and, in case they clash, the best one alone.

    A trick that is still open but looks large is a winner too: fresh seeds will judge it.
    """
    ranked = sorted(
        (
            (sign * row["difference"], trick)
            for trick, row in zip(tricks, rows, strict=True)
            if row["verdict"] == "better" or _is_promising(row, sign, margin)
        ),
        key=lambda pair: -pair[0],
    )
    winners: dict[str, Trick] = {}
    for _, trick in ranked:
        winners.setdefault(trick.family, trick)
    together: Callbacks = {}
    for trick in winners.values():
        together[trick.cls] = together.get(trick.cls, {}) | trick.arguments
    alone = [{trick.cls: trick.arguments} for _, trick in ranked[:1]]
    return [together, *alone] if len(winners) > 1 else alone


def _is_promising(row: Row, sign: int, margin: float) -> bool:
    is_open = row["verdict"] == "inconclusive" and not (row["flaw"] or row["diverged"])
    return is_open and sign * row["difference"] > margin


def python_lines(callbacks: Callbacks) -> list[str]:
    names = ", ".join(sorted(cls.__name__ for cls in callbacks))
    calls = ", ".join(call_text(*item) for item in callbacks.items())
    return [f"from lightning_tricks.callbacks import {names}", f"Trainer(callbacks=[..., {calls}])"]


def config_lines(callbacks: Callbacks) -> list[str]:
    lines = ["trainer:", "  callbacks+:"]
    for cls, arguments in callbacks.items():
        lines.append(f"    - class_path: lightning_tricks.callbacks.{cls.__name__}")
        lines.append(
            f"      init_args: {yaml.safe_dump(arguments, default_flow_style=True).strip()}"
        )
    return lines
