"""Knowing which settings this user chose for which run.

Whoever made a run folder also wrote all that is in it, so the proof lies outside: an empty file in
the user's home, named by a hash of the folder and the settings.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_tricks.storage.run_folder import RunFolder


def _proof(folder: RunFolder, settings: dict[str, Any]) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    described = json.dumps([str(folder.path), settings], sort_keys=True, default=str)
    return state / "lightning_tricks" / hashlib.sha256(described.encode()).hexdigest()


def remember_choices(folder: RunFolder, settings: dict[str, Any]) -> None:
    # Without a home to write to, a resume asks for those settings again.
    with suppress(OSError, RuntimeError):
        for flag, value in settings.items():
            proof = _proof(folder, {flag: value})
            proof.parent.mkdir(parents=True, exist_ok=True)
            proof.touch()


def were_chosen(folder: RunFolder, settings: dict[str, Any]) -> bool:
    with suppress(OSError, RuntimeError):
        return all(_proof(folder, {flag: value}).exists() for flag, value in settings.items())
    return False
