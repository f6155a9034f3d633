"""Text to token ids and back, and chat templates."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
import tokenizers

from .config import ModelError


class Tokenizer:
    """A model's vocabulary and chat template."""

    def __init__(
        self, inner: tokenizers.Tokenizer, special: dict[str, str], chat_template: str | None
    ) -> None:
        """`special` has the texts that templates know as `eos_token`, `bos_token` and so on."""
        self._inner, self._special, self.chat_template = inner, special, chat_template
        end = special.get("eos_token")
        self.eos_token_id: int | None = inner.token_to_id(end) if end else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text."""
        if not isinstance(text, str):
            raise TypeError(f"encode: expected one string, got {type(text).__name__}")
        return self._inner.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int] | int, skip_special_tokens: bool = False) -> str:
        """The text of some ids, or of one."""
        many: Any = ids if np.iterable(ids) else [ids]
        return self._inner.decode(list(map(int, many)), skip_special_tokens=skip_special_tokens)

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yield the text of some ids, as soon as it is whole characters."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return filter(None, (stream.step(self._inner, token) for token in ids))

    def encode_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        """The ids of a conversation in the model's template, up to the start of its reply."""
        import jinja2
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if self.chat_template is None:
            raise ModelError("this model has no chat template")
        if not all(isinstance(message, Mapping) for message in messages):
            raise TypeError('encode_chat: expected a list of {"role": ..., "content": ...}')

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
            return json.dumps(value, ensure_ascii=ensure_ascii, **options)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(
            raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        try:
            template = environment.from_string(self.chat_template)
            text = template.render(messages=messages, add_generation_prompt=True, **self._special)
        except Exception as error:  # a template is a program, which can fail in any way
            raise ModelError(f"the chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)
