"""Classify an image with ResNet-18: python examples/resnet.py photo.jpg"""

import argparse
import json
from pathlib import Path

import numpy as np

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import max_pool2d, relu, softmax

REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        inner = relu(self.bn1(self.conv1(x)))
        return relu(self.bn2(self.conv2(inner)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self):
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = max_pool2d(relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def read_image(path):
    """Upright, in colour, and cropped to the middle 95% of its shorter side, as in training."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I;16"):  # which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = ImageOps.fit(image.convert("RGB"), (236, 236)).crop((6, 6, 230, 230))
    pixels = (np.asarray(image) / 255 - MEAN) / DEVIATION
    return lg.asarray(pixels.transpose(2, 0, 1)[None], lg.float32)


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    try:
        image = read_image(parser.parse_args().image)
    except OSError as error:
        parser.error(str(error))
    model = ResNet18()
    model.load_state_dict(lg.load(hf_hub_download(REPOSITORY, "model.safetensors")))
    # timm's repository does not name the ImageNet classes, and this one does.
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    labels = json.loads(config.read_bytes())["id2label"]

    chances, classes = lg.top_k(softmax(model.eval()(image)[0]), 5)
    for chance, number in zip(chances.tolist(), classes.tolist()):
        print(f"{chance:6.1%}  {labels[str(number)]}")


if __name__ == "__main__":
    main()
