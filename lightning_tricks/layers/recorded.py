"""Modules that remember how they were built, so that a checkpoint can build them again."""

import inspect
from typing import Any, Self

from torch import nn

from lightning_tricks.core.signature import signature


class _Arguments(dict[str, Any]):
    def __deepcopy__(self, memo: Any) -> "_Arguments":
        # A factory from LightningCLI refers to the whole command, with its Trainer and its data.
        return _Arguments(self)


class RecordedModule(nn.Module):
    """A module that keeps its constructor's arguments, defaults included, in `init_args`."""

    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        arguments = signature(cls.__init__).bind_partial(network, *args, **kwargs)
        # With the defaults stored, a later change to one cannot alter a saved network.
        arguments.apply_defaults()
        network.init_args = _Arguments()
        for name, value in list(arguments.arguments.items())[1:]:
            if arguments.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                network.init_args.update(value)
            elif arguments.signature.parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL:
                network.init_args[name] = value
        return network
