"""Models that are split among MPI ranks, against transformers and against one process."""

import json

import numpy as np
import tiny_gguf
import tiny_models
from conftest import open_opencl
from ranks import launch, succeed
from tiny_models import EXPECTED, TOKENS, error

from lazygraph import cli, llm


def saved(folder, name, form):
    if form == "safetensors":
        return tiny_models.write(folder, name)
    arrays = tiny_gguf.tensors(name, merged=form != "split")

    def kind(key, array):
        is_matrix = array.ndim > 1 and array.shape[-1] % 32 == 0
        return "Q8_0" if form == "merged q8_0" and is_matrix else "F32"

    metadata = tiny_gguf.settings(name) | {"tokenizer.ggml.model": "none"}
    return tiny_gguf.write(folder / "model.gguf", metadata, arrays, kind)


def check(tmp_path, count, cases, device="cpu"):
    """One job runs all the cases, which then share their kernels."""
    jobs = []
    for number, case in enumerate(cases):
        (folder := tmp_path / str(number)).mkdir()
        path, target = saved(folder, *case), folder / "found.npz"
        jobs.append({"path_or_repo": str(path), "device": device, "target": str(target)})
    succeed(count, "-m", "ranks.logits", *map(json.dumps, jobs))
    for (name, form), job in zip(cases, jobs):
        found, whole = np.load(job["target"]), llm.load(job["path_or_repo"], "cpu", 64, True)
        expected = whole.logits(TOKENS, 16) if "q8_0" in form else EXPECTED[name]
        assert error(found["logits"], expected) < 1e-4, (name, form)
        weights = sum(weight.size for weight in whole.decoder.state_dict().values())
        assert found["held"].max() < 1.5 / count * weights


def test_two_ranks_on_opencl(tmp_path):
    open_opencl()
    check(tmp_path, 2, [("llama", "safetensors")], "opencl")


def test_two_ranks(tmp_path):
    """A quantised block straddles the two halves of the delta net's output."""
    cases = [("llama", "merged"), ("qwen35", "merged q8_0")]
    check(tmp_path, 2, cases)


def test_ranks_that_outnumber_the_key_heads(tmp_path):
    check(tmp_path, 4, [("qwen35", form) for form in ("safetensors", "split", "merged")])


def test_unequal_shares(tmp_path):
    """Three ranks divide neither the four heads nor the vocabulary."""
    check(tmp_path, 3, [("kimi_linear", "safetensors")])


def test_the_command_samples_the_same_reply_and_prints_it_once(tmp_path, capsys):
    options = ["--model", str(tiny_models.write(tmp_path, "llama")), "--device", "cpu", "--exact"]
    options += ["--max-tokens", "12", "--temperature", "0.8"]
    assert cli.main(["generate", "Hello", *options, "--seed", "0"]) == 0
    expected = capsys.readouterr().out
    program = """
import sys
from lazygraph import cli, distributed
sys.exit(cli.main([*sys.argv[1:], "--seed", str(distributed.rank())]))
"""
    result = launch(2, "-c", program, "generate", "--tensor-parallel", *options, input="Hello")
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    assert len(expected) > 5 and result.stderr.count("Loading") == 1


def test_a_model_that_cannot_be_split_names_the_dimension(tmp_path):
    options = ["--model", tiny_models.write(tmp_path, "llama"), "--device", "cpu"]
    result = launch(3, "-m", "lazygraph", "generate", "Hello", "--tensor-parallel", *options)
    assert result.returncode == 1
    assert "num_key_value_heads is 2, which cannot be split 3 ways" in result.stderr
