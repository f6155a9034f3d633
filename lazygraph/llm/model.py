"""A loaded model with its state: prefill in chunks, and the decode loop."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import lazygraph as lg
from lazygraph import nn, random

from .config import ModelError
from .decoder import Decoder
from .tokenizer import Tokenizer

_MAX_CONTEXT = 1 << 24


class Model:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        end_tokens: set[int],
        max_context: int,
        exact: bool,
    ) -> None:
        if not 1 <= operator.index(max_context) <= _MAX_CONTEXT:
            raise ValueError(f"max_context must be from 1 to {_MAX_CONTEXT}, got {max_context}")
        self.decoder, self.end_tokens, self.max_context = decoder, end_tokens, max_context
        self._tokenizer = tokenizer
        self.device, self.vocabulary = (
            decoder.lm_head.weight.device,
            decoder.lm_head.weight.shape[0],
        )
        self.default_chunk = 512 if self.device.name == "cpu" else 4096
        self.state = decoder.initial_state(max_context, lg.float32 if exact else lg.float16)
        lg.realize(*(tensor for layer in self.state for tensor in layer))
        self._recurrent = [
            t for layer in self.state if isinstance(layer, nn.DeltaNetState) for t in layer
        ]
        self._held: list[int] | None = []  # the tokens that the state has seen; None if unknown
        self._position = lg.variable("position", 0, max_context - 1)
        self._feed, self._score = lg.jit(self._advance), lg.jit(self._logits)
        self._pick = lg.jit(self._next)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError("this model has no tokenizer.json")
        return self._tokenizer

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.state for tensor in layer)

    def _advance(self, tokens: lg.Tensor, start: Any) -> None:
        self.decoder(tokens, start, self.state)

    def _logits(self, tokens: lg.Tensor, start: Any) -> lg.Tensor:
        return self.decoder.logits(self.decoder(tokens, start, self.state))

    def _next(self, tokens: lg.Tensor, start: Any, temperature: lg.Tensor | None) -> lg.Tensor:
        logits = self.decoder.logits(self.decoder(tokens, start, self.state)[-1:])
        if temperature is not None:  # with Gumbel noise, the greatest is a draw from the softmax
            logits = logits - temperature * lg.log(
                -lg.log(random.uniform(logits.shape, device=self.device))
            )
        return logits.argmax(-1)

    def reset(self) -> None:
        """Forget everything."""
        for tensor in self._recurrent:
            tensor.assign(0)
        self._held = []

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        if isinstance(tokens, str):
            raise TypeError("expected token ids, not text; use model.tokenizer.encode")
        ids = list(map(operator.index, tokens))
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) > self.max_context:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, and the context only {self.max_context}"
            )
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise ValueError(f"token {wrong} is outside the vocabulary of {self.vocabulary}")
        return ids

    def _chunks(self, ids: list[int], size: int | None) -> Iterator[tuple[lg.Tensor, list[int]]]:
        """Each has room for `size` tokens and a run-time length, so that one capture serves all."""
        size = min(self.default_chunk if size is None else operator.index(size), self.max_context)
        if size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {size}")
        for at in range(0, len(ids), size):
            part = ids[at : at + size]
            room = size if len(part) > 1 else 1
            padded = lg.asarray(part + [0] * (room - len(part)), lg.int64, self.device)
            yield padded[: lg.variable("length", 1, room).bind(len(part))], part

    def _run(
        self, step: Callable[..., Any], tokens: lg.Tensor, ids: list[int], *others: Any
    ) -> Any:
        held, self._held = self._held, None  # an interrupt leaves the state unknown
        assert held is not None
        result = step(tokens, self._position.bind(len(held)), *others)
        held += ids
        self._held = held
        return result

    def _resume(self, ids: list[int]) -> list[int]:
        """Keep what the state shares with a prompt, and give the rest, which is never empty."""
        held = self._held or []
        shared = next(
            (at for at, pair in enumerate(zip(held, ids)) if pair[0] != pair[1]), len(held)
        )
        shared = min(shared, len(ids) - 1)
        if self._held is None or (self._recurrent and shared < len(held)):
            self.reset()  # a cache can be cut short, but a recurrent state cannot be rewound
            return ids
        self._held = held[:shared]
        return ids[shared:]

    def logits(self, tokens: Sequence[int], chunk_size: int | None = None) -> np.ndarray:
        """The float32 logits after each token, starting from an empty state."""
        ids = self._checked(tokens)
        self.reset()
        chunks = self._chunks(
            ids, min(self.default_chunk, 512) if chunk_size is None else chunk_size
        )
        return np.concatenate([self._run(self._score, *chunk).numpy() for chunk in chunks])

    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int | None = None,
        temperature: float = 0.0,
        chunk_size: int | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """Yield new token ids, until an end token, `max_tokens` or the end of the context."""
        ids = self._checked(tokens)
        if not 0 <= temperature < float("inf"):
            raise ValueError(f"temperature must be zero or a positive number, got {temperature}")
        if max_tokens is not None and operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens cannot be negative, got {max_tokens}")
        room = self.max_context + 1 - len(ids)
        heat = lg.asarray(float(temperature), device=self.device) if temperature else None
        return self._generate(
            ids, room if max_tokens is None else min(max_tokens, room), heat, chunk_size, ignore_eos
        )

    def _generate(
        self,
        ids: list[int],
        count: int,
        heat: lg.Tensor | None,
        chunk_size: int | None,
        ignore_eos: bool,
    ) -> Iterator[int]:
        held, token = None, None
        for _ in range(count):
            if token is not None and self._held is held:
                token = self._run(self._pick, token, ids[-1:], heat)
            else:  # the prompt, or the model was put to other use since the last token
                *inner, last = self._chunks(self._resume(ids), chunk_size)
                for chunk in inner:
                    self._run(self._feed, *chunk)
                token, held = self._run(self._pick, *last, heat), self._held
            ids.append(token.item())
            if ids[-1] in self.end_tokens and not ignore_eos:
                return
            yield ids[-1]
