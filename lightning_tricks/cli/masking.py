"""Hiding a checkpoint's text from the parser that lays flags over its config.

The parser reads any text as YAML, and as a class where it can. It sees tokens instead.
"""

import secrets
from typing import Any

from lightning_tricks.storage.reading import Text, with_texts


class Mask:
    def __init__(self) -> None:
        self._prefix = f"text_{secrets.token_hex(4)}_"
        self._tokens: dict[str, str] = {}

    def hide(self, config: Any) -> Any:
        return with_texts(config, self._token)

    def _token(self, text: str) -> str:
        if not isinstance(text, Text):
            return text
        return self._tokens.setdefault(str.__str__(text), f"{self._prefix}{len(self._tokens)}")

    def reveal(self, config: Any) -> Any:
        texts = {token: text for text, token in self._tokens.items()}
        return with_texts(config, lambda token: texts.get(token, token))
