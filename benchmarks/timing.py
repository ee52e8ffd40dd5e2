"""Timing rivals in turn, so that a change in the machine's speed hits all alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_tricks.core.hardware import fastest_dtype
from lightning_tricks.reporting.tables import markdown_table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def interleave(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 15, warm_up: int = 2
) -> dict[str, float]:
    """Return each rival's median seconds, after some rounds of warming up."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + warm_up):
        for name, run in rivals.items():
            # Idle OpenMP threads spin for a moment, and would slow the next rival down.
            time.sleep(0.05)
            start = now()
            run()
            seconds[name].append(now() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


class Turns:
    """Yields once for each turn of a rival, which may leave an `answer` to be compared."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.answer: Any = None

    def __iter__(self) -> Iterator[None]:
        self.pipe.send(None)
        while self.pipe.recv():
            yield
            now()
            self.pipe.send(None)
        self.pipe.send((_peak_bytes(), None if self.answer is None else np.asarray(self.answer)))


def compare_in_processes(
    title: str,
    rivals: Mapping[str, Callable[[Turns], None]],
    rounds: int = 15,
    flops: float = 0,
    agree: Callable[[np.ndarray, np.ndarray], bool] | None = None,
) -> None:
    """Time rivals in processes, and so with allocators, of their own. Their answers must agree."""
    context, pipes, workers = get_context("spawn"), {}, []
    for name, rival in rivals.items():
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=rival, args=(Turns(theirs),)))
        workers[-1].start()
        theirs.close()

    def ask(name: str, go_on: bool) -> Any:
        pipes[name].send(go_on)
        return pipes[name].recv()

    try:
        for pipe in pipes.values():
            pipe.recv()
        seconds = interleave({name: partial(ask, name, True) for name in rivals}, rounds)
        results = {name: ask(name, False) for name in rivals}
    finally:
        # If one has failed, the others would wait for their turn for ever.
        for worker in workers:
            worker.kill()
    (_, ours), *_ = results.values()
    for name, (_, answer) in results.items():
        if answer is not None and not (agree or _close)(ours, answer):
            raise AssertionError(f"{title}: {name} gives another answer:\n{ours}\n{answer}")
    report(title, seconds, {name: peak for name, (peak, _) in results.items()}, flops)


def _close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs)


def count_flops(call: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@cache
def matrix_rate() -> float:
    """Return the FLOP/s of a large matrix product in the machine's fastest precision."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE).to(fastest_dtype(DEVICE))
    rate = 2 * side**3 / interleave({"": lambda: matrix @ matrix}, 7)[""]
    print(f"A matrix product in {matrix.dtype} runs at {rate / 1e9:,.0f} GFLOP/s.\n")
    return rate


def _peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    # Unlike getrusage, this does not count the parent's memory from before the exec.
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def report(
    title: str,
    seconds: Mapping[str, float],
    peak_bytes: Mapping[str, int] | None = None,
    flops: float = 0,
) -> None:
    """Print times, and how many times faster than each the first is."""
    ours = next(iter(seconds.values()))
    rows = [
        [title, "ms", "ratio", *["peak MB"] * bool(peak_bytes), *["of matrix rate"] * bool(flops)]
    ]
    for name, value in seconds.items():
        memory = [f"{peak_bytes[name] / 1e6:,.0f}"] if peak_bytes else []
        share = [f"{flops / value / matrix_rate():.0%}"] if flops else []
        rows.append([name, f"{1e3 * value:.1f}", f"{value / ours:.2f}x", *memory, *share])
    print(markdown_table(rows), end="\n\n", flush=True)
