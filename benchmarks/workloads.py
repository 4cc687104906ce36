"""What the benchmarks run: a model, a batch, and for training an optimizer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from models import Gpt, Lstm, bert, cnn, llama, mlp, vision
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    """A classifier and the shape of its batch, which holds tokens if there is a vocabulary."""

    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    optimizer: str | None = None
    vocabulary: int | None = None
    sgd_rate: float = 0.01

    def build(self) -> tuple[nn.Module, list[Tensor], Tensor | None]:
        """The model, four batches so that no step repeats the one before, and for training their labels."""
        torch.manual_seed(0)
        model = self.model()
        x = torch.randint(self.vocabulary, self.shape) if self.vocabulary else torch.randn(self.shape)
        batches = [x.roll(shift, -1) for shift in range(4)]
        if self.optimizer is None:
            # With the batch norms' first statistics, a deep net's signal would die out.
            torch.optim.swa_utils.update_bn([x], model)
            return model.eval(), batches, None
        with torch.no_grad():
            rows, classes = model.eval()(x).shape
        return model.train(), batches, torch.randint(classes, (rows,))

    def torch_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), lr=self.sgd_rate, momentum=0.9, fused=True)
        return torch.optim.AdamW(model.parameters(), lr=0.001, fused=True)


IMAGE = (1, 3, 224, 224)
WORDS = 30522

MAIN = {
    "train-mlp-small": Workload("Perceptron 784-128-10", lambda: mlp(784, 128, 10), (32, 784), "sgd"),
    "train-mlp": Workload("Perceptron 784-1024-1024-10", lambda: mlp(784, 1024, 1024, 10), (128, 784), "adamw"),
    "train-cnn": Workload("Two convolutions", lambda: cnn(1, 32, 64, side=28, hidden=128), (64, 1, 28, 28), "sgd"),
    "train-resnet18": Workload("ResNet-18", lambda: vision("resnet18", 10), (16, 3, 128, 128), "sgd"),
    "train-gpt": Workload("GPT, 4 layers of 256", lambda: Gpt(256, 128, 256, 4, 4), (8, 128), "adamw", 256),
    "train-minilm": Workload("BERT, 6 layers of 384", lambda: bert(384, 6), (16, 64), "adamw", WORDS),
    "infer-resnet18": Workload("ResNet-18", lambda: vision("resnet18"), IMAGE),
    "infer-resnet50": Workload("ResNet-50", lambda: vision("resnet50"), IMAGE),
    "infer-mobilenet": Workload("MobileNetV2", lambda: vision("mobilenet_v2"), IMAGE),
    "infer-minilm": Workload("BERT, 6 layers of 384", lambda: bert(384, 6), (1, 128), None, WORDS),
    "infer-bert": Workload("BERT-base", lambda: bert(768, 12), (1, 128), None, WORDS),
    "infer-vit": Workload("ViT-B/16", lambda: vision("vit_b_16"), IMAGE),
}

OTHER = {
    "train-odd-mlp": Workload("Perceptron 301-777-333-7", lambda: mlp(301, 777, 333, 7), (100, 301), "adamw"),
    "train-odd-cnn": Workload(
        "Three convolutions", lambda: cnn(3, 24, 50, 100, side=36, hidden=90), (30, 3, 36, 36), "sgd"
    ),
    # At the usual rate, rounding alone moves its third loss by 2%.
    "train-mobilenet": Workload("MobileNetV2", lambda: vision("mobilenet_v2", 10), (12, 3, 96, 96), "sgd", None, 1e-5),
    "train-long-gpt": Workload("GPT, 3 layers of 200", lambda: Gpt(1000, 500, 200, 3, 5), (2, 500), "adamw", 1000),
    "train-llama": Workload("Llama, 3 layers of 288", lambda: llama(288, 3, 6, 4000), (6, 100), "adamw", 4000),
    "train-lstm": Workload("LSTM, 2 layers of 256", lambda: Lstm(100, 256, 2), (16, 40, 100), "adamw"),
    "infer-odd-mlp": Workload("Perceptron 301-777-333-7", lambda: mlp(301, 777, 333, 7), (5, 301)),
    "infer-resnet34": Workload("ResNet-34", lambda: vision("resnet34"), (3, 3, 150, 150)),
    "infer-efficientnet": Workload("EfficientNet-B0", lambda: vision("efficientnet_b0"), IMAGE),
    "infer-squeezenet": Workload("SqueezeNet 1.1", lambda: vision("squeezenet1_1"), IMAGE),
    "infer-convnext": Workload("ConvNeXt-T", lambda: vision("convnext_tiny"), IMAGE),
    "infer-odd-bert": Workload("BERT, 4 layers of 312", lambda: bert(312, 4), (5, 77), None, WORDS),
    "infer-llama": Workload("Llama, 6 layers of 576", lambda: llama(576, 6, 6, 4000), (1, 300), None, 4000),
}

NARROW = {
    "infer-mobilenet3": Workload("MobileNetV3-L", lambda: vision("mobilenet_v3_large"), IMAGE),
    "infer-shufflenet": Workload("ShuffleNetV2", lambda: vision("shufflenet_v2_x1_0"), IMAGE),
    "infer-regnet": Workload("RegNetY-400MF", lambda: vision("regnet_y_400mf"), IMAGE),
}

WORKLOADS = MAIN | OTHER | NARROW
TRAINING = [name for name, work in WORKLOADS.items() if work.optimizer]
MAIN_TRAINING = [name for name in TRAINING if name in MAIN]
