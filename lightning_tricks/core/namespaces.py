"""Recognising Lightning's classes in both of its namespaces."""

LIGHTNING_PACKAGES = (
    "lightning.pytorch",
    "lightning.fabric",
    "pytorch_lightning",
    "lightning_fabric",
)


def has_class(value: object, *names: str) -> bool:
    """Do `isinstance` by name, since each namespace has its own copy of every class."""
    return any(cls.__name__ in names for cls in type(value).__mro__)


def provides_loader(owner: object, stage: str) -> bool:
    """Tell whether a module or DataModule has its own `<stage>_dataloader`."""
    hook = getattr(owner, f"{stage}_dataloader", None)
    return hook is not None and getattr(hook, "__qualname__", "") != f"DataHooks.{stage}_dataloader"
