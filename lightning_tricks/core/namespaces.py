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
