"""`poptorch train` beside PyTorch, with the trained file scored by ONNX Runtime."""

import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as rates

SGD = (
    "--optimizer sgd --lr 0.05 --momentum 0.9 --weight-decay 0.01",
    lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9, weight_decay=0.01),
)
ADAMW = ("", torch.optim.AdamW)


def mlp(*ending, outputs=5):
    return nn.Sequential(nn.Linear(20, 33), nn.ReLU(), nn.Linear(33, outputs), *ending)


def cnn(norm=nn.Identity):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), norm(8), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(16 * 3 * 3, 32), nn.ReLU(), nn.Linear(32, 5),
    )  # fmt: skip


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run_onnx(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0]


def train_in_torch(model, x, y, loss_of, make_optimizer, batch, epochs):
    optimizer, losses = make_optimizer([weight for weight in model.parameters() if weight.requires_grad]), []
    for _ in range(epochs):
        for rows, labels in zip(x.split(batch), y.split(batch), strict=True):
            optimizer.zero_grad()
            loss = loss_of(model(rows), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


@pytest.fixture
def train(poptorch, tmp_path):
    """Trains model.onnx on the rows in their order, into trained.onnx and log.jsonl."""

    def run(x, y, flags, status=0):
        np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
        files = "--input data.npz --labels y --save trained.onnx --log log.jsonl"
        return poptorch(*f"train model.onnx {files} {flags}".split(), status=status)

    return run


@pytest.fixture
def compare(train, logged_losses, tmp_path):
    """Checks every loss, and the trained model's outputs, against PyTorch's."""

    def check(model, x, y, *, loss_of=F.cross_entropy, optimizer=SGD, flags="", batch=16, epochs=2):
        done = train(x, y, f"--no-shuffle --batch-size {batch} --epochs {epochs} {optimizer[0]} {flags}")
        model = copy.deepcopy(model)
        expected = train_in_torch(model, x, y, loss_of, optimizer[1], batch, epochs)
        np.testing.assert_allclose(logged_losses(), expected, rtol=2e-4)
        onnx.checker.check_model(tmp_path / "trained.onnx", full_check=True)
        outputs = model.eval()(x[:batch]).detach()
        np.testing.assert_allclose(run_onnx(tmp_path / "trained.onnx", x[:batch]), outputs, rtol=2e-3, atol=2e-4)
        return done

    return check


@pytest.mark.parametrize("batch", ["open", "fixed"])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (20,)), (cnn, (1, 12, 12))], ids=["mlp", "cnn"])
def test_both_optimizers_follow_pytorch_through_a_short_last_batch(export, compare, build, shape, batch):
    model, x, y = build(), torch.randn(39, *shape), torch.randint(5, (39,))
    export(model, x[:16], batch=batch)
    for optimizer in SGD, ADAMW:
        compare(model, x, y, optimizer=optimizer)


def scheduled(optimizer, make_schedule):
    schedule = make_schedule(optimizer)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    return optimizer


def clipped(optimizer, norm):
    weights = optimizer.param_groups[0]["params"]
    optimizer.register_step_pre_hook(lambda *_: (nn.utils.clip_grad_norm_(weights, norm), None)[1])
    return optimizer


def warm_cosine(optimizer):
    parts = [rates.LinearLR(optimizer, 1 / 2, total_iters=1), rates.CosineAnnealingLR(optimizer, 4, eta_min=0.01)]
    return rates.SequentialLR(optimizer, parts, milestones=[2])


