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

from lightning_tricks.cli.process import keep_freed_memory
from lightning_tricks.core.hardware import best_device, fastest_dtype
from lightning_tricks.reporting.tables import markdown_table

DEVICE = best_device()
# On an accelerator the host runs ahead, and waiting after each call would hide what that saves.
CALLS_PER_TURN = 1 if DEVICE.type == "cpu" else 10
# Pooling's backward pass is broken for channels-last maps on MPS.
TUNED_LAYOUT = torch.contiguous_format if DEVICE.type == "mps" else torch.channels_last


def now() -> float:
    """Return the time at which the device has finished what it was given."""
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def tune_process() -> None:
    """Set what our command sets: the allocator, and cuDNN's search for the fastest kernels."""
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True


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
    """Yields for each call in a rival's turns. The rival may leave an `answer` to be compared."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.answer: Any = None

    def __iter__(self) -> Iterator[None]:
        self.pipe.send(None)
        while self.pipe.recv():
            for _ in range(CALLS_PER_TURN):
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
) -> dict[str, float]:
    """Return the seconds of each rival's call, in a process and so with an allocator of its own.

    Their answers must agree.
    """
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
        turns = interleave({name: partial(ask, name, True) for name in rivals}, rounds)
        results = {name: ask(name, False) for name in rivals}
    finally:
        # If one has failed, the others would wait for their turn for ever.
        for worker in workers:
            worker.kill()
    (_, ours), *_ = results.values()
    for name, (_, answer) in results.items():
        if answer is not None and not (agree or _close)(ours, answer):
            raise AssertionError(f"{title}: {name} gives another answer:\n{ours}\n{answer}")
    seconds = {name: turn / CALLS_PER_TURN for name, turn in turns.items()}
    report(title, seconds, {name: peak for name, (peak, _) in results.items()}, flops)
    return seconds


def _close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs)


def count_flops(call: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@cache
def matrix_rate() -> float:
    """Return the FLOP/s of a large matrix product in the machine's fastest precision."""
    side = 2048 if DEVICE.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=DEVICE).to(fastest_dtype(DEVICE))
    rate = 2 * side**3 / interleave({"": lambda: matrix @ matrix}, 7)[""]
    print(f"A matrix product in {matrix.dtype} runs at {rate / 1e9:,.0f} GFLOP/s.\n")
    return rate


def _peak_bytes() -> int:
    """Return the peak of this process on its device, or 0 where the system does not say."""
    if DEVICE.type == "mps":
        return torch.mps.driver_allocated_memory()
    if DEVICE.type != "cpu":
        return torch.get_device_module(DEVICE).max_memory_allocated()
    # Unlike getrusage, this does not count the parent's memory from before the exec.
    status = Path("/proc/self/status")
    if not status.exists():
        return 0
    return 1024 * int(status.read_text(encoding="utf-8").split("VmHWM:")[1].split()[0])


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
