"""Test on the accelerator that is found, time it beside the peers, and write one report.

It exits with 1 if a test or a benchmark fails or runs out of time. A missed goal is only reported.
"""

import json
import os
import platform
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks.goal_report import Result, Stage, report
from lightning_tricks.core.hardware import best_device, fastest_precision
from lightning_tricks.storage.files import write_text

REPOSITORY = Path(__file__).parents[1]
# Tests that hang must leave the benchmarks some time.
TESTS_SHARE = 0.55
# For starting, ending a stage and writing the report.
SPARE_SECONDS = 15
# A CPU only shows that each kind of test runs.
TRIAL_TESTS = "classifier or EMA"
LOG_CHARACTERS = 20_000


def describe_machine(device: torch.device) -> str:
    name = f"{device.type} on {platform.machine()}"
    if device.type == "cuda":
        cards = f"{torch.cuda.get_device_name()} (1 of {torch.cuda.device_count()})"
        name = f"{cards}, CUDA {torch.version.cuda}"
    packages = ", ".join(f"{each} {version(each)}" for each in ("torch", "lightning", "timm"))
    return (
        f"{name}, {fastest_precision(device.type)}; {platform.system()}, "
        f"Python {platform.python_version()}, {packages}."
    )


def run_stage(name: str, arguments: Sequence[str], seconds: float) -> Stage:
    """Run Python with some arguments, and end it and its children if it takes too long."""
    if seconds <= 0:
        return Stage(name, 0, "not started: no time was left", "")
    print(f"Running {name}, for at most {seconds:.0f} s.", flush=True)
    started = time.monotonic()
    environment = os.environ | {"LIGHTNING_TRICKS_HARDWARE_ON_CPU": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, *arguments]
        process = psutil.Popen(command, cwd=REPOSITORY, env=environment, stdout=log, stderr=log)
        try:
            problem = "failed" if process.wait(seconds) else ""
        except psutil.TimeoutExpired:
            problem = "stopped: its time ran out"
            _kill_with_children(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    return Stage(name, time.monotonic() - started, problem, output[-LOG_CHARACTERS:])


def _kill_with_children(process: psutil.Process) -> None:
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu-check.md", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=10, help="default: %(default)s")
    parser.add_argument("--biggan", type=Path, help="a checkout of the authors' BigGAN-PyTorch")
    options = parser.parse_args()
    budget = 60 * options.minutes - SPARE_SECONDS
    spent_importing = time.time() - psutil.Process().create_time()
    deadline = time.monotonic() + budget - spent_importing
    device = best_device()

    tests = ["-m", "pytest", "tests/hardware", "-q", "--tb=short", "--disable-warnings"]
    if device.type == "cpu":
        tests += ["-k", TRIAL_TESTS]
    stages = [run_stage("tests", [*tests, "--show-capture=no"], TESTS_SHARE * budget)]
    # Inference compiles, which takes the longest.
    comparisons: dict[str, list[str]] = {"training": [], "callbacks": [], "inference": []}
    if options.biggan:
        comparisons["biggan_training"] = [str(options.biggan.resolve())]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in comparisons.items():
            path = Path(folder, f"{name}.json")
            command = ["-m", "benchmarks.goals", name, str(path), *arguments]
            stages.append(run_stage(name, command, deadline - time.monotonic()))
            if path.exists():
                results += [Result(**row) for row in json.loads(path.read_bytes())]

    text = report(describe_machine(device), device.type != "cpu", stages, results)
    write_text(options.output, text)
    print(f"\n{text.partition('## Output')[0]}Wrote {options.output}")
    if failed := [stage.name for stage in stages if stage.problem]:
        sys.exit(f"These did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
