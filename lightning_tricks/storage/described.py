"""A module or DataModule that its checkpoints describe, and that is rebuilt from them safely."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.signatures import NO_DEFAULT, arguments_of
from lightning_tricks.storage.specs import UNSAVED, describe_arguments, given_arguments
from lightning_tricks.storage.starting_points import is_starting_point, switched_off
from lightning_tricks.storage.trust import Trust, is_known


class Described:
    """Keeps the arguments of its own class, a subclass's too, as plain hyperparameters.

    It goes before LightningModule or LightningDataModule among the bases of a class, whose
    constructor calls `record_arguments`.
    """

    #: `model` or `data`.
    config_section: str
    hparams: Any
    _described: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        described = describe_arguments(given_arguments(cls, args, kwargs))
        for name, argument in arguments_of(cls).items():
            # A checkpoint holds what became of those weights, and must load without their file.
            if is_known(argument.home) and is_starting_point(name, described.get(name)):
                described[name] = switched_off(described[name])
        vars(instance)["_described"] = described
        return instance

    def record_arguments(self, logger: bool = True) -> None:
        self.save_hyperparameters(dict(self._described), logger=logger)  # type: ignore[attr-defined]

    def adopt_arguments(self, stored: Mapping[str, Any]) -> None:
        """Take from a config the arguments that could not be described from their values."""
        unsaved = self._described.pop(UNSAVED, [])
        self._described |= {name: stored[name] for name in unsaved if name in stored}
        if unsaved := [name for name in unsaved if name not in stored]:
            self._described[UNSAVED] = unsaved
        self.hparams.pop(UNSAVED, None)
        self.hparams.update(self._described)

    def stored_arguments(self) -> dict[str, Any]:
        """Return the hyperparameters as plain data, also after a subclass saved its own."""
        plain = describe_arguments(self.hparams)
        plain.pop(UNSAVED, None)
        return self._described | plain

    @classmethod
    def rebuilt(cls, checkpoint: Checkpoint, trust: Collection[str], given: dict[str, Any]) -> Self:
        """Build what a checkpoint describes, with some arguments replaced."""
        reader = checkpoint.reader(Trust.of(trust))
        stored = checkpoint.arguments(cls.config_section)
        with checkpoint.blamed():
            target = cls._stored_class(checkpoint, reader.trust)
            declared = arguments_of(target)
            stored = {k: v for k, v in stored.items() if k in declared and k not in given}
            for name in checkpoint.unsaved(cls.config_section):
                if name not in given and name in declared and declared[name].default is NO_DEFAULT:
                    raise ValueError(f"it could not store {name}. Pass it again, as {name}=...")
            arguments = reader.arguments(target, stored)
            reader.met_users_code |= bool(given) or not is_known(target.__module__)
            instance = checkpoint.build(lambda: target(**arguments.build(), **given), reader)
        instance.adopt_arguments(stored)
        return instance

    @classmethod
    def _stored_class(cls, checkpoint: Checkpoint, trust: Trust) -> Any:
        """Return this class, or the subclass that was trained."""
        path = checkpoint.class_path(cls.config_section)
        if not path or str(path).rpartition(".")[2] in [base.__name__ for base in cls.__mro__]:
            return cls
        stored = trust.resolve(path)
        if not (isinstance(stored, type) and issubclass(stored, cls)):
            raise ValueError(f"it holds a {stored.__name__}, which is no {cls.__name__}.")
        return stored
