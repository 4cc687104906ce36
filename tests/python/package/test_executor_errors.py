"""Bad input, Ctrl-C and threads. After an error the module is whole, and the executor still works."""

import _thread
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from modules import Lambda, Regression, assert_same_bits, assert_same_state, batch, train_eagerly, with_twin
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
from poptorch import Error, Options, inferenceModel, trainingModel

X = torch.ones(4, 3)


def accumulating():
    options = Options()
    options.Training.gradientAccumulation(2)
    return options


@pytest.mark.parametrize(
    ("wrap", "kind", "message"),
    [
        (lambda: inferenceModel(3), AssertionError, "module or a function"),
        (lambda: trainingModel(torch.relu), AssertionError, "torch.nn.Module"),
        (lambda: inferenceModel(Regression(), {}), AssertionError, "poptorch.Options"),
        (lambda: trainingModel(Regression(), optimizer="sgd"), AssertionError, "Unsupported optimizer type"),
        (lambda: inferenceModel(Regression(), accumulating()), Error, "gradientAccumulation to 1"),
        (lambda: inferenceModel(Regression()).setOptimizer(None), Error, "no optimizer"),
        (lambda: poptorch.registerCustomArgParser(int, object()), AssertionError, "ICustomArgParser"),
    ],
)
def test_bad_wrapping(wrap, kind, message):
    with pytest.raises(kind, match=message):
        wrap()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_bad_calls_change_nothing(is_compiled):
    (model, twin), (x, target), cyclic = with_twin(Regression()), batch(), [X]
    cyclic.append(cyclic)
    trainer = trainingModel(model)
    if is_compiled:
        trainer(x, target), train_eagerly(twin, x, target)
    for args, kwargs, kind, message in [
        ((), {"target": target}, Error, "Mandatory parameter x missing"),
        ((x, target, x), {}, AssertionError, "Too many arguments"),
        ((x,), {"labels": target}, AssertionError, "labels is not a valid parameter"),
        ((x, target), {"x": x}, AssertionError, "more than once"),
        ((x.to("meta"), target), {}, Error, "meta device"),
        ((x.to_sparse(), target), {}, Error, "sparse"),
        ((torch.nested.nested_tensor(list(x)), target), {}, Error, "nested tensor|Type mismatch"),
        ((x.to(torch.complex64), target), {}, Error, "complex64"),
        (({x}, target), {}, Error, "set of tensors|Type mismatch"),
        ((cyclic, target), {}, Error, "contains itself|Type mismatch"),
    ]:
        with pytest.raises(kind, match=message):
            trainer(*args, **kwargs)
        assert_same_state(model, twin)
    assert trainer.isCompiled() == is_compiled
    assert_close(trainer(x, target), train_eagerly(twin, x, target))


def test_methods_that_need_an_executable_say_so(tmp_path):
    executor = inferenceModel(Regression())
    names = """copyWeightsToHost copyWeightsToDevice copyNamedBuffersToDevice attachToDevice detachFromDevice
        getTensorNames compilationTime getPerfCounters getLatency"""
    methods = [getattr(executor, name) for name in names.split()]
    for method in [*methods, lambda: executor.rng_state, lambda: executor.save(tmp_path)]:
        with pytest.raises(Error, match="has not been compiled"):
            method()
    executor.compile(X)
    for state in [None, [1], [-1, 0], [0.5, 0], [2**64, 0]]:
        with pytest.raises(Error, match="not a random state"):
            executor.rng_state = state
    with pytest.raises(Error, match="no tensor is anchored"):
        executor.getAnchoredTensor("x")


def test_a_label_out_of_range_keeps_the_updates_before_it():
    model, twin = with_twin(Lambda(lambda self, x, y: F.cross_entropy(self.net(x), y), net=nn.Linear(3, 2)))
    trainer, x = trainingModel(model, Options().deviceIterations(2)), torch.randn(4, 3)
    with pytest.raises(Error, match="7"):
        trainer(x, torch.tensor([0, 1, 7, 0]))
    train_eagerly(twin, x[:2], torch.tensor([0, 1]))
    assert_same_state(model, twin)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    (model, twin), inputs = with_twin(Regression()), batch()
    trainer = trainingModel(model)
    trainer(*inputs), train_eagerly(twin, *inputs)
    with pytest.raises(RuntimeError, match="size mismatch"):
        trainer.load_state_dict(Regression().state_dict() | {"net.2.bias": torch.ones(5)})
    assert_same_state(model, twin)
    bias, model.net[2].bias = model.net[2].bias, nn.Parameter(torch.ones(5))
    with pytest.raises(Error, match="net.2.bias` has changed its shape"):
        trainer.copyWeightsToDevice()
    model.net[2].bias = bias
    assert_close(trainer(*inputs), train_eagerly(twin, *inputs))