OPTIMIZERS = {
    "--optimizer adam": optim.Adam,
    "--optimizer rmsprop": optim.RMSprop,
    "--optimizer adam --lr 0.01 --betas 0.5,0.9 --eps 0.01 --weight-decay 0.1 --loss-scaling 64":
        lambda w: optim.Adam(w, 0.01, (0.5, 0.9), 0.01, 0.1),
    "--optimizer rmsprop --lr 0.001 --alpha 0.9 --eps 0.001 --momentum 0.5 --centered":
        lambda w: optim.RMSprop(w, 0.001, 0.9, 0.001, momentum=0.5, centered=True),
    "--optimizer sgd --lr 0.1 --momentum 0.9 --nesterov --max-grad-norm 0.3":
        lambda w: clipped(optim.SGD(w, 0.1, 0.9, nesterov=True), 0.3),
    "--optimizer sgd --lr 0.1 --momentum 0.9 --dampening 0.5 --schedule cosine --warmup 2 --min-lr 0.01":
        lambda w: scheduled(optim.SGD(w, 0.1, 0.9, 0.5), warm_cosine),
    "--lr 0.01 --schedule linear": lambda w: scheduled(optim.AdamW(w, 0.01), lambda o: rates.LinearLR(o, 1, 0, 6)),
    "--lr 0.01 --schedule step --step-size 2": lambda w: scheduled(optim.AdamW(w, 0.01), lambda o: rates.StepLR(o, 2)),
}  # fmt: skip


def test_optimizer_and_schedule_flags_mean_what_they_do_in_pytorch(export, compare):
    model, x, y = mlp(), torch.randn(39, 20), torch.randint(5, (39,))
    export(model, x[:16])
    for optimizer in OPTIMIZERS.items():
        compare(model, x, y, optimizer=optimizer)


@pytest.mark.parametrize("batch", ["open", "fixed"])
def test_accumulated_batches_equal_larger_ones(export, train, logged_losses, batch):
    # The second group has a batch without labels and one that lacks a label, and the third has 4 + 3 rows.
    model, x, y = mlp(), torch.randn(39, 20), torch.randint(5, (39,)).index_fill(0, torch.arange(20, 25), -100)
    export(model, x[:4], batch=batch)
    train(x, y, f"--no-shuffle --batch-size 4 --accumulate 4 --epochs 3 {SGD[0]}")
    np.testing.assert_allclose(logged_losses(), train_in_torch(model, x, y, F.cross_entropy, SGD[1], 16, 3), rtol=1e-5)


@pytest.mark.parametrize("batch", ["open", "fixed"])
def test_a_batch_norm_sees_only_the_rows_of_a_short_batch(export, compare, batch):
    model, x, y = cnn(nn.BatchNorm2d), torch.randn(37, 1, 12, 12), torch.randint(5, (37,))
    export(model, x[:16], batch=batch)
    compare(model, x, y)


def test_a_model_exported_for_one_row_trains_in_larger_batches(export, compare, poptorch, tmp_path):
    model, x, y = cnn(), torch.randn(9, 1, 12, 12), torch.randint(5, (9,))
    export(model, x[:1], batch="fixed")
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    flags = f"--input data.npz --labels y --save trained.onnx --no-shuffle --batch-size 4 {SGD[0]}"
    poptorch("train", "model.onnx", *flags.split())
    train_in_torch(model, x, y, F.cross_entropy, SGD[1], batch=4, epochs=1)
    np.testing.assert_allclose(run_onnx(tmp_path / "trained.onnx", x[:1]), model(x[:1]).detach(), atol=1e-5)


def test_a_batch_size_hidden_in_a_constant_is_refused(export, train, tmp_path):
    x, y = torch.randn(20, 20), torch.randint(5, (20,))
    export(mlp(Apply(lambda h: h - h.sum(0) / h.shape[0])), x[:16], batch="fixed")
    assert "open batch dimension" in train(x, y, "", status=1).stderr
    assert not (tmp_path / "trained.onnx").exists()
    train(x[:16], y[:16], "")


def classes():
    return torch.randint(5, (39,))


def flags_of_two():
    return torch.randint(2, (39,))


def flat(loss):
    return lambda output, labels: loss(output.flatten(), labels.flatten().float())


