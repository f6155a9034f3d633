"""The PyTorch originals of the models that `models.py` times, with the same state-dict keys."""

import torch
from torch import nn
from torch.nn import functional


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return inner.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, (old, new) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            blocks = ResidualBlock(old, new, new // old), ResidualBlock(new, new, 1)
            setattr(self, f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class MiniLM(nn.Module):
    """transformers' BERT, with the pooling of sentence-transformers."""

    def __init__(self, layers=6, vocabulary=30522):
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            vocab_size=vocabulary,
            hidden_size=384,
            num_hidden_layers=layers,
            num_attention_heads=12,
            intermediate_size=1536,
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, tokens, lengths):
        mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        hidden = self.bert(tokens, attention_mask=mask).last_hidden_state
        return functional.normalize((hidden * mask[..., None]).sum(1) / lengths[:, None])


class DeltaBlock(nn.Module):
    def __init__(self, width, heads=4):
        from transformers.models.qwen3_5 import Qwen3_5TextConfig, modeling_qwen3_5

        super().__init__()
        config = Qwen3_5TextConfig(
            hidden_size=width,
            linear_num_key_heads=heads,
            linear_num_value_heads=heads,
            linear_key_head_dim=width // heads,
            linear_value_head_dim=width // heads,
        )
        self.mixer = modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0)
        self.mixer_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        x = x + self.mixer(self.mixer_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class DeltaModel(nn.Module):
    def __init__(self, width=128, layers=2):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(DeltaBlock(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))
