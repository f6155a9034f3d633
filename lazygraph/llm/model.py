"""A loaded model with its state: prefill in chunks, and the decode loop."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

import lazygraph as lg

from .config import ModelError
from .history import History
from .layers.decoder import Decoder
from .sampling import Draw, Sampler, choose
from .text import until
from .tokenizer import Tokenizer

_MAX_CONTEXT = 1 << 24
_HOST_BYTES = 32 << 20  # that a CPU could read while Python handles one token


def check_context(max_context: int) -> None:
    if not 1 <= operator.index(max_context) <= _MAX_CONTEXT:
        raise ValueError(f"max_context must be from 1 to {_MAX_CONTEXT}, got {max_context}")


class Model:
    """What `load` gives: the weights, the `tokenizer`, and the state of one sequence."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        end_tokens: set[int],
        max_context: int,
        exact: bool,
    ) -> None:
        check_context(max_context)
        self.decoder, self.end_tokens, self.max_context = decoder, end_tokens, max_context
        self._tokenizer = tokenizer
        self.device, self.vocabulary = decoder.lm_head.weight.device, decoder.vocabulary
        self.default_chunk = 512 if self.device.name == "cpu" else 4096
        self.state = decoder.initial_state(max_context, lg.float32 if exact else lg.float16)
        lg.realize(*(tensor for layer in self.state for tensor in layer))
        self._history = History(self.state)
        self._position = lg.variable("position", 0, max_context - 1)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError("this model has no tokenizer.json")
        return self._tokenizer

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.state for tensor in layer)

    @lg.jit
    def _feed(self, tokens: lg.Tensor, start: Any) -> None:
        self.decoder(tokens, start, self.state)

    @lg.jit
    def _last_hidden(self, tokens: lg.Tensor, start: Any) -> lg.Tensor:
        return self.decoder(tokens, start, self.state)[-1:].copy()

    @lg.jit
    def _all_logits(self, tokens: lg.Tensor, start: Any) -> lg.Tensor:
        return self.decoder.logits(self.decoder(tokens, start, self.state))

    @lg.jit
    def _choose(self, hidden: lg.Tensor, draw: Draw | None) -> lg.Tensor:
        return choose(self.decoder.logits(hidden)[0], draw)

    @lg.jit(wait=False)
    def _decode(self, token: lg.Tensor, start: Any, draw: Draw | None) -> lg.Tensor:
        return self._choose(self.decoder(token, start, self.state), draw)

    def reset(self) -> None:
        """Forget the state, so that the next prompt is read from its start."""
        self._history.reset()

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

    def _chunk_size(self, given: int | None, usual: int) -> int:
        if given is not None and operator.index(given) < 1:
            raise ValueError(f"chunk_size must be at least 1, got {given}")
        return min(given or usual, self.max_context)

    def _read(self, step: Any, ids: list[int], room: int) -> Any:
        """Run a chunk. Its length is a run-time value, so that one capture serves them all."""
        padded = np.zeros(room, np.int64)
        padded[: len(ids)] = ids
        tokens = lg.asarray(padded, device=self.device)
        length, history = lg.variable("length", 1, room).bind(len(ids)), self._history
        with history.changing():
            result = step(tokens[:length], self._position.bind(len(history.tokens)))
            history.tokens += ids
        return result

    def logits(self, tokens: Sequence[int], chunk_size: int | None = None) -> np.ndarray:
        """The float32 logits after each token, starting from an empty state."""
        ids = self._checked(tokens)
        size = self._chunk_size(chunk_size, min(self.default_chunk, 512))
        self.reset()
        chunks = (ids[at : at + size] for at in range(0, len(ids), size))
        return np.concatenate([self._read(self._all_logits, x, size).numpy() for x in chunks])

    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int | None = None,
        temperature: float = 0.0,
        chunk_size: int | None = None,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
    ) -> Iterator[int]:
        """Yield new token ids, until an end or stop token, `max_tokens` or the context's end."""
        ids, size = self._checked(tokens), self._chunk_size(chunk_size, self.default_chunk)
        sampler = Sampler(self.device, temperature, top_k, top_p, min_p, seed)
        if max_tokens is not None and operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens cannot be negative, got {max_tokens}")
        end = self.max_context + 1  # the last token is never read
        end = end if max_tokens is None else min(end, len(ids) + max_tokens)
        stops = set(map(operator.index, stop_tokens)) | (set() if ignore_eos else self.end_tokens)
        return takewhile(lambda token: token not in stops, self._tokens(ids, end, sampler, size))

    def stream(
        self, tokens: Sequence[int], stop: str | Iterable[str] = (), **options: Any
    ) -> Iterator[str]:
        """Like `generate`, but yield text, in whole characters and up to the first stop string."""
        return until(self.tokenizer.stream(self.generate(tokens, **options)), stop)

    @cached_property
    def _tokens_before_running_ahead(self) -> float:
        """A reply that stops wastes the step ahead, so a CPU first loses as much by waiting."""
        nbytes = sum(weight.nbytes for weight in self.decoder.parameters())
        return 0 if self.device.is_asynchronous else nbytes // _HOST_BYTES

    def _tokens(self, ids: list[int], end: int, sampler: Sampler, size: int) -> Iterator[int]:
        """Extend `ids` to a length of `end`."""
        while len(ids) < end:
            token, ahead = self._after_prompt(ids, sampler, size), None
            ahead_from = len(ids) + self._tokens_before_running_ahead
            while True:
                ids.append(token.item())
                version = self._history.version
                yield ids[-1]
                if len(ids) == end or self._history.version != version:
                    break  # if the model was put to other use meanwhile, `ids` is a prompt again
                token = self._after_token(token, sampler) if ahead is None else ahead
                # A device that has the next step in its queue does not idle while the host reads.
                runs_ahead = ahead_from <= len(ids) < end - 1
                ahead = self._after_token(token, sampler) if runs_ahead else None

    def _after_prompt(self, ids: list[int], sampler: Sampler, size: int) -> lg.Tensor:
        parts, hidden = self._history.resume(ids)
        for part in parts:
            for at in part[::size]:
                stop = min(at + size, part.stop)
                self._history.take_snapshot()
                step = self._last_hidden if stop == len(ids) else self._feed
                hidden = self._read(step, ids[at:stop], size)
        token = self._choose(hidden, sampler.draw(len(ids)))
        self._history.take_snapshot(hidden)
        return token

    def _after_token(self, token: lg.Tensor, sampler: Sampler) -> lg.Tensor:
        """The step is queued before its input is read, which may not be computed yet."""
        position = len(self._history.tokens)
        with self._history.changing():
            following = self._decode(
                token, self._position.bind(position), sampler.draw(position + 1)
            )
            self._history.tokens.append(token.item())
        return following
