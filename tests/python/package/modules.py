"""Small modules, and eager PyTorch's way to train them, for the executor's tests."""

import copy

import torch
from torch import nn
from torch.nn import functional as F


class Lambda(nn.Module):
    """A module whose forward is `function(self, ...)`, with the given layers, parameters and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Regression(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*(layers or [nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)]))

    def forward(self, x, target=None):
        y = self.net(x)
        return y if target is None else (y, F.mse_loss(y, target))


def batch(rows=4):
    return torch.randn(rows, 3), torch.randn(rows, 2)


def with_twin(model):
    return model, copy.deepcopy(model)


def train_eagerly(model, *inputs, optimizer=None, micro_batches=1):
    """One update from the mean gradient of the micro-batches. It returns the last one's results."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.zero_grad()
    for chunk in zip(*(x.chunk(micro_batches) for x in inputs), strict=True):
        results = model(*chunk)
        ((results[-1] if isinstance(results, tuple) else results).sum() / micro_batches).backward()
    optimizer.step()
    return results


def assert_same_state(model, expected, **tolerances):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerances)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
