"""What each rank does under `torchrun`, for `test_ranks.py`. It saves its findings in the folder that it is given."""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import poptorch

BATCH, STEPS = 3, 5


class Classifier(nn.Module):
    def __init__(self, seed=0, width=16, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 4))
        self.layers[0].bias.requires_grad_(False)

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


class Grouped(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(groups, 1))

    def forward(self, x):
        return poptorch.identity_loss(x * self.w, "sum")


def dataset(rows):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(rows, 6, generator=generator), torch.randint(4, (rows,), generator=generator)


def sgd(model, rate=0.1):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=rate, momentum=0.9)


def train(model, settings, ranks):
    rows = STEPS * BATCH * ranks * settings.replication_factor
    loader = poptorch.DataLoader(settings, torch.utils.data.TensorDataset(*dataset(rows)), batch_size=BATCH)
    trainer = poptorch.trainingModel(model, settings, sgd(model))
    losses = [trainer(*batch).reshape(-1) for batch in loader]
    return torch.stack(losses), {name: each.clone() for name, each in model.state_dict().items()}


def refusal(work):
    try:
        work()
    except poptorch.Error as error:
        return str(error)
    return "no error"


def main():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    is_odd_one, batch, Options = rank == ranks - 1, dataset(BATCH), poptorch.Options
    # Only the first rank's weights count.
    found = {"plain": train(Classifier(seed=rank), Options(), ranks)}
    found["dropout"] = train(Classifier(dropout=0.3), Options().replicationFactor(2).randomSeed(5), ranks)

    model = Grouped(2)
    model.w.replicaGrouping(poptorch.CommGroupType.Orthogonal, ranks // 2, poptorch.VariableRetrievalMode.OnePerGroup)
    poptorch.trainingModel(model, Options(), torch.optim.SGD(model.parameters(), lr=1))(torch.tensor([rank + 1.0]))
    found["grouped"] = model.w.flatten().tolist(), poptorch.inferenceModel(model)(torch.ones(1)).item()

    def trainer_of(model, settings=None, rate=0.1):
        return poptorch.trainingModel(model, settings or Options(), sgd(model, rate))

    found["refusals"] = [
        refusal(lambda: trainer_of(Classifier(width=16 + is_odd_one))(*batch)),
        refusal(lambda: trainer_of(Classifier(), rate=0.2 if is_odd_one else 0.1)(*batch)),
        refusal(lambda: trainer_of(Classifier(), Options().randomSeed(int(is_odd_one)))(*batch)),
    ]
    settings = Options().recompileForNewShapes()
    settings.anchorTensor("new", "UpdatedVar___layers.3.bias")
    trainer = trainer_of(Classifier(), settings)
    trainer(*batch)
    if rank == 0:
        trainer.save(Path(sys.argv[1], "saved.poptorch"))
    # One rank compiles again by itself.
    trainer(*dataset(BATCH + is_odd_one))
    loaded = poptorch.load(Path(sys.argv[1], "saved.poptorch"))
    loaded(batch[0] + rank, batch[1])
    found["later"] = trainer.getAnchoredTensor("new"), loaded.getAnchoredTensor("new")

    found["fault"] = refusal(lambda: trainer(batch[0], batch[1] + 10 * is_odd_one))
    trainer(*batch)
    path = Path(sys.argv[1], f"{rank}.pt")
    if is_odd_one:
        torch.save(found, path)
        # With any other status, `torchrun` would end the others before they had noticed.
        os._exit(0)
    torch.save(found | {"death": refusal(lambda: trainer(*batch))}, path)


if __name__ == "__main__":
    main()
