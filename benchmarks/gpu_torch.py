"""PyTorch's float and QAT steps for the same two architectures."""

from collections.abc import Callable

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Sequential):
    """PyTorch fuses only a plain ReLU, so that stands in for ReLU6."""

    def __init__(self, inputs, outputs, size=1, stride=1, groups=1, relu=True):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), *[nn.ReLU()] * relu)


class Residual(nn.Module):
    def __init__(self, body, shortcut, relu):
        super().__init__()
        self.body, self.shortcut, self.relu, self.sum = body, shortcut, relu, FloatFunctional()

    def forward(self, x):
        return (self.sum.add_relu if self.relu else self.sum.add)(self.body(x), self.shortcut(x))


def mobilenet_v2() -> tuple[list[nn.Module], int]:
    layers, width = [Block(3, 32, 3, 2)], 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for outputs, count, first_stride in stages:
        for stride in (first_stride, *[1] * (count - 1)):
            wide = width if outputs == 16 else 6 * width
            parts = [Block(width, wide)] * (wide != width) + [Block(wide, wide, 3, stride, wide)]
            body = nn.Sequential(*parts, Block(wide, outputs, relu=False))
            layers.append(Residual(body, nn.Identity(), False) if width == outputs else body)
            width = outputs
    return [*layers, Block(width, 1280)], 1280


def resnet50() -> tuple[list[nn.Module], int]:
    layers, width = [Block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            narrow, stride = 64 * 2**stage, 2 if stage and not block else 1
            # As in Keras, the first 1x1 convolution has the stride.
            parts = Block(width, narrow, 1, stride), Block(narrow, narrow, 3)
            body = nn.Sequential(*parts, Block(narrow, 4 * narrow, relu=False))
            shortcut = nn.Identity() if block else Block(width, 4 * narrow, 1, stride, relu=False)
            layers.append(Residual(body, shortcut, True))
            width = 4 * narrow
    return layers, width


BODIES = {"MobileNetV2": mobilenet_v2, "ResNet50": resnet50}


def _step(name: str, batch: int, size: int, quantized: bool) -> Callable[[], float]:
    layers, width = BODIES[name]()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)
    model = nn.Sequential(quantization.QuantStub(), *layers, *head, quantization.DeQuantStub())
    if quantized:
        for block in [module for module in model.modules() if isinstance(module, Block)]:
            quantization.fuse_modules_qat(block, list(map(str, range(len(block)))), inplace=True)
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(model, inplace=True)
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    images = torch.randn(batch, 3, size, size).to(DEVICE, memory_format=torch.channels_last)
    labels = torch.zeros(batch, dtype=torch.long, device=DEVICE)

    def step() -> float:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        return loss.item()

    return step


def steps(name: str, batch: int, size: int) -> dict[str, Callable[[], float]]:
    torch.backends.cudnn.benchmark = True
    kinds = {"PyTorch float32": False, "PyTorch QAT": True} if name in BODIES else {}
    return {label: _step(name, batch, size, quantized) for label, quantized in kinds.items()}


def added_memory(step: Callable[[], float]) -> float:
    """Also warms the step up. PyTorch counts bytes only on a GPU."""
    step()
    if DEVICE == "cpu":
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
