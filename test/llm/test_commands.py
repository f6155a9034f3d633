"""The commands that run a model, as a shell calls them."""

import io
import json
import signal
import subprocess
import sys

import pytest
import tiny_models

from lazygraph import llm
from lazygraph.cli import main
from lazygraph.llm.history import History


@pytest.fixture
def model(tmp_path):
    return llm.load(tiny_models.write(tmp_path, "qwen35"), "cpu", max_context=64, exact=True)


@pytest.fixture
def run(model, tmp_path, capsys, monkeypatch):
    """Gives the exit status, the output and the last line of the errors."""

    def run(*arguments, given=b"", is_terminal=False):
        stream = io.TextIOWrapper(io.BufferedReader(io.BytesIO(given)), "ascii")
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stdin", stream)
        usual = ["--model", str(tmp_path), "--device", "cpu", "--exact", "--max-context", "64"]
        status = main([arguments[0], *usual, *arguments[1:]])
        out, err = capsys.readouterr()
        return status, out, "".join(err.splitlines()[-1:])

    return run


def replies(model, *messages, system=None, **options):
    chat = llm.Chat(model, system)
    return "".join("".join(chat.reply(text, **options)) + "\n" for text in messages)


def test_generate(model, run):
    status, out, err = run("generate", "Hi", "--max-tokens", "30")
    assert (status, out) == (0, replies(model, "Hi", max_tokens=30)) and "tokens/s" in err
    stop = out[3:5]
    assert run("generate", "Hi", "--stop", "never", "--stop", stop)[1] == out.split(stop)[0] + "\n"
    flags = "--temperature 2 --top-k 9 --top-p 0.8 --min-p 0.1 --seed 4 --system Go"
    options = {"temperature": 2, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "seed": 4}
    assert run("generate", "Hi", *flags.split())[1] == replies(model, "Hi", system="Go", **options)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_standard_input_as_people_save_it(model, run, encoding, newline):
    given = f"né{newline}{newline}東{newline}".encode(encoding)
    assert run("generate", given=given)[:2] == (0, replies(model, "né\n\n東"))
    wanted = replies(model, "né", "東", max_tokens=8)
    assert run("chat", "--max-tokens", "8", given=given)[:2] == (0, wanted)


def test_chat_forgets_on_request_and_outlives_a_refusal(model, run):
    given = b"a\nb\n/undo\n" + b"x" * 70 + b"\nc\n/reset\nd\n/exit\ne\n"
    turns = [replies(model, *texts, system="S", max_tokens=8) for texts in ("a", "ab", "ac", "d")]
    wanted = turns[1] + turns[2].removeprefix(turns[0]) + turns[3]
    arguments = ("chat", "--max-tokens", "8", "--system", "S")
    assert run(*arguments, given=given, is_terminal=True)[:2] == (0, wanted)
    assert run(*arguments, given=given)[:2] == (1, turns[1])


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        ([""], b"", "the prompt is empty"),
        (["-"], b" \n", "the prompt is empty"),
        (["x" * 70], b"", "the prompt has 73 tokens, and the context only 64"),
        ([], b"x" * 20_000, "far longer than a context of 64"),
        ([], b"caf\xe9!", "not UTF-8, at character 3"),
        (["Hi", "--top-p", "2"], b"", "top_p must be from 0 to 1"),
        (["Hi", "--device", "cuda"], b"", "unknown device 'cuda'"),
        (["Hi", "--model", "./none"], b"", "./none is n"),
    ],
    ids=range(8),
)
def test_bad_input_is_one_line(run, arguments, given, message):
    status, out, err = run("generate", *arguments, given=given)
    assert (status, out) == (1, "") and err.startswith("lazygraph: ") and message in err


@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_one_line(run, tmp_path, damaged):
    path = tmp_path / damaged
    path.write_bytes(path.read_bytes()[:-20])
    status, out, err = run("generate", "Hi")
    assert (status, out) == (1, "") and err.startswith("lazygraph: ") and damaged in err


def test_ctrl_c_ends_generation_quietly(tmp_path):
    folder = tiny_models.write(tmp_path, "llama", eos_token_id=None)
    (folder / "tokenizer_config.json").unlink()  # and so nothing else would end it
    command = [sys.executable, "-m", "lazygraph", "generate", "Hi", "--model", str(folder)]
    command += ["--device", "cpu", "--max-tokens", "30000", "--max-context", "30000"]
    command += ["--temperature", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(50)) == 50
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and len(err.splitlines()) == 1


def test_bench_checks_its_tokens(run, monkeypatch):
    monkeypatch.setattr("lazygraph.llm.bench.read_bandwidth", lambda device: 1e9)  # takes 1 GB
    arguments = ["bench", "--prompt-tokens", "40", "--decode-tokens", "2", "--chunk-size", "7"]
    status, out, _ = run(*arguments, "--json")
    figures = json.loads(out)
    assert (status, figures["resumed_agrees"], len(figures["tokens"])) == (0, True, 3)
    assert (figures["prompt_tokens"], figures["chunk_size"], figures["max_context"]) == (40, 7, 64)
    assert figures["state_bytes"] == 4 * (2 * 2 * 64 * 32 + 3 * 160 + 4 * 16 * 24)
    first, second, _ = map(str, figures["tokens"])
    assert run(*arguments, "--expect-tokens", first, second)[0] == 0
    assert "expected the tokens" in run(*arguments, "--expect-tokens", first, "260")[2]
    assert "do not fit in a context of 64" in run("bench")[2]

    def spoilt(self, position, snapshot, rewind=History._rewind):
        rewind(self, position, snapshot and snapshot._replace(tensors=[9.0, 9.0]))

    monkeypatch.setattr(History, "_rewind", spoilt)
    assert "a resumed prompt gave another token" in run(*arguments)[2]
