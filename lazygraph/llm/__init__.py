"""Language models, written on lazygraph's public names. Needs the `llm` extra."""

from .config import ModelError
from .loading import load
from .model import Model
from .tokenizer import Tokenizer

__all__ = ["Model", "ModelError", "Tokenizer", "load"]
