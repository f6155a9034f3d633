"""What either format's files hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..config import Config
from ..tokenizer import Tokenizer
from .stored import Weights


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer | None
    end_tokens: set[int]  # those that end a reply


class Checkpoint(NamedTuple):
    """Settings and weights have transformers' names and meanings, whatever the file had."""

    config: Config
    weights: Weights
    vocabulary: Callable[[], Vocabulary]  # slow, and it holds up all other Python threads