LOSSES = {
    "labels in a column of bytes": (
        mlp, lambda: classes()[:, None].to(torch.uint8), "", lambda z, y: F.cross_entropy(z, y[:, 0].long())
    ),
    "whole floats are classes": (mlp, lambda: classes().double(), "", lambda z, y: F.cross_entropy(z, y.long())),
    "ignored labels": (mlp, lambda: classes().index_fill(0, torch.tensor([3, 20]), -100), "", F.cross_entropy),
    "after softmax": (lambda: mlp(nn.Softmax(-1)), classes, "", lambda p, y: F.nll_loss(p.log(), y)),
    "after log-softmax": (lambda: mlp(nn.LogSoftmax(1)), classes, "", F.nll_loss),
    "nll": (lambda: mlp(nn.LogSoftmax(1)), classes, "--loss nll", F.nll_loss),
    "a class for each position": (
        lambda: mlp(nn.Unflatten(1, (5, 3)), outputs=15), lambda: torch.randint(5, (39, 3)), "", F.cross_entropy
    ),
    "bce of logits": (lambda: mlp(outputs=1), flags_of_two, "--loss bce", flat(F.binary_cross_entropy_with_logits)),
    "bce after sigmoid": (
        lambda: mlp(nn.Sigmoid(), nn.Flatten(0), outputs=1), flags_of_two, "--loss bce", flat(F.binary_cross_entropy)
    ),
    "mse does not broadcast": (lambda: mlp(outputs=1), lambda: torch.randn(39), "", flat(F.mse_loss)),
    "l1": (mlp, lambda: torch.randn(39, 5), "--loss l1", F.l1_loss),
}  # fmt: skip


@pytest.mark.parametrize("case", LOSSES)
def test_each_loss_follows_pytorch(export, compare, case):
    build, make_labels, flags, loss_of = LOSSES[case]
    model, x = build(), torch.randn(39, 20)
    export(model, x[:16])
    compare(model, x, make_labels(), loss_of=loss_of, flags=flags)


def test_a_model_may_compute_its_own_loss(export, train, logged_losses):
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def forward(self, x, target):
            prediction = self.model(x)
            return prediction, torch.tanh(prediction - target).pow(2).sum(1)

    model, x, y = WithLoss(), torch.randn(39, 20), torch.randn(39, 5)
    export(model, (x[:16], y[:16]), inputs=["x", "target"], outputs=["prediction", "cost"])
    train(x, y, f"--loss output:cost --no-shuffle --batch-size 16 --epochs 2 {SGD[0]}")
    expected = train_in_torch(model.model, x, y, lambda z, y: torch.tanh(z - y).pow(2).sum(1).mean(), SGD[1], 16, 2)
    np.testing.assert_allclose(logged_losses(), expected, rtol=2e-4)


def test_frozen_weights_stay_as_they_are(export, compare):
    model, x = mlp(), torch.randn(39, 20)
    export(model, x[:16])
    model[0].requires_grad_(False)
    compare(model, x, classes(), flags="--freeze 0.*")


def test_validation_scores_the_held_back_rows(export, train, tmp_path):
    # With every row the same, the held-back score does not depend on which rows were chosen.
    model, x, y = mlp(), torch.randn(1, 20).repeat(50, 1), torch.full((50,), 3)
    export(model, x[:16])
    report = json.loads(train(x, y, "--validate 0.4 --batch-size 16 --epochs 2 --lr 0.01 --json").stdout)
    logits = torch.from_numpy(run_onnx(tmp_path / "trained.onnx", x))
    assert report["steps"] == 4
    assert report["validation_loss"] == pytest.approx(F.cross_entropy(logits, y).item(), rel=1e-4)
    assert report["validation_accuracy"] == (logits.argmax(1) == y).float().mean().item()


def test_the_trained_file_depends_on_the_seed_but_not_on_the_threads(export, train, tmp_path):
    model, x, y = cnn(), torch.randn(300, 1, 12, 12), torch.randint(5, (300,))
    export(model, x[:16])

    def trained(flags):
        train(x, y, f"--batch-size 128 {flags}")
        return [path.read_bytes() for path in sorted(tmp_path.glob("trained.onnx*"))]

    first = trained("--threads 1")
    assert trained("--threads 2") == first
    assert trained("--threads 3") == first
    assert trained("--threads 1 --seed 1") != first
