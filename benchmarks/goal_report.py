"""The report of `make gpu-check`, which sets each figure against its goal."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_tricks.reporting.tables import markdown_table

TRAINING = "training"
INFERENCE = "inference"
CALLBACK_SHARE = "callbacks"
LEAST_SPEED_UP = {TRAINING: 1.3, INFERENCE: 2.0}
LARGEST_SHARE = 0.02


@dataclass(frozen=True)
class Result:
    """The seconds of one piece of work, ours and the peer's, and which goal holds for it."""

    work: str
    peer: str
    our_seconds: float
    peer_seconds: float
    goal: str


@dataclass(frozen=True)
class Stage:
    """One process of the check. `problem` is empty if it ran through, and `log` is its output."""

    name: str
    seconds: float
    problem: str
    log: str


def _row(result: Result, is_judged: bool) -> list[str]:
    if result.goal == CALLBACK_SHARE:
        share = result.our_seconds / result.peer_seconds - 1
        figure = f"{share:+.1%}"
        goal = f"under {LARGEST_SHARE:.0%}"
        is_met = share < LARGEST_SHARE
    else:
        speed_up = result.peer_seconds / result.our_seconds
        figure = f"{speed_up:.2f}x"
        goal = f"{LEAST_SPEED_UP[result.goal]:g}x"
        is_met = speed_up >= LEAST_SPEED_UP[result.goal]
    verdict = "met" if is_met else "missed"
    ours = f"{1e3 * result.our_seconds:.1f}"
    theirs = f"{1e3 * result.peer_seconds:.1f}"
    return [result.work, ours, result.peer, theirs, figure, goal, verdict if is_judged else "none"]


def report(
    machine: str, has_accelerator: bool, stages: Sequence[Stage], results: Sequence[Result]
) -> str:
    parts = ["# Hardware check", machine]
    if not has_accelerator:
        parts.append(
            "**No accelerator was found.** A few tests and toy sizes ran on the CPU, as a trial. "
            "The goals are for accelerators, so no figure gets a verdict."
        )
    outcomes = [[each.name, f"{each.seconds:.0f}", each.problem or "passed"] for each in stages]
    parts.append(markdown_table([["stage", "seconds", "outcome"], *outcomes]))
    if results:
        header = ["work", "our ms", "against", "their ms", "figure", "goal", "verdict"]
        rows = [_row(result, has_accelerator) for result in results]
        parts += ["## Goals", markdown_table([header, *rows])]
    for stage in stages:
        if stage.log.strip() and (stage.problem or stage.name == "tests"):
            parts += [f"## Output of {stage.name}", f"```text\n{stage.log.strip()}\n```"]
    return "\n\n".join(parts) + "\n"
