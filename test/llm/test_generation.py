"""Whatever a model did before, it must answer as one that starts from nothing."""

import signal
import sys
import traceback
from itertools import chain, count, islice

import numpy as np
import pytest
import tiny_models
from tiny_models import TOKENS

import lazygraph as lg
from lazygraph import llm, random
from lazygraph.llm.history import MAX_SNAPSHOTS
from lazygraph.llm.text import until

CONTEXT, CHUNK = 4800, 50  # the same throughout, so that the tests share their kernels
LONG = np.random.default_rng(0).integers(256, size=4798).tolist()


@pytest.fixture
def load(tmp_path):
    def load(name="qwen35"):
        model = llm.load(tiny_models.write(tmp_path, name), max_context=CONTEXT, exact=True)
        model.default_chunk, model.end_tokens = CHUNK, set()
        return model

    return load


@pytest.fixture(params=[np.inf, 0, 3], ids=["in step", "running ahead", "one and then the other"])
def ahead(request, monkeypatch):
    """On the CPU, which compiles far sooner, that depends on the size of the model."""
    monkeypatch.setattr(llm.Model, "_tokens_before_running_ahead", request.param)
    with lg.configure(device="cpu"):
        yield


def assert_greedy(oracle, prompt, reply):
    logits = oracle.logits(prompt + reply[:-1])
    assert logits[len(prompt) - 1 :].argmax(-1).tolist() == reply


def tokens_read(model, prompt, max_tokens=1):
    """How many of a prompt's tokens it takes to answer it."""
    sizes, read = [], model._read
    model._read = lambda step, ids, room: sizes.append(len(ids)) or read(step, ids, room)
    list(model.generate(prompt, max_tokens))
    del model._read
    return sum(sizes)


def wander(model, oracle, steps):
    """Continue, cut, edit and repeat prompts, and leave replies unfinished."""
    rng, prompt, reply = np.random.default_rng(1), LONG[:120], []
    for _ in range(steps):
        whole, new = prompt + reply, rng.integers(256, size=rng.choice([1, 3, 60])).tolist()
        cut = whole[: max(1, len(whole) - rng.choice([1, 2, 20, 70, 200]))]
        prompt = [prompt, whole, whole + new, cut, cut + new, cut + new][rng.integers(6)][:240]
        reply = list(islice(model.generate(prompt, 5), rng.integers(1, 6)))
        assert_greedy(oracle, prompt, reply)
        assert len(model._history.snapshots) <= MAX_SNAPSHOTS


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_any_sequence_of_prompts(ahead, load, name):
    wander(load(name), load(name), 150)


def test_a_then_b_then_a_again(device, load):
    model, oracle = load(), load()
    a, b = LONG[:130], LONG[:110] + TOKENS[:9]
    first, other, again = (list(model.generate(prompt, 6)) for prompt in (a, b, a))
    assert first == again != other
    assert_greedy(oracle, a, first)
    wander(model, oracle, 8)


def test_replies_that_take_turns(ahead, load):
    model, prompts = load(), (LONG[:70], LONG[:60] + TOKENS)
    for options in ({}, {"temperature": 1.0, "seed": 3}):
        alone = [list(model.generate(prompt, 9, **options)) for prompt in prompts]
        a, b = (model.generate(prompt, 9, **options) for prompt in prompts)
        turns = [(list(islice(a, 3)), list(islice(b, 3))) for _ in range(3)]
        assert [[*chain(*parts)] for parts in zip(*turns)] == alone


def test_only_what_is_new_is_read(ahead, load):
    model, prompt = load(), LONG[:220]
    reply = list(islice(model.generate(prompt), 4))
    assert tokens_read(model, [*prompt, *reply, 9]) <= 2
    assert tokens_read(model, prompt, 3) == 0  # regenerating
    assert tokens_read(model, [*prompt, 9]) == 1  # with the reply left out
    assert (
        tokens_read(model, prompt[:190] + TOKENS * 2) == 120
    )  # from the start of the edit's chunk
    assert (
        tokens_read(model, [*prompt[:190], *TOKENS, *TOKENS[:20], 9]) == 13
    )  # near the end, again
    assert tokens_read(model, [*prompt[:190], 9]) == 1  # where prompts forked before
    model.reset()
    assert tokens_read(model, prompt) == 220


def test_a_turn_that_ends_with_a_stop_token_is_continued(ahead, load):
    model, prompt = load(), LONG[:70]
    reply = list(model.generate(prompt, 8))
    last = max(map(reply.index, reply))
    assert last > 1
    assert list(model.generate(prompt, stop_tokens=[reply[last]])) == reply[:last]
    assert tokens_read(model, [*prompt, *reply[: last + 1], 9]) <= 2


