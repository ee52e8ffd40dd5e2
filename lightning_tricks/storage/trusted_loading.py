"""A `load_from_checkpoint` that builds only what is trusted."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any, Self

import fsspec
import torch

from lightning_tricks.storage.trust import require_trusted

INSTANTIATOR = "lightning.pytorch.cli.instantiate_module"


class TrustedLoading:
    """Goes before LightningModule or LightningDataModule among the bases of a class."""

    CHECKPOINT_HYPER_PARAMS_KEY: str

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: Any, *args: Any, trust: Collection[str] = (), **kwargs: Any
    ) -> Self:
        """Load as Lightning does, building only known parts and those of the `trust` packages."""
        stream = hasattr(checkpoint_path, "read")
        with nullcontext(checkpoint_path) if stream else fsspec.open(str(checkpoint_path)) as file:
            start, weights_only = file.tell(), kwargs.setdefault("weights_only", True)
            saved = torch.load(file, "meta", weights_only=weights_only is not False)
            file.seek(start)
        # Lightning also reads the keys of its old versions.
        keys = cls.CHECKPOINT_HYPER_PARAMS_KEY, "hparams", "module_arguments"
        for arguments in (dict(saved.get(key, {})) for key in keys):
            if arguments.get("_instantiator") == INSTANTIATOR:
                del arguments["_instantiator"]
            if arguments.get("_class_path") == f"{cls.__module__}.{cls.__qualname__}":
                del arguments["_class_path"]
            built = {name: value for name, value in arguments.items() if name not in kwargs}
            require_trusted(built, str(checkpoint_path), trust)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)  # type: ignore[misc]
