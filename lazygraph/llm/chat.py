"""A conversation with a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .model import Model


class Chat:
    """A conversation. Edit `messages` between replies: the model reads again only what it must."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self.model = model
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def with_message(self, text: str) -> list[dict[str, str]]:
        """The messages so far, and then this one of the user's."""
        if not isinstance(text, str):
            raise TypeError(f"a message must be a string, got {type(text).__name__}")
        if not text.strip():
            raise ValueError("the message is empty")
        return [*self.messages, {"role": "user", "content": text}]

    def reply(self, text: str, **options: Any) -> Iterator[str]:
        """Yield the answer to a message. It is recorded as it goes, so it may be cut short.

        The options are those of `Model.stream`. If they or the message are refused, nothing is
        recorded.
        """
        asked, answer = self.with_message(text), {"role": "assistant", "content": ""}
        pieces = self.model.stream(self.model.tokenizer.encode_chat(asked), **options)
        self.messages[:] = [*asked, answer]

        def recorded() -> Iterator[str]:
            for piece in pieces:
                answer["content"] += piece
                yield piece

        return recorded()
