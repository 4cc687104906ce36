"""The benchmarks' models, with random weights and no dropout, so that results can be compared."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn(*channels: int, side: int, hidden: int) -> nn.Module:
    """Convolutions that each halve a square image, then two linear layers for ten classes."""
    model = nn.Sequential()
    for before, after in itertools.pairwise(channels):
        model += nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        side //= 2
    return model.append(nn.Flatten()).append(mlp(channels[-1] * side * side, hidden, 10))


def vision(name: str, classes: int = 1000) -> nn.Module:
    from torchvision.models import get_model

    model: nn.Module = get_model(name, num_classes=classes)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        # A head that starts at zero would hide every error before it.
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            nn.init.normal_(layer.weight, std=0.02)
    return model


class Transformer(nn.Module):
    """One of Hugging Face's architectures, with a head of two classes."""

    def __init__(self, kind: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **settings)
        self.body = transformers.AutoModelForSequenceClassification.from_config(config)  # type: ignore[no-untyped-call]

    def forward(self, ids: Tensor) -> Tensor:
        scores: Tensor = self.body(ids).logits
        return scores


def bert(width: int, layers: int, heads: int = 12) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return Transformer(
        "bert", num_attention_heads=heads, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes
    )


def llama(width: int, layers: int, heads: int, vocabulary: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "vocab_size": vocabulary}
    return Transformer("llama", pad_token_id=0, use_cache=False, **sizes)


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project, self.merge = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        merged: Tensor = self.merge(attended.transpose(1, 2).flatten(2))
        return merged


class Gpt(nn.Module):
    """A decoder with norms before its branches. It gives one row of scores for each token."""

    def __init__(self, vocabulary: int, length: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(torch.empty(length, width).normal_(std=0.02))
        self.branches = nn.ModuleList()
        for _ in range(layers):
            feed_forward = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.branches.append(nn.Sequential(nn.LayerNorm(width), CausalAttention(width, heads)))
            self.branches.append(nn.Sequential(nn.LayerNorm(width), *feed_forward))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary), nn.Flatten(0, 1))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.position
        for branch in self.branches:
            x = x + branch(x)
        scores: Tensor = self.head(x)
        return scores


class Lstm(nn.Module):
    """Ten classes from the last time step."""

    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(features, width, layers, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.head(self.lstm(x)[0][:, -1])
        return scores


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), labels)
