"""`poptorch.optim` and `torch.optim` on the device, against torch's own steps and against plain loops."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import poptorch
from poptorch import optim

X, Y = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(1))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(2)
        self.weight = torch.nn.Parameter(torch.randn(3, 3, generator=generator))
        self.bias = torch.nn.Parameter(torch.randn(3, generator=generator))

    def forward(self, x, y):
        error = x @ self.weight + self.bias - y
        return poptorch.identity_loss(error * error, "mean")


class Run:
    """A model and its optimizer. The bias is in a second group if that has settings."""

    def __init__(self, kind, second=None, **settings):
        self.model = Model()
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], **(second or {})}]
        self.optimizer = kind(groups if second else self.model.parameters(), **settings)
        self.executor = None

    def on_host(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(X, Y).backward()
            self.optimizer.step()
        return self

    def on_device(self, steps, options=None):
        if self.executor is None:
            self.executor = poptorch.trainingModel(self.model, options, self.optimizer)
        for _ in range(steps):
            self.executor(X, Y)
        return self

    def assert_like(self, other, exactly=False):
        tolerances = {"rtol": 0, "atol": 0} if exactly else {}
        torch.testing.assert_close(self.model.state_dict(), other.model.state_dict(), **tolerances)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


SHARED = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "second": {"lr": 0.02, "momentum": 0}}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "second": {"nesterov": False, "maximize": True}}),
    ("Adam", {}),
    ("Adam", {"lr": torch.tensor(0.05), "weight_decay": 0.3, "maximize": True, "second": {"betas": (0.5, 0.9)}}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.3, "decoupled_weight_decay": True, "foreach": True}),
    ("AdamW", {"lr": 0.05, "second": {"weight_decay": 0.0, "eps": 0.1}}),
    ("AdamW", {"weight_decay": 0.5, "second": {"lr": 0.0}}),
    ("RMSprop", {"maximize": True, "weight_decay": 0.2}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9, "second": {"momentum": 0.0, "eps": 0.01}}),
]


@pytest.mark.parametrize(("name", "settings"), SHARED)
def test_steps_are_torchs(name, settings):
    expected = Run(getattr(torch.optim, name), **settings).on_host(5)
    assert issubclass(getattr(optim, name), getattr(torch.optim, name))
    Run(getattr(optim, name), **settings).on_host(5).assert_like(expected)
    Run(getattr(optim, name), **settings).on_device(5).assert_like(expected)
    Run(getattr(torch.optim, name), **settings).on_device(5).assert_like(expected)


def test_amsgrad_steps_on_the_host():
    settings = {"lr": 0.3, "betas": (0.5, 0.5), "amsgrad": True}
    Run(optim.Adam, **settings).on_host(8).assert_like(Run(torch.optim.Adam, **settings).on_host(8))


def lamb(bias_correction=True, max_weight_norm=65500.0):
    def rule(w, g, state, step):
        state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
        m, v = (state["m"] / (1 - 0.9**step), state["v"] / (1 - 0.999**step)) if bias_correction else state.values()
        u = m / (v.sqrt() + 1e-8) + 0.01 * w
        return w - 0.1 * u * min(w.norm(), max_weight_norm) / u.norm()

    return rule


def uncorrected_adamw(w, g, state, _):
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
    return w - 0.1 * (state["m"] / (state["v"].sqrt() + 1e-8) + 0.01 * w)


def tensorflow_rmsprop(w, g, state, _):
    state["s"] = 0.99 * state.get("s", 1) + 0.01 * g * g
    state["v"] = 0.5 * state.get("v", 0) + 0.1 * g / (state["s"] + 0.1).sqrt()
    return w - state["v"]


def damped_sgd(w, g, state, step):
    state["v"] = g + 0.1 * w if step == 1 else 0.9 * state["v"] + 0.75 * (g + 0.1 * w)
    return w - 0.1 * state["v"]


COMBINED = {"use_combined_accum": True, "momentum": 0.9, "dampening": 0.25, "weight_decay": 0.1, "velocity_scaling": 8}
OWN = [
    (optim.LAMB, {}, lamb()),
    (optim.LAMB, {"bias_correction": False, "max_weight_norm": 0.5, "loss_scaling": 64}, lamb(False, 0.5)),
    (optim.AdamW, {"bias_correction": False}, uncorrected_adamw),
    (optim.RMSprop, {"use_tf_variant": True, "momentum": 0.5, "eps": 0.1}, tensorflow_rmsprop),
    (optim.SGD, COMBINED, damped_sgd),
]


@pytest.mark.parametrize(("kind", "settings", "rule"), OWN)
def test_the_rules_that_torch_lacks_follow_their_formulas(kind, settings, rule):
    expected, states = Run(torch.optim.SGD), ({}, {})
    for step in range(1, 5):
        parameters = list(expected.model.parameters())
        gradients = torch.autograd.grad(expected.model(X, Y), parameters)
        for parameter, gradient, state in zip(parameters, gradients, states, strict=True):
            parameter.data = rule(parameter.data, gradient, state, step)
    Run(kind, lr=0.1, **settings).on_host(4).assert_like(expected)
    Run(kind, lr=0.1, **settings).on_device(4).assert_like(expected)
    Run(kind, lr=0.1, **settings).on_host(1).on_device(2).on_host(1).assert_like(expected)


def test_clipping_is_torchs_and_loss_scaling_is_undone():
    expected = Run(torch.optim.SGD, lr=0.1, momentum=0.5)

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(expected.model.parameters(), 0.5)

    expected.optimizer.register_step_pre_hook(clip)
    settings = {"lr": 0.1, "momentum": 0.5, "max_grad_norm": 0.5, "loss_scaling": 128}
    Run(optim.SGD, **settings).on_host(4).assert_like(expected.on_host(4))
    Run(optim.SGD, **settings).on_device(4).assert_like(expected)


def test_moments_are_stored_in_their_types():
    settings = {"lr": 0.1, "first_order_momentum_accum_type": torch.float16}
    host, device = Run(optim.Adam, **settings).on_host(2), Run(optim.Adam, **settings).on_device(2)
    state = device.optimizer.state_dict()
    assert [state["ipu_state"][f"Accl{n}___bias"].dtype for n in (1, 2)] == [torch.float16, torch.float32]
    torch.testing.assert_close(state["state"], host.optimizer.state_dict()["state"])
    with pytest.raises(AssertionError, match="torch.float32 or torch.float16"):
        Run(optim.Adam, accum_type=torch.int32)


@pytest.mark.parametrize(
    ("name", "settings", "schedule"),
    [
        ("SGD", {"momentum": 0.9}, lambda each: lr_scheduler.StepLR(each, 2, 0.5)),
        ("SGD", {"momentum": 0.9}, lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, 2)),
        ("AdamW", {"betas": (0.9, 0.99)}, lambda each: lr_scheduler.OneCycleLR(each, [0.1, 0.02], total_steps=8)),
        ("RMSprop", {}, lambda each: lr_scheduler.LambdaLR(each, lambda step: step / 8)),
    ],
)
@pytest.mark.parametrize("module", [torch.optim, optim])
def test_a_scheduler_reaches_the_device_without_compiling(module, name, settings, schedule):
    host, device = (Run(getattr(each, name), {"lr": 0.02}, lr=0.1, **settings) for each in (torch.optim, module))
    schedulers, captures = [schedule(host.optimizer), schedule(device.optimizer)], []
    handle = poptorch.registerPreCompileHook(lambda: captures.append(1))
    with handle, warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lr_scheduler.step")
        for _ in range(6):
            host.on_host(1)
            device.on_device(1)
            for scheduler in schedulers:
                scheduler.step()
            device.executor.setOptimizer(device.optimizer)
    assert len(captures) == 1
    device.assert_like(host)


def test_a_change_waits_for_set_optimizer():
    run = Run(optim.SGD, lr=0.1).on_device(1)
    run.optimizer.param_groups[0]["lr"] = 0.5
    run.on_device(1).assert_like(Run(torch.optim.SGD, lr=0.1).on_host(2))


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_a_variable_may_pass_through_its_default(name):
    host, device = (Run(getattr(torch.optim, name), lr=0.05, momentum=0.9, weight_decay=0.1) for _ in range(2))
    for values in [{}, {"momentum": 0, "weight_decay": 0}, {"momentum": 0.5}]:
        host.optimizer.param_groups[0].update(values)
        device.optimizer.param_groups[0].update(values)
        device.on_device(0).executor.setOptimizer(device.optimizer)
        device.on_device(2).assert_like(host.on_host(2))


def test_the_state_outlives_a_change_of_optimizer_object():
    run = Run(optim.Adam, lr=0.1).on_device(2)
    for replacement in (optim.Adam(run.model.parameters(), lr=0.1), run.optimizer):
        run.executor.setOptimizer(replacement)
        run.on_device(2)
    run.assert_like(Run(torch.optim.Adam, lr=0.1).on_host(6))


def test_passed_arguments_are_variable_and_marks_change_that():
    run = Run(optim.AdamW, {"eps": 1e-6}, lr=0.1, loss_scaling=2.0)
    marks = run.optimizer.variable_attrs
    names = ["lr", "eps", "loss_scaling", "betas", "weight_decay"]
    assert [marks.isConstant(name) for name in names] == [False, False, False, True, True]
    with pytest.raises(AssertionError, match="Unknown attribute"):
        marks.markAsVariable("learning_rate")
    marks.markAsVariable("weight_decay")
    marks.markAsConstant("lr")
    run.on_device(1)
    run.optimizer.param_groups[0]["weight_decay"], run.optimizer.loss_scaling = 0.5, 8.0
    run.executor.setOptimizer(run.optimizer)
    run.optimizer.param_groups[1]["lr"] = 0.2
    with pytest.raises(poptorch.Error, match="`lr` in parameter group 1 was compiled as a constant.*markAsVariable"):
        run.executor.setOptimizer(run.optimizer)


def test_a_replacement_that_needs_another_program_is_refused_and_changes_nothing():
    run = Run(torch.optim.Adam, lr=0.1).on_device(1)
    weight, bias = both = list(run.model.parameters())
    for replacement, kind, message in [
        (torch.optim.Adam(both, betas=(0.5, 0.999)), poptorch.Error, "`betas`.*constant"),
        (torch.optim.Adam(both, weight_decay=0.1), poptorch.Error, "`weight_decay`.*constant"),
        (torch.optim.Adam(both, maximize=True), poptorch.Error, "maximize.*destroy"),
        (torch.optim.AdamW(both), poptorch.Error, "from ADAM to ADAMW"),
        (torch.optim.Adam([weight]), poptorch.Error, "trains `bias`"),
        (torch.optim.Adam([{"params": weight}, {"params": bias}]), poptorch.Error, "number of parameter groups"),
        (optim.Adam(both, loss_scaling=2), poptorch.Error, "`loss_scaling`.*constant"),
        (optim.Adam(both, max_grad_norm=2), poptorch.Error, "max_grad_norm"),
        (optim.Adam(both, accum_type=torch.float16), ValueError, "already compiled"),
    ]:
        with pytest.raises(kind, match=message):
            run.executor.setOptimizer(replacement)
    run.on_device(1).assert_like(Run(torch.optim.Adam, lr=0.1).on_host(2))


@pytest.mark.parametrize(
    ("kind", "settings", "error", "message"),
    [
        (torch.optim.Adagrad, {}, AssertionError, "Unsupported optimizer type"),
        (torch.optim.AdamW, {"amsgrad": True}, ValueError, "non-amsgrad"),
        (optim.Adam, {"second": {"amsgrad": True}}, ValueError, "non-amsgrad"),
        (torch.optim.RMSprop, {"second": {"centered": True}}, poptorch.Error, "differ in `centered`"),
        (torch.optim.Adam, {"second": {"decoupled_weight_decay": True}}, poptorch.Error, "decoupled_weight_decay"),
        (torch.optim.SGD, {"differentiable": True}, poptorch.Error, "differentiable"),
        (torch.optim.SGD, {"second": {"lr": float("nan")}}, poptorch.Error, "group 1.*learningRate is NaN"),
        (torch.optim.SGD, {"second": {"lr": "fast"}}, poptorch.Error, "one number"),
        (optim.SGD, {"loss_scaling": 0}, poptorch.Error, "lossScaling is 0"),
        (optim.LAMB, {"betas": (0.9, 1.0)}, ValueError, "Invalid betas"),
        (lambda _: torch.optim.SGD(Model().parameters()), {}, poptorch.Error, "not one of the model's"),
    ],
)
def test_what_the_device_cannot_follow_is_refused_on_wrapping(kind, settings, error, message):
    with pytest.raises(error, match=message):
        Run(kind, **settings).on_device(0)


@pytest.mark.parametrize("how", ["frozen", "left out"])
def test_a_parameter_that_torch_would_not_update_keeps_its_bits(how):
    def make():
        run = Run(torch.optim.AdamW, lr=0.1)
        if how == "frozen":
            run.model.bias.requires_grad_(False)
        else:
            run.optimizer = torch.optim.AdamW([run.model.weight], lr=0.1)
        return run

    run = make().on_device(3)
    run.assert_like(make().on_host(3))
    assert torch.equal(run.model.bias, Model().bias)


@pytest.mark.parametrize("is_relaxed", [False, True])
def test_attributes_without_effect_warn_once(is_relaxed, caplog):
    class Custom(torch.optim.SGD):
        pass

    run = Run(Custom, {"name": "biases", "loss_scaling": 4}, lr=0.1)
    run.on_device(1, poptorch.Options().relaxOptimizerAttributesChecks(is_relaxed))
    lr_scheduler.StepLR(run.optimizer, 1)
    run.optimizer.learning_rate = run.optimizer.param_groups[0]["rate"] = 0.5
    for _ in range(2):
        run.executor.setOptimizer(run.optimizer)
    strays = [message.rpartition(": ")[2] for message in caplog.messages if "Ignoring unexpected" in message]
    assert strays == ([] if is_relaxed else ["['loss_scaling']", "['learning_rate']", "['rate']"])
    assert caplog.text.count("Custom is a subclass") == (not is_relaxed)


STATEFUL = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("AdamW", {"lr": 0.1, "second": {"lr": 0.02}}),
    ("RMSprop", {"lr": 0.02, "momentum": 0.5, "centered": True}),
]


@pytest.mark.parametrize(("name", "settings"), STATEFUL)
@pytest.mark.parametrize("module", [torch.optim, optim])
def test_the_state_follows_training_between_host_and_device(module, name, settings):
    run = Run(getattr(module, name), **settings).on_host(2).on_device(2).on_host(1)
    run.executor.copyWeightsToDevice()
    run.on_device(1).executor.detachFromDevice()
    run.on_device(1).executor.destroy()
    run.on_device(1).assert_like(Run(getattr(torch.optim, name), **settings).on_host(8))


@pytest.mark.parametrize(("name", "settings"), STATEFUL)
@pytest.mark.parametrize("module", [torch.optim, optim])
def test_a_checkpoint_resumes_with_the_same_bits(module, name, settings):
    kind = getattr(module, name)
    first = Run(kind, **settings).on_device(2)
    weights, state = saved((first.model.state_dict(), first.optimizer.state_dict()))
    first.on_device(2)

    fresh = Run(kind, **settings)
    fresh.model.load_state_dict(weights)
    fresh.optimizer.load_state_dict(state)
    fresh.on_device(2).assert_like(first, exactly=True)

    compiled = Run(kind, **{**settings, "lr": 0.3}).on_device(1)
    compiled.executor.load_state_dict(weights)
    compiled.optimizer.load_state_dict(state)
    compiled.on_device(2).assert_like(first, exactly=True)

    for host_module in {module, torch.optim}:
        host = Run(getattr(host_module, name), **settings)
        host.model.load_state_dict(weights)
        host.optimizer.load_state_dict(copy.deepcopy(state))
        host.on_host(2).assert_like(first)


@pytest.mark.parametrize("kind", [torch.optim.Adam, optim.Adam, optim.LAMB])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_an_optimizer_has_the_devices_state(kind, duplicate):
    first, second = Run(kind, lr=0.1).on_device(2), Run(kind)
    second.model, second.optimizer = duplicate((first.model, first.optimizer))
    assert type(second.optimizer) is kind
    second.on_device(2).assert_like(first.on_device(2), exactly=True)


def test_the_first_format_of_the_state_still_loads():
    # The weights, optimizer, state dict and options of `Run(optim.AdamW, lr=0.1)` after two steps on the device.
    path = Path(__file__).parents[2] / "fixtures/python-optimizer-version-1.pt"
    weights, pickled, state, options = torch.load(path, weights_only=False)
    expected = Run(torch.optim.AdamW, lr=0.1).on_host(4)
    for loaded in [state, pickled.state_dict()]:
        run = Run(optim.AdamW)
        run.model.load_state_dict(weights)
        run.optimizer.load_state_dict(loaded)
        run.on_device(2, options).assert_like(expected)
    assert options.random_seed == 7
    with pytest.raises(RuntimeError, match="format version 2"):
        run.optimizer.load_state_dict(state | {"format_version": 2})


def test_the_state_dict_names_the_devices_tensors():
    run = Run(optim.AdamW, {"lr": 0.25}, lr=0.5, loss_scaling=4)
    empty = run.optimizer.state_dict()
    assert (empty["ipu_state"], empty["ipu_param"], run.optimizer.has_state()) == (None, None, False)
    state = run.on_device(2).optimizer.state_dict()
    assert set(state) == {"state", "param_groups", "ipu_state", "ipu_param"}
    assert set(state["ipu_state"]) == {f"{a}___{b}" for a in ("Accl1", "Accl2", "Step") for b in ("weight", "bias")}
    names = ["learningRate___specific___weight", "learningRate___specific___bias", "lossScaling_FLOAT"]
    assert [float(state["ipu_param"][name]) for name in names] == [0.5, 0.25, 4]
    assert "weightDecay___specific___bias" in state["ipu_param"]

    state["ipu_state"]["Step___bias"] = torch.tensor(7.0)
    run.optimizer.load_state_dict(state)
    assert run.on_device(1).optimizer.state_dict()["ipu_state"]["Step___bias"] == 8
    run.optimizer.load_state_dict(empty)
    assert run.on_device(1).optimizer.state_dict()["ipu_state"]["Step___bias"] == 1


def test_a_step_without_gradients_leaves_the_device_alone():
    run = Run(optim.Adam, lr=0.1)
    for _ in range(3):
        run.on_device(1).optimizer.step()
        assert run.optimizer.has_state() and not run.optimizer.state
    run.assert_like(Run(torch.optim.Adam, lr=0.1).on_host(3))


def test_a_state_that_does_not_fit_is_refused_until_one_does():
    run = Run(optim.Adam, lr=0.1).on_device(1)
    good = run.optimizer.state_dict()
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        run.optimizer.load_state_dict(Run(torch.optim.Adam).optimizer.state_dict())
    with pytest.raises(RuntimeError, match="dict of tensors"):
        run.optimizer.load_state_dict({**good, "ipu_state": {"Step___bias": 3}})
    for name, value, message in [
        ("Accl1___bias", torch.zeros(4), r"shape \[4\]"),
        ("Accl1___other", torch.zeros(3), "Accl1___other"),
        ("Step___bias", torch.tensor(-1.0), "whole number"),
    ]:
        run.optimizer.load_state_dict({**good, "ipu_state": {**good["ipu_state"], name: value}})
        for _ in range(2):
            with pytest.raises(poptorch.Error, match=message):
                run.on_device(1)
    run.optimizer.load_state_dict(good)
    run.on_device(1).assert_like(Run(torch.optim.Adam, lr=0.1).on_host(2))


def test_freezing_after_compiling_is_refused():
    run = Run(optim.SGD, lr=0.1).on_device(1)
    run.model.bias.requires_grad_(False)
    with pytest.raises(poptorch.Error, match="`bias`.*requires_grad"):
        run.executor.setOptimizer(run.optimizer)


def test_set_optimizer_leaves_the_weights_and_the_state_on_the_device():
    run = Run(torch.optim.Adam, lr=0.1).on_device(1)
    run.executor.setOptimizer(run.optimizer)
    assert not run.optimizer.state
    assert run.executor.copyWeightsToHostIfNeeded()


@pytest.mark.parametrize("module", [torch.optim, optim])
def test_the_state_survives_a_change_in_what_is_frozen(module):
    def train(run, steps):
        run.model.unused = torch.nn.Parameter(torch.ones(2))
        run.optimizer.add_param_group({"params": run.model.unused})
        for is_trained in (False, True, False, True):
            run.model.bias.requires_grad_(is_trained)
            steps(run)
        return run

    run = train(Run(module.AdamW, lr=0.1), lambda run: run.on_device(2).executor.destroy())
    run.assert_like(train(Run(torch.optim.AdamW, lr=0.1), lambda run: run.on_host(2)))


def test_the_adapted_loss_scale_is_part_of_the_state():
    def make():
        options = poptorch.Options()
        options.Training.setAutomaticLossScaling(True)
        return Run(optim.SGD, lr=0.1, loss_scaling=4).on_device(0, options)

    first, second = make().on_device(2), make()
    second.optimizer.load_state_dict(saved(first.optimizer.state_dict()))
    scales = [run.on_device(1).optimizer.state_dict()["ipu_state"]["LossScale___"] for run in (first, second)]
    assert scales == [32, 32]
