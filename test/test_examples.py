"""The example models against their PyTorch originals, with small random weights."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lazygraph as lg

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "benchmarks")]
import minilm
import resnet
import torch_models
import train_delta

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


def test_resnet():
    model, peer = resnet.ResNet18(), torch_models.ResNet18()
    model.load_state_dict(state_of(peer), assign=True)
    assert_agree(model, peer, random.standard_normal((1, 3, 40, 33), np.float32))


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
