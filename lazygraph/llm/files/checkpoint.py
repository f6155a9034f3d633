"""What either format's files hold."""

from __future__ import annotations

from typing import NamedTuple

from ..config import Config
from ..tokenizer import Tokenizer
from .stored import Weights


class Checkpoint(NamedTuple):
    """Settings and weights have transformers' names and meanings, whatever the file had."""

    config: Config
    weights: Weights
    tokenizer: Tokenizer | None
    end_tokens: set[int]
