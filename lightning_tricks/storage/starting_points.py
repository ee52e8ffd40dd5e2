"""The arguments with which a known class would fetch or read weights of a checkpoint's choosing."""

from typing import Any

from lightning_tricks.storage.trust import Trust, UntrustedError

#: They say where training started. A checkpoint holds what became of that.
STARTING_POINTS = (
    "weights",
    "weights_backbone",
    "pretrained",
    "pretrained_backbone",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "pretrained_path",
    "checkpoint_path",
    "cache_dir",
)
#: They name a model of timm, which takes `hf-hub:owner/name` and `local-dir:path` too.
MODEL_NAMES = "model_name", "backbone", "extractor"


def is_starting_point(name: str, value: Any) -> bool:
    # Losses and ensembles have numbers under this name.
    if name == "weights":
        return isinstance(value, str)
    return name in STARTING_POINTS and bool(value)


def switched_off(value: Any) -> bool | None:
    return False if value is True else None


def refuse_other_sources(name: str, value: Any, trust: Trust) -> None:
    """Raise for an argument that sends its class to a place, where the checkpoint should do."""
    if not isinstance(value, str):
        return
    if name in MODEL_NAMES and ":" in value and value not in {*trust.packages, *trust.names}:
        raise UntrustedError(
            f"it asks for the files of {value!r}. If you trust them, pass --trust {value}."
        )
    if name == "cfg" and "\n" not in value:
        raise UntrustedError(f"it asks for the file {value!r}, which a checkpoint may not.")
