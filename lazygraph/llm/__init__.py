"""Language models, written on lazygraph's public names. Needs the `llm` extra."""

from .chat import Chat
from .config import ModelError
from .loading import load
from .model import Model
from .tokenizer import Tokenizer

__all__ = ["Chat", "Model", "ModelError", "Tokenizer", "load"]