def test_a_resized_parameter_costs_the_others_nothing():
    (model, twin), inputs = with_twin(Regression()), batch()
    trainer = trainingModel(model)
    trainer.compile(*inputs)
    model.net[2].bias.data = torch.ones(5)
    trainer(*inputs), train_eagerly(twin, *inputs)
    with pytest.raises(Error, match="net.2.bias` has changed its shape"):
        model.state_dict()
    assert_same_state(model.net[0], twin.net[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda self, x: setattr(self, "count", self.count + 1), "Buffer count is reassigned"),
        (lambda self, x: setattr(self, "count", None), "Buffer count is removed"),
        (lambda self, x: delattr(self, "count"), "Buffer count is removed"),
        (lambda self, x: self.register_buffer("new", x), "Buffer new is reassigned or first made"),
        (lambda self, x: setattr(self.net, "bias", nn.Parameter(x[0])), "Parameter net.bias is reassigned"),
        (lambda self, x: delattr(self, "net"), "Parameter net.weight is removed"),
    ],
)
def test_state_may_change_only_in_place(change, message):
    model, twin = with_twin(Lambda(change, count=torch.zeros(1), net=nn.Linear(3, 3)))
    with pytest.raises(Error, match=message):
        inferenceModel(model)(X)
    assert_same_bits(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda layer: layer.register_full_backward_hook(print),
        lambda layer: layer.register_full_backward_pre_hook(print),
        lambda layer: layer.weight.register_hook(print),
        lambda layer: layer.weight.register_post_accumulate_grad_hook(print),
        lambda layer: nn.modules.module.register_module_full_backward_pre_hook(print),
    ],
)
def test_backward_hooks_are_refused_for_training(add_hook):
    model = Regression()
    with add_hook(model.net[0]):
        with pytest.raises(Error, match="backward hook"):
            trainingModel(model)(*batch())
        assert_close(inferenceModel(model)(X), model(X))


def test_weights_without_values_are_refused():
    lazy = Regression(nn.LazyLinear(2))
    trainer = trainingModel(lazy)
    with pytest.raises(Error, match="lazy module"):
        trainer(*batch())
    expected = lazy(X)
    assert_close(trainer(X, X[:, :2].clone())[0], expected)
    with pytest.raises(Error, match="`weight` is on the meta device"):
        inferenceModel(nn.Linear(3, 2, device="meta"))(X)


def test_an_offline_model_compiles_but_does_not_run():
    executor = inferenceModel(nn.Linear(3, 2), Options().useOfflineIpuTarget())
    executor.compile(X)
    with pytest.raises(AssertionError, match="Trying to run a model on an offline device"):
        executor(X)
    executor.destroy()


def test_an_executor_cannot_run_inside_a_capture_or_inside_itself():
    inner = inferenceModel(torch.relu)
    inner(X)
    for function in [inner, lambda x: x + inner(X)]:
        with pytest.raises(Error, match="being compiled"):
            inferenceModel(lambda x, function=function: function(x))(X)
    host = poptorch.CPU(lambda x: outer(X) if outer.isCompiled() else x, "again")
    outer = inferenceModel(lambda x: host(x))
    with pytest.raises(Error, match="a function that it is running"):
        outer(X)


def slow_counter(iterations):
    """Each device iteration takes 1 from every element of `w`."""

    def function(self, x):
        self.steps.add_(1)
        return poptorch.identity_loss(self.w + x, "sum")

    model = Lambda(function, w=nn.Parameter(torch.zeros(100_000)), steps=torch.tensor(0))
    trainer = trainingModel(model, Options().deviceIterations(iterations), torch.optim.SGD(model.parameters(), lr=1))
    trainer.compile(x := torch.zeros(iterations))
    return trainer, x


def interrupt_once_running(trainer):
    """Only the release of the GIL lets the thread see a run."""
    session = trainer._runner.compiled.program.session

    def interrupt():
        while not session.times()[0][0]:
            pass
        _thread.interrupt_main()

    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    return thread


def test_ctrl_c_stops_between_device_iterations():
    trainer, x = slow_counter(2_000_000)
    thread = interrupt_once_running(trainer)
    with pytest.raises(KeyboardInterrupt):
        trainer(x)
    thread.join()
    assert 0 < trainer.steps < len(x)
    assert torch.all(trainer.w == -trainer.steps)


def test_a_signal_handler_of_the_script_sees_the_whole_call():
    (trainer, x), seen = slow_counter(3000), []
    old = signal.signal(signal.SIGINT, lambda *_: seen.append(trainer.steps.item()))
    try:
        thread = interrupt_once_running(trainer)
        trainer(x)
        thread.join()
    finally:
        signal.signal(signal.SIGINT, old)
    assert seen == [3000]


def test_training_during_a_capture_is_not_missed():
    (model, twin), inputs = with_twin(Regression()), batch()
    trainer = trainingModel(model)
    trainer.compile(*inputs)

    def function(self, x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(trainer, *inputs).result()
        return self.model(x)

    evaluator = inferenceModel(Lambda(function, model=model))
    evaluator.compile(X)
    train_eagerly(twin, *inputs)
    assert_close(evaluator(X), twin(X))


def test_threads_take_turns():
    (model, twin), inputs = with_twin(Regression()), batch()
    trainer, doubler, evaluator = trainingModel(model), inferenceModel(lambda x: x * 2), inferenceModel(model)

    def work(number):
        trainer(*inputs), evaluator(inputs[0]), model.state_dict()
        return doubler(torch.full([3], number)).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(100))) == [[2 * number] * 3 for number in range(100)]
    for _ in range(100):
        train_eagerly(twin, *inputs)
    assert_same_state(model, twin)
    assert_close(evaluator(inputs[0]), twin(inputs[0]))


def test_eight_threads_get_the_results_of_one():
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 8)).eval()
    evaluator, batches = inferenceModel(model), torch.randn(64, 600, 64)
    expected = [evaluator(each) for each in batches]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(evaluator, batches), expected))
