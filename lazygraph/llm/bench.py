"""Measure a model: loading, warming up, prefill and decode."""

from __future__ import annotations

import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg

from . import loading
from .config import Config
from .model import Model

RANDOM_MODEL = "random:qwen3.5-0.8b"
QWEN35_SHAPE = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_POOL = 1 << 22  # random numbers, which the weights repeat


class Workload(NamedTuple):
    prompt_tokens: int
    decode_tokens: int
    chunk_size: int | None = None
    repeats: int = 3


@dataclass
class Result:
    model: str
    device: str
    prompt_tokens: int
    decode_tokens: int
    chunk_size: int
    max_context: int
    load_seconds: float
    warmup_seconds: float
    weight_bytes: int
    state_bytes: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    read_gb_per_second: float
    bandwidth_share: float  # of that rate, at which decoding reads weights
    tokens: list[int]  # the greedy output
    resumed_agrees: bool


def random_weights(config: Config) -> Iterator[tuple[str, np.ndarray]]:
    """bfloat16 weights, the same on every call, scaled to give activations of usual size."""
    pool = np.random.default_rng(0).standard_normal(_POOL + 1, np.float32)
    scaled = {scale: (pool * scale).astype(lg.bfloat16) for scale in (0.02, 0.3)}
    for name, weight in loading.build(config, "cpu").state_dict().items():
        if name != "lm_head.weight" or not config.get("tie_word_embeddings"):
            source = np.roll(scaled[0.02 if weight.ndim == 2 else 0.3], zlib.crc32(name.encode()))
            yield name, np.resize(source[: weight.size], weight.shape)


def load(
    name: str, device: Any, max_context: int, exact: bool = False, quantize: str | None = None
) -> Model:
    if name != RANDOM_MODEL:
        return loading.load(name, device, max_context, exact, quantize)
    config = Config(QWEN35_SHAPE)
    decoder = loading.assemble(
        config, random_weights(config), lg.get_device(device), exact, quantize
    )
    return Model(decoder, None, set(), max_context, exact)


def _seconds(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def time_generation(
    model: Model, prompt: list[int], count: int, chunk_size: int | None, **sampling: Any
) -> tuple[float, float]:
    """Seconds from an empty state to the first token, and from there through `count` more."""
    model.reset()
    model.device.synchronize()
    tokens = model.generate(prompt, count + 1, chunk_size=chunk_size, ignore_eos=True, **sampling)
    return _seconds(lambda: next(tokens)), _seconds(lambda: list(tokens))


def read_bandwidth(device: Any) -> float:
    """Bytes a second, as the best rate at which we multiply a vector by a matrix of 1 GB."""
    matrix = lg.pack(lg.full((1 << 16, 1 << 12), 0.5, device=device)).realize()
    vector, repeats = lg.ones(1 << 12, device=device).realize(), 5
    product = lg.jit(lambda: vector @ matrix.T)

    def run() -> None:
        for _ in range(repeats):
            product()
        matrix.device.synchronize()

    return repeats * matrix.nbytes / min(_seconds(run) for _ in range(4))


def resumed_agrees(model: Model, prompt: list[int], reply: list[int], size: int | None) -> bool:
    """Whether the first token is the same from what the model holds as from nothing.

    It is asked to go on after its reply, and then for the prompt with its last token changed.
    """
    prompts = [(prompt + reply)[: model.max_context], [*prompt[:-1], int(not prompt[-1])]]

    def first(tokens: list[int], resets: bool) -> int:
        if resets:
            model.reset()
        return next(model.generate(tokens, 1, chunk_size=size, ignore_eos=True))

    return [first(tokens, False) for tokens in prompts] == [first(x, True) for x in prompts]


def measure(
    name: str,
    device: Any,
    work: Workload,
    max_context: int = 32_768,
    exact: bool = False,
    quantize: str | None = None,
) -> Result:
    """Each rate is the median of the repeats. Decoding follows the prompt."""
    prompt_tokens, decode_tokens, chunk_size, repeats = work
    if prompt_tokens + decode_tokens > max_context:
        raise ValueError(
            f"{prompt_tokens} prompt tokens and {decode_tokens} more do not fit "
            f"in a context of {max_context}"
        )
    began = time.perf_counter()
    model = load(name, device, max_context, exact, quantize)
    model.device.synchronize()
    load_seconds = time.perf_counter() - began
    prompt = np.random.default_rng(0).integers(model.vocabulary, size=prompt_tokens).tolist()
    first = sum(time_generation(model, prompt, 1, chunk_size))
    runs = [time_generation(model, prompt, decode_tokens, chunk_size) for _ in range(repeats)]
    prefill, decode = (statistics.median(times) for times in zip(*runs))
    tokens = list(model.generate(prompt, decode_tokens + 1, chunk_size=chunk_size, ignore_eos=True))

    weights = {name: weight.nbytes for name, weight in model.decoder.state_dict().items()}
    read = sum(weights.values()) - weights["embed_tokens.weight"]  # of which a token reads one row
    tied = model.decoder.lm_head.weight is model.decoder.embed_tokens.weight
    bandwidth = read_bandwidth(model.device)
    return Result(
        model=name,
        device=f"{model.device} ({model.device.description})",
        prompt_tokens=prompt_tokens,
        decode_tokens=decode_tokens,
        chunk_size=chunk_size or model.default_chunk,
        max_context=max_context,
        load_seconds=load_seconds,
        warmup_seconds=max(first - prefill - decode / decode_tokens, 0),
        weight_bytes=read if tied else sum(weights.values()),
        state_bytes=model.state_bytes,
        prefill_tokens_per_second=prompt_tokens / prefill,
        decode_tokens_per_second=decode_tokens / decode,
        read_gb_per_second=bandwidth / 1e9,
        bandwidth_share=read * decode_tokens / decode / bandwidth,
        tokens=tokens,
        resumed_agrees=resumed_agrees(model, prompt, tokens, chunk_size),
    )
