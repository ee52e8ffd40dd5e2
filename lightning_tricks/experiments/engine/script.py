"""A study of a script that is not edited at all.

Lightning asks installed packages for callbacks. A folder that only the script has on its path
poses as such a package.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock

from lightning_tricks.experiments.engine import in_script, watcher
from lightning_tricks.experiments.engine.plan import Plan
from lightning_tricks.experiments.engine.record import Record
from lightning_tricks.experiments.engine.subject import LostRunError, Subject, Variant
from lightning_tricks.storage.files import file_name

ENTRY_POINTS = "".join(
    f"[{package}.callbacks_factory]\nstudy = {in_script.__name__}:callbacks\n"
    for package in ("lightning.pytorch", "pytorch_lightning")
)
SHOWN_LINES = 25
SECONDS_TO_STOP = 3
#: What a shell returns for a command that SIGINT, SIGKILL or SIGTERM ended.
KILLED = -2, -9, -15, 130, 137, 143


def split_command(text: str) -> list[str]:
    """Split a command as a shell would. On Windows a backslash is part of a path."""
    return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)


class ScriptSubject(Subject):
    """Runs a command, with the seed in place of `{seed}` and a variant's arguments at its end."""

    is_own_process = True
    has_base = False

    def __init__(self, command: str) -> None:
        words = split_command(command)
        if not words:
            raise ValueError('Name the script, as in --script "train.py --seed {seed}".')
        if words[0].endswith(".py") and not Path(words[0]).is_file():
            raise FileNotFoundError(f"There is no script {words[0]} in {Path.cwd()}.")
        if words[0].endswith(".py") or words[0] == "-m":
            words.insert(0, "python")
        self.words = words
        names = [word for word in words if not re.match(r"-|python[\d.]*$", Path(word).name)]
        self.name = file_name(Path(names[0]).name.removesuffix(".py") if names else "script")

    def variant(self, name: str, callbacks: Sequence[Any], arguments: Sequence[str]) -> Variant:
        settings = [*self.words, *arguments] if arguments else None
        return Variant(name, callbacks, settings, None if arguments else callbacks)

    def with_settings(self, values: dict[str, Any]) -> Variant:
        words = self.words
        for key, value in values.items():
            if not any(f"{{{key}}}" in word for word in words):
                raise ValueError(f"The script has no place for {key}. Write {{{key}}} into it.")
            words = [word.replace(f"{{{key}}}", str(value)) for word in words]
        return Variant(shlex.join(words), settings=words)

    def takes_fractions(self, key: str, example: float) -> bool:
        """A script cannot be asked, so whole ends mean whole numbers."""
        return False

    def identity(self, variant: Variant) -> Any:
        return variant.settings or self.words, list(variant.callbacks)

    def named_paths(self, variant: Variant) -> list[str]:
        return [word.rpartition("=")[2] for word in variant.settings or self.words]

    def train(self, variant: Variant, seed: int, plan: Plan, spool: Path | None) -> Record:
        words = [word.replace("{seed}", str(seed)) for word in variant.settings or self.words]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            log = (plan.folder or folder) / "output.log"
            environment = _prepare(folder, plan, spool) | {"PL_GLOBAL_SEED": str(seed)}
            with FileLock(folder / in_script.ALIVE):
                status = _run(words, environment, log)
            report = folder / in_script.REPORT
            record = Record.read(json.loads(report.read_bytes())) if report.exists() else Record()
            if record.diverged or record.is_off_track:
                return record
            lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        command = f"`{shlex.join(words)}`"
        if status in KILLED or (record.is_open and not status):
            raise LostRunError(f"{command} was stopped before its end")
        ending = "\n".join(lines[-SHOWN_LINES:])
        if status:
            raise ValueError(f"{command} failed with status {status}. {log} ends:\n\n{ending}")
        if not record.fits:
            raise ValueError(
                f"{command} ended, but no Lightning Trainer trained in it. It must run in the "
                f"environment that has lightning_tricks, and resume no finished run.\n\n{ending}"
            )
        return record


def _prepare(folder: Path, plan: Plan, spool: Path | None) -> dict[str, str]:
    """Fill the folder that goes on the script's path, and return the script's environment."""
    package = folder / "lightning_tricks_study-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: lightning_tricks_study\nVersion: 0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    (folder / in_script.PLAN).write_bytes(cloudpickle.dumps((sys.path, cloudpickle.dumps(plan))))
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    added = {in_script.FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(paths)}
    if spool:
        shutil.copy(watcher.__file__, folder / "sitecustomize.py")
        added[watcher.SPOOL_VARIABLE] = str(spool)
    return dict(os.environ) | added


def _run(words: list[str], environment: dict[str, str], log: Path) -> int:
    command = [sys.executable, *words[1:]] if words[0] == "python" else words
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        return process.wait()
    finally:
        process.terminate()
        try:
            process.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
