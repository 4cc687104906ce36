"""The models that `vs_pytorch.py` times, with random weights."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

CLASSES = 10


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, CLASSES),
    )  # fmt: skip


def vision(name: str) -> nn.Module:
    from torchvision.models import get_model

    model: nn.Module = get_model(name, num_classes=CLASSES)
    return model


class MiniLm(nn.Module):
    """BERT with six layers of width 384, and no dropout, so that results can be compared."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        settings = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, "num_labels": CLASSES}
        settings |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.AutoConfig.for_model("bert", **settings)
        self.bert = transformers.AutoModelForSequenceClassification.from_config(config)  # type: ignore[no-untyped-call]

    def forward(self, ids: Tensor) -> Tensor:
        scores: Tensor = self.bert(ids).logits
        return scores


@dataclass(frozen=True)
class Workload:
    """A classifier, the shape of its batch, and for training its optimizer."""

    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    optimizer: str | None = None

    def build(self) -> tuple[nn.Module, Tensor, Tensor | None]:
        """The model, a batch, and for training its labels."""
        torch.manual_seed(0)
        model = self.model()
        x = torch.randint(30000, self.shape) if isinstance(model, MiniLm) else torch.randn(self.shape)
        if self.optimizer is not None:
            return model.train(), x, torch.randint(CLASSES, self.shape[:1])
        # With the batch norms' first statistics, a deep net's signal would die out.
        torch.optim.swa_utils.update_bn([x], model)
        return model.eval(), x, None

    def torch_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
        return torch.optim.AdamW(model.parameters(), lr=0.001, fused=True)


WORKLOADS = {
    "train-mlp-small": Workload(lambda: mlp(784, 128, CLASSES), (32, 784), "sgd"),
    "train-mlp": Workload(lambda: mlp(784, 1024, 1024, CLASSES), (128, 784), "adamw"),
    "train-cnn": Workload(cnn, (64, 1, 28, 28), "sgd"),
    "train-resnet18": Workload(lambda: vision("resnet18"), (16, 3, 128, 128), "sgd"),
    "train-minilm": Workload(MiniLm, (16, 64), "adamw"),
    "infer-resnet18": Workload(lambda: vision("resnet18"), (1, 3, 224, 224)),
    "infer-resnet50": Workload(lambda: vision("resnet50"), (1, 3, 224, 224)),
    "infer-mobilenet": Workload(lambda: vision("mobilenet_v2"), (1, 3, 224, 224)),
    "infer-minilm": Workload(MiniLm, (1, 128)),
}