def test_old_snapshots_thin_out(load):
    model = load()
    next(model.generate(LONG[:250], chunk_size=7))
    for length in (245, 230, 200, 120):
        assert tokens_read(model, [*LONG[:length], 257]) <= 3 * (250 - length)


def test_ctrl_c_anywhere_is_one_interrupt_and_leaves_a_usable_model(ahead, load):
    model, prompt, edited = load(), LONG[:110], [*LONG[:105], 9]
    wanted, _, _ = (list(model.generate(tokens, 4)) for tokens in (prompt, edited, prompt))
    for stop in count(0, 37):
        calls, sent, caught = count(), [], []

        def press(frame, event, _, calls=calls, stop=stop, sent=sent):
            skipped = ("__del__", "_detach", "<genexpr>")  # finalisers have a test of their own
            if event == "call" and next(calls) >= stop and not sent:
                names = (outer.f_code.co_name for outer, _ in traceback.walk_stack(frame))
                if not any(name in skipped for name in names):
                    sent.append(True)
                    signal.raise_signal(signal.SIGINT)

        tokens = model.generate(edited, 4)
        try:
            sys.setprofile(press)
            list(tokens)
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
            caught.append(True)
        assert caught == sent and list(model.generate(prompt, 4)) == wanted
        if not sent:
            break
    assert stop > 500


def test_a_long_prompt_replayed_or_not_and_in_any_chunks(thorough_device, load):
    model = load()
    replayed = model.logits(LONG)
    with lg.configure(replay=False):
        assert model.logits(LONG).tobytes() == replayed.tobytes()
    with lg.configure(device="cpu"):  # where other sizes cost little to compile
        for size in (1, 4798):
            assert tiny_models.error(load().logits(LONG, size), replayed) < 1e-4


def test_sampling_repeats_by_seed_and_never_captures_again(load):
    model = load("llama")

    def sample(**options):
        return list(model.generate(TOKENS, 12, **{"temperature": 1.0} | options))

    first, captures = sample(seed=1), model._decode.captures
    assert first == sample(seed=1) != sample(seed=2)
    assert sample(seed=1, temperature=0.5, top_k=5, top_p=0.9, min_p=0.1) != first
    narrowed = [sample(top_k=1), sample(top_p=0), sample(min_p=1)]
    assert model._decode.captures == captures
    assert narrowed == [sample(temperature=0)] * 3
    random.seed(5)
    unseeded = [sample(), sample()]
    random.seed(5)
    assert sample() == unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", np.nan),
        ("top_k", -1),
        ("top_p", 1.5),
        ("min_p", -1),
        ("seed", -1),
        ("chunk_size", 0),
        ("max_tokens", -1),
        ("stop", ""),
    ],
)
def test_a_bad_option_is_named_at_the_call(load, name, value):
    with pytest.raises(ValueError, match=name):
        load("llama").stream(TOKENS, **{name: value})


@pytest.mark.parametrize("size", [1, 2, 3, 50])
@pytest.mark.parametrize(
    ("stops", "wanted"),
    [("END", "aab EN"), (["zz", "ab E"], "a"), ("!?", "aab ENEND東京!"), ("京", "aab ENEND東")],
)
def test_stop_strings_across_pieces(size, stops, wanted):
    text = "aab ENEND東京!"
    pieces = (text[at : at + size] for at in range(0, len(text), size))
    assert "".join(until(pieces, stops)) == wanted


def test_text_is_held_back_only_while_it_may_be_a_stop_string():
    pieces = iter(["one <", "two <e", "nd>", "never read"])
    assert list(until(pieces, "<end>")) == ["one ", "<two "] and next(pieces) == "never read"


def test_chat_records_its_turns(load):
    model, oracle = load(), load()
    chat = llm.Chat(model, system="Be brief.")
    for text in ("Hello", "And then?"):
        prompt = model.tokenizer.encode_chat([*chat.messages, {"role": "user", "content": text}])
        oracle.reset()
        wanted = "".join(oracle.tokenizer.stream(oracle.generate(prompt, 12)))
        assert "".join(chat.reply(text, max_tokens=12)) == wanted == chat.messages[-1]["content"]
    with pytest.raises(ValueError, match="the context only 4800"):
        chat.reply("x" * 5000)
    assert [message["role"] for message in chat.messages] == ["system", *["user", "assistant"] * 2]
