"""A progress bar for long loops, which shows only in a terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track


def progress[Item](items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(
        items, title, total, console=console, transient=True, disable=not console.is_terminal
    )
