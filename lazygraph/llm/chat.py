"""A conversation with a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .model import Model


class Chat:
    """Edit `messages` freely between replies: the model reads again only what it must."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self.model = model
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, text: str, **options: Any) -> Iterator[str]:
        """Yield the answer to a message. It is recorded as it goes, so it may be cut short.

        The options are those of `Model.stream`. If they or the message are refused, nothing is
        recorded.
        """
        if not text.strip():
            raise ValueError("the message is empty")
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        prompt = self.model.tokenizer.encode_chat([*self.messages, question])
        pieces = self.model.stream(prompt, **options)
        self.messages += [question, answer]

        def recorded() -> Iterator[str]:
            for piece in pieces:
                answer["content"] += piece
                yield piece

        return recorded()
