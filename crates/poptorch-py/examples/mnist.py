"""Trains a convolutional net to read digits, as a PopTorch script does.

By default the digits are drawn on the spot, so nothing is downloaded. With `--mnist FOLDER` they are MNIST's.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import poptorch

Digits = Dataset[tuple[torch.Tensor, ...]]

# The strokes of a seven-segment display as (top, bottom, left, right), and those that each digit lights.
STROKES = [(5, 7, 9, 19), (5, 15, 17, 19), (13, 23, 17, 19), (21, 23, 9, 19), (13, 23, 9, 11), (5, 15, 9, 11)]
STROKES += [(13, 15, 9, 19)]
LIT = ["012345", "12", "01346", "01236", "1256", "02356", "023456", "012", "0123456", "012356"]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10))
        self.loss = nn.CrossEntropyLoss()

    def forward(
        self, images: torch.Tensor, labels: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        scores: torch.Tensor = self.head(self.features(images))
        # The loss is part of the model, so that it is compiled with it.
        return scores if labels is None else (scores, self.loss(scores, labels))


def drawn_digits(count: int) -> Digits:
    shapes = torch.zeros(10, 1, 28, 28)
    for digit, lit in enumerate(LIT):
        for top, bottom, left, right in (STROKES[int(stroke)] for stroke in lit):
            shapes[digit, 0, top:bottom, left:right] = 1
    labels, shifts = torch.randint(10, (count,)), torch.randint(-3, 4, (count, 2)).tolist()
    images = torch.stack([shapes[label].roll(shift, (1, 2)) for label, shift in zip(labels, shifts, strict=True)])
    return TensorDataset(images + 0.3 * torch.randn_like(images), labels)


def mnist(folder: str, is_for_training: bool) -> Digits:
    from torchvision.datasets import MNIST

    digits = MNIST(folder, train=is_for_training, download=True)
    return TensorDataset(digits.data.unsqueeze(1) / 255, digits.targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", metavar="FOLDER", help="where torchvision keeps MNIST, or is to download it")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    training = mnist(args.mnist, True) if args.mnist else drawn_digits(3200)
    held_out = mnist(args.mnist, False) if args.mnist else drawn_digits(500)

    model = Classifier()
    # One call makes ten updates, each from a batch of 32.
    options = poptorch.Options().deviceIterations(10)
    loader = poptorch.DataLoader(options, training, batch_size=32, shuffle=True)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), lr=2e-3))
    for epoch in range(1, args.epochs + 1):
        losses = [trainer(images, labels)[1].item() for images, labels in loader]
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    options = poptorch.Options()
    reader = poptorch.inferenceModel(model.eval(), options)
    batches = poptorch.DataLoader(options, held_out, batch_size=100)
    is_right = torch.cat([reader(images).argmax(1) == labels for images, labels in batches])
    print(f"accuracy {is_right.float().mean():.3f}")


if __name__ == "__main__":
    main()
