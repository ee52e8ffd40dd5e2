"""Writing checkpoints so that a kill or a full disk leaves the previous one whole."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_tricks.storage.files import replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and then renames.

    Lightning's own goes through the system's temporary folder. From another file system that is a
    copy, over the previous checkpoint.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            with replacing(Path(path)) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"Could not write {path}, so it is as it was: {cause}") from error
