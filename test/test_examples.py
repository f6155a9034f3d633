"""The examples. Models meet their PyTorch originals, with small random weights."""

import json
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import lazygraph as lg

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / folder) for folder in ("examples", "benchmarks")]
import minilm  # noqa: E402
import resnet  # noqa: E402
import torch_models  # noqa: E402
import train_delta  # noqa: E402

random = np.random.default_rng(0)


def state_of(peer):
    torch.manual_seed(0)
    for name, tensor in peer.state_dict().items():
        if tensor.ndim == 1:  # norms start as constants, which would hide a mix-up
            tensor.copy_(torch.rand_like(tensor) / 2 + 0.5 * ("weight" in name or "var" in name))
    return {key: value.numpy() for key, value in peer.state_dict().items()}


def assert_agree(model, peer, *inputs):
    expected = peer.eval()(*map(torch.tensor, inputs)).detach()
    np.testing.assert_allclose(model.eval()(*map(lg.asarray, inputs)).numpy(), expected, atol=1e-4)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example as a command, and gives its lines. What it downloads is in `tmp_path`."""
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, name: str(tmp_path / name))

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.__name__, *map(str, arguments)])
        example.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_a_batch_equals_its_rows_decoded_alone(device, capsys):
    runpy.run_path(str(ROOT / "examples" / "batched_decode.py"), run_name="__main__")
    assert "match eight single runs" in capsys.readouterr().out


def test_packed_states_are_ordered_by_an_edge(capsys):
    runpy.run_path(str(ROOT / "examples" / "packed_state.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "WAR" in printed and "in every order that was tried" in printed


def test_the_ordering_property_holds_and_can_fail(monkeypatch):
    example = runpy.run_path(str(ROOT / "examples" / "ordering_property.py"), run_name="__main__")
    monkeypatch.setattr(example["Ring"], "replace", lambda self, at, value: value * 0 + 1)
    with pytest.raises(AssertionError):
        example["test_each_push_sees_the_values_before_it"].hypothesis.inner_test([(5, False)])


def test_resnet():
    model, peer = resnet.ResNet18(), torch_models.ResNet18()
    model.load_state_dict(state_of(peer), assign=True)
    assert_agree(model, peer, random.standard_normal((1, 3, 40, 33), np.float32))


def test_resnet_names_the_likeliest_classes(run, tmp_path, monkeypatch):
    peer, image = torch_models.ResNet18(), random.standard_normal((1, 3, 40, 33), np.float32)
    lg.save(state_of(peer), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(range(1000)))}))
    monkeypatch.setattr(resnet, "read_image", lambda path: lg.asarray(image))
    expected = peer.eval()(torch.tensor(image))[0].topk(5).indices.tolist()
    assert [int(line.split()[1]) for line in run(resnet, "photo.jpg")] == expected


def test_an_image_reads_alike_however_it_was_saved(tmp_path):
    image_module = pytest.importorskip("PIL.Image")
    grey = random.integers(0, 256, (236, 300), np.uint8)
    turned = image_module.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    image_module.fromarray(grey).convert("RGBA").save(tmp_path / "plain.png")
    image_module.fromarray(grey * np.uint16(257)).save(tmp_path / "deep.png")
    image_module.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=turned)
    expected = (grey[6:230, 38:262] / 255 - resnet.MEAN[1]) / resnet.DEVIATION[1]
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(resnet.read_image(path).numpy()[0, 1], expected, atol=1e-6)


def test_minilm():
    pytest.importorskip("transformers")
    model, peer = minilm.MiniLM(1, 50), torch_models.MiniLM(1, 50)
    model.load_state_dict(minilm.from_bert(state_of(peer.bert)))
    assert_agree(model, peer, random.integers(0, 50, (2, 7)), np.array([7, 3]))


def test_minilm_compares_sentences(run, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    tokenizers, peer = pytest.importorskip("tokenizers"), torch_models.MiniLM(1, 50)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    lg.save(state_of(peer.bert), tmp_path / "model.safetensors")
    monkeypatch.setattr(minilm, "MiniLM", partial(minilm.MiniLM, 1, 50))
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6, 7], [9, 8, 7, 0, 0, 0, 0]])
    vectors = peer.eval()(tokens, torch.tensor([7, 3])).detach()
    shown = [line.split()[:2] for line in run(minilm, "1 2 3 4 5 6 7", "9 8 7")]
    np.testing.assert_allclose(np.array(shown, float), vectors @ vectors.T, atol=0.0051)


def test_the_delta_model_learns_a_text_and_resumes(run, tmp_path, monkeypatch):
    small = {"BATCH": 2, "TIME": 9, "LanguageModel": partial(train_delta.LanguageModel, 32, 1)}
    for name, value in small.items():
        monkeypatch.setattr(train_delta, name, value)
    (text := tmp_path / "text").write_text("one two " * 20)
    for steps in (600, 0):  # the second run only loads what the first learnt
        lines = run(train_delta, text, "--steps", steps, "--checkpoint", tmp_path / "saved")
        assert "\n".join(lines).count("one two") > 25


def test_the_delta_model_has_the_gradients_of_transformers():
    pytest.importorskip("transformers.models.qwen3_5")
    model, peer = train_delta.LanguageModel(32, 1), torch_models.DeltaModel(32, 1)
    model.load_state_dict(state_of(peer))
    rows = torch.tensor(random.integers(0, 256, (2, 10)))
    expected = torch.nn.functional.cross_entropy(peer.eval()(rows[:, :-1]).mT, rows[:, 1:])
    expected.backward()
    loss, grads = lg.jit(lg.value_and_grad(train_delta.loss_of))(model.eval(), rows.numpy())
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    for key, parameter in peer.named_parameters():
        np.testing.assert_allclose(grads[key].numpy(), parameter.grad, 1e-3, 1e-6, err_msg=key)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait\n".encode(encoding))
    assert train_delta.read_text(tmp_path / "text") == "café\nau lait\n".encode()
