"""Sizes that depend on data, branches, loops, functions and sequences, against ONNX Runtime and PyTorch."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser

onnxruntime.set_default_logger_severity(4)
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def model_of(text, opset=18):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1, "ai.onnx.ml" : 3]> m {text}')


@pytest.fixture
def run(poptorch, tmp_path):
    """Gives the outputs by name, or the message if the status is not 0."""

    def outputs(model, inputs, *flags, status=0):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "in.npz", **inputs)
        done = poptorch("run", "model.onnx", "--input", "in.npz", "--output", "out.npz", *flags, status=status)
        return done.stderr if status else dict(np.load(tmp_path / "out.npz"))

    return outputs


def check(run, model, inputs, *flags):
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    found = run(model, inputs, *flags)
    for output, value in zip(model.graph.output, expected, strict=True):
        np.testing.assert_allclose(found[output.name], value, rtol=1e-4, atol=1e-5, strict=True, err_msg=output.name)


BRANCHES = """(float[n,3] x) => (float[] y) <float zero = {0}> {
    s = ReduceSum <keepdims = 0> (x)  c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[] r) <float[3] w = {1, 2, 3}> { r = MatMul(x, w) },
               else_branch = b () => (float[] r) <float[2] w = {4, 5}> {
                   t = Transpose(x)  u = Mul(t, w)  r = Add(u, s) }> }"""

COUNTED = """(int64 m, float[2] x, float[2] k) => (float[2] y, float[?,2] ys, int64[?] is) <bool yes = {1}> {
    y, ys, is = Loop(m, yes, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] o, int64 j) {
        d = Identity(c)  p = Mul(v, k)  w = Cos(p)  o = Neg(w)  j = Identity(i) }> }"""

WHILE = """(float end, bool go, float[2] x) => (float[2] y, float[?] sums) <float[2] step = {0.25, 0.75}> {
    y, sums = Loop("", go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float s) {
        w = Add(v, step)  s = ReduceSum <keepdims = 0> (w)  d = Less(s, end) }> }"""

GROWING = """(int64 m, float end, float[n] x) => (float[?] y) <bool yes = {1}> {
    y = Loop(m, yes, x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
        a = ReduceMean(v)  e = Abs(a)  w = Concat <axis = 0> (v, e)  s = ReduceSum <keepdims = 0> (w)
        d = Less(s, end) }> }"""

COLLATZ = """(int64 n) => (int64 last, int64[?] path) <bool yes = {1}, int64 one = {1}, int64 two = {2}> {
    last, path = Loop("", yes, n) <body = b (int64 i, bool c, int64 v) => (bool d, int64 w, int64 o) {
        r = Mod(v, two)  odd = Equal(r, one)
        w = If(odd) <then_branch = t () => (int64 z) { p = Mul(v, two)  q = Add(p, v)  z = Add(q, one) },
                     else_branch = e () => (int64 z) { z = Div(v, two) }>
        o = Identity(w)  d = Greater(w, one) }> }"""

NESTED = """(int64 m, float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop(m, yes, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
        d = Identity(c)
        w = Loop(i, yes, v) <body = e (int64 j, bool f, float[2] u) => (bool g, float[2] t) {
            g = Identity(f)  s = Sin(u)  t = Add(s, x) }> }> }"""

SCAN = """(float[2] h, float[2,t] a, float[t,2] b) => (float[2] y, float[2,?] p, float[?,2] q) {
    y, p, q = Scan(h, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
        scan_output_axes = [1, 0], scan_output_directions = [1, 0],
        body = s (float[2] v, float[2] e, float[2] f) => (float[2] w, float[2] o, float[2] r) {
            m = Mul(v, e)  n = Add(m, f)  w = Tanh(n)  o = Identity(w)  r = Sub(e, h) }> }"""

SCAN_8 = """(int64[2] lengths, float[2,3] h, float[2,4,3] a) => (float[2,3] y, float[2,4,3] p) {
    y, p = Scan(lengths, h, a) <num_scan_inputs = 1, directions = [1],
        body = s (float[3] v, float[3] e) => (float[3] w, float[3] o) { n = Add(v, e)  w = Tanh(n)  o = Neg(w) }> }"""

SEQUENCES = """(float[n,2] x, int64 size, int64 at) => (float[] y, float[] z, int64 count, float[] stacked) {
    parts = SplitToSequence(x, size)  fewer = SequenceErase(parts, at)  more = SequenceInsert(fewer, x, at)
    mapped = SequenceMap(more, x) <body = b (float[] p, float[] w) => (float[] o) { s = ReduceSum(w)  o = Mul(p, s) }>
    y = ConcatFromSequence <axis = 0> (mapped)  z = SequenceAt(parts, at)  count = SequenceLength(more)
    columns = SplitToSequence <axis = 1, keepdims = 0> (x)
    stacked = ConcatFromSequence <axis = -2, new_axis = 1> (columns) }"""

OPTIONALS = """(bool c, float[2] x) => (float[2] y, bool has) {
    o = If(c) <then_branch = a () => (optional(float[2]) r) { r = Optional(x) },
               else_branch = b () => (optional(float[2]) r) { r = Optional <type = float[2]> () }>
    has = OptionalHasElement(o)
    y = If(has) <then_branch = d () => (float[2] e) { e = OptionalGetElement(o) },
                 else_branch = f () => (float[2] e) { e = Neg(x) }> }"""

FUNCTIONS = """(float[n,2] x) => (float[n,2] y, float[n,2] z) {
        y = own.Twice <slope = 0.5> (x)  z = own.Leak(y) }
    <domain: "own", opset_import: ["" : 18, "own" : 1]> Twice <slope> (a) => (b) {
        t = own.Leak <alpha: float = @slope> (a)  x = Neg(t)  b = own.Leak <alpha: float = @slope> (x) }
    <domain: "own", opset_import: ["" : 18]> Leak <alpha: float = 0.25> (a, top) => (b) {
        t = LeakyRelu <alpha: float = @alpha> (a)  b = Clip(t, "", top) }"""

SIZES = """(float[n] x, int64[2] shape) => (float[] y) <float zero = {0}, int64[1] first = {0}> {
    positive = Greater(x, zero)  ones = Cast <to = 7> (positive)  count = ReduceSum(ones)
    grid = Reshape(x, shape)  y = Slice(grid, first, count) }"""

NEVER_RUN = """(int64 m, int64[2] shape, int32[6] x) => (int32[?,?,?] y) <bool yes = {1}> {
    y = Loop(m, yes) <body = b (int64 i, bool c) => (bool d, int32[2,3] o) {
        d = Identity(c)  o = Reshape(x, shape) }> }"""

ADD = "({}) => (float[] y) {{ y = Add(a, b) }}"

CASES = {
    "then": (BRANCHES, {"x": abs(floats(2, 3))}),
    "else": (BRANCHES, {"x": -abs(floats(2, 3))}),
    **{f"{m} trips": (COUNTED, {"m": m, "x": floats(2), "k": floats(2) / 4}) for m in (-1, 0, 1, 5, 20_000)},
    **{f"while {n}": (WHILE, {"end": np.float32(n), "go": n > 0, "x": np.zeros(2, np.float32)}) for n in (0, 1, 9e3)},
    "grows to its limit": (GROWING, {"m": 40, "end": np.float32(1e9), "x": abs(floats(3))}),
    "grows until it ends": (GROWING, {"m": 2**63 - 1, "end": np.float32(30), "x": np.ones(3, np.float32)}),
    **{f"{m} trips that need a size": (NEVER_RUN, {"m": m, "shape": [2, 3], "x": np.int32(range(6))}) for m in (0, 40)},
    "a branch in a loop": (COLLATZ, {"n": 27}),
    "nested loops": (NESTED, {"m": 40, "x": floats(2) / 4}),
    **{f"scan of {t}": (SCAN, {"h": floats(2), "a": floats(2, t), "b": floats(t, 2)}) for t in (1, 3, 100)},
    **{f"sequences at {at}": (SEQUENCES, {"x": floats(7, 2), "size": 3, "at": at}) for at in (0, -1)},
    **{f"optional {c}": (OPTIONALS, {"c": c, "x": floats(2)}) for c in (False, True)},
    "functions": (FUNCTIONS, {"x": floats(5, 2)}),
    "sizes": (SIZES, {"x": floats(12), "shape": [-1, 1]}),
    "sizes of nothing": (SIZES, {"x": floats(0), "shape": [-1, 2]}),
    "one name, two sizes": (ADD.format("float[n,2] a, float[n,2] b"), {"a": floats(1, 2), "b": floats(3, 2)}),
    "no shapes": (ADD.format("float[] a, float[] b"), {"a": floats(2, 1, 2), "b": floats()}),
    "an initializer as input": (
        "(float[2] a, float[2] b) => (float[2] y) <float[2] b = {1, 2}> { y = Add(a, b) }",
        {"a": floats(2)},
    ),
    "unsorted": ("(float[2] a) => (float[2] y) { y = Add(b, c)  c = Neg(b)  b = Exp(a) }", {"a": floats(2)}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_agrees_with_onnx_runtime(run, case):
    text, inputs = CASES[case]
    check(run, model_of(text), inputs)


def test_the_first_scan_has_rows_of_their_own_lengths(run):
    check(run, model_of(SCAN_8, opset=8), {"lengths": [4, 2], "h": floats(2, 3), "a": floats(2, 4, 3)})


@pytest.mark.parametrize("spelling", [0, -1, "2*n + 1", "?"])
def test_an_open_dimension_may_be_spelt_in_any_way(run, spelling):
    model = model_of("(float[1,1] a) => (float[] y) { y = Neg(a) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        setattr(dim, "dim_param" if isinstance(spelling, str) else "dim_value", spelling)
    a = floats(3, 2)
    np.testing.assert_array_equal(run(model, {"a": a})["y"], -a)


@pytest.mark.parametrize("rows", [7, 0])
def test_inputs_that_are_no_batch_are_not_cut_into_batches(run, rows):
    text = """(int64[2] shape, float scale, float[n,2,3] x) => (float[n,6] y) {
        flat = Reshape(x, shape)  y = Mul(flat, scale) }"""
    check(run, model_of(text), {"shape": [-1, 6], "scale": floats(), "x": floats(rows, 2, 3)}, "--batch-size", "3")


def test_a_function_has_its_own_opset_and_overloads(run):
    model = model_of("""(float[2,3,4] x) => (float[] old, float[] new) { old = own.Soft(x)  new = own.Soft(x) }
        <domain: "own", opset_import: ["" : 11]> Soft (a) => (b) { b = Softmax(a) }
        <domain: "own", opset_import: ["" : 18]> Soft (a) => (b) { b = Softmax(a) }""")
    model.graph.node[1].overload = model.functions[1].overload = "new"
    found = run(model, {"x": np.zeros((2, 3, 4), np.float32)})
    np.testing.assert_allclose(
        [found["old"], found["new"]], [np.full((2, 3, 4), share) for share in (1 / 12, 1 / 4)], 1e-6
    )


def test_a_scan_of_nothing_keeps_its_state(run):
    h = floats(2)
    found = run(model_of(SCAN), {"h": h, "a": floats(2, 0), "b": floats(0, 2)})
    assert (found["y"].tolist(), found["p"].shape, found["q"].shape) == (h.tolist(), (2, 0), (0, 2))


@pytest.mark.parametrize("trips", [3, 50])
@pytest.mark.parametrize("draw", ["RandomUniformLike(x)", "Dropout(x, half, yes)"])
def test_each_trip_draws_its_own_numbers(run, trips, draw):
    text = """(int64 m, float[64] x) => (float[] ys, float[] z) <bool yes = {1}, float half = {0.5}> { z = DRAW
        ys = Loop(m, "") <body = b (int64 i, bool c) => (bool d, float[64] o) { d = Identity(c)  o = DRAW }> }"""
    found = run(model_of(text.replace("DRAW", draw)), {"m": trips, "x": floats(64)})
    assert len(np.unique([*found["ys"], found["z"]], axis=0)) == trips + 1


def test_a_loop_that_random_numbers_end_stacks_those_numbers(run):
    text = """(float[1] x) => (float[] ys) <bool yes = {1}> {
        ys = Loop("", yes) <body = b (int64 i, bool c) => (bool[1] d, float[1] o) {
            o = RandomUniformLike(x)  d = Less(o, x) }> }"""
    *earlier, last = run(model_of(text), {"x": np.float32([0.99])})["ys"]
    assert max(earlier) < 0.99 <= last


REFUSED = {
    "recursion": (
        """(float[2] x) => (float[2] y) { y = own.A(x) }
        <domain: "own", opset_import: ["own" : 1]> A (a) => (b) { b = own.B(a) }
        <domain: "own", opset_import: ["own" : 1]> B (a) => (b) { b = own.A(a) }""",
        ["`A` calls itself"],
    ),
    "everything at once": (
        """(float[2] x, string[1] words, seq(float[2]) list, optional(float[2]) maybe) => (float[2] y, seq(float) s) {
            c = Constant <value = bool {1}> ()  s = SequenceConstruct(x)  n = Neg(s)  z = ai.onnx.ml.Scaler(x)
            y = If(c) <then_branch = a () => (float[2] r) { r = own.F(x) },
                       else_branch = b () => (float[2] r) { r = Hidden(x) }> }
        <domain: "own", opset_import: ["" : 18]> F (a) => (b) { b = Buried(a) }""",
        ["strings", "input that is a sequence", "input that is an optional", "output that is a sequence"]
        + ["Neg of a sequence", "ai.onnx.ml.Scaler", "op Hidden", "op Buried"],
    ),
    "a cycle": ("(float[2] x) => (float[2] y) { y = Add(x, b)  b = Neg(y) }", ["reads `b`"]),
    "billions of trips that cannot be rolled": (
        """(float[2] x) => (float[] y) <int64 n = {4294967296}, int64[1] one = {1}> {
            y = Loop(n, "", x) <body = b (int64 i, bool c, float[] a) => (bool d, float[] o) {
                d = Identity(c)  end = Add(i, one)  s = Slice(x, one, end)  t = ReduceSum(s)  o = Add(a, t) }> }""",
        ["does not end within 100000 trips"],
    ),
    "a position": (
        "(float[2] x) => (float[] y) <int64 at = {2}> { s = SplitToSequence(x)  y = SequenceAt(s, at) }",
        ["position 2 is outside a sequence of 2"],
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_its_cause(run, case):
    text, words = REFUSED[case]
    message = run(model_of(text), {"x": floats(2)}, status=1)
    assert all(word in message for word in words), message


class Scripted(torch.nn.Module):
    """A recurrence over the data's length that fills a list, a branch on the data, and a loop that the data ends."""

    def __init__(self):
        super().__init__()
        self.cell, self.high, self.low = torch.nn.Linear(3, 3), torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        self.norm = torch.nn.BatchNorm1d(3)

    def forward(self, x):
        h, states = x[:, 0], []
        for t in range(x.size(1)):
            h = torch.tanh(self.cell(h) + x[:, t])
            states.append(h)
        h = torch.stack(states).mean(0)
        while bool(h.abs().sum() > 1.0):
            h = h * 0.7
        return self.high(self.norm(h)) if bool(x[0, 0, 0] > 0) else self.low(h)


@pytest.mark.parametrize(("length", "kind", "rate"), [(3, "Adam", 0.02), (40, "SGD", 0.1)])
def test_a_scripted_module_runs_and_trains_as_in_pytorch(run, poptorch, tmp_path, logged_losses, length, kind, rate):
    module, x, y = Scripted(), torch.randn(16, length, 3), torch.randn(16, 2)
    x[::4, 0, 0] = torch.tensor([1.0, -1.0, 1.0, -1.0])
    torch.nn.init.normal_(module.norm.weight), torch.nn.init.normal_(module.norm.bias)
    module.norm.running_mean.normal_(), module.norm.running_var.uniform_(1, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
        torch.onnx.export(torch.jit._script.script(module.eval()), (x,), tmp_path / "model.onnx", dynamo=False, **names)
    check(run, onnx.load(tmp_path / "model.onnx"), {"x": x.numpy()})

    np.save(tmp_path / "y.npy", y.numpy())
    data = ["--input", "in.npz", "--labels", "y.npy", "--loss", "mse", "--batch-size", "4", "--no-shuffle"]
    rule = ["--optimizer", kind.lower(), "--lr", rate, "--epochs", "2"]
    poptorch("train", "model.onnx", *data, *rule, "--log", "log.jsonl", "--save", "trained.onnx")
    optimizer, losses = getattr(torch.optim, kind)(module.train().parameters(), lr=rate), []
    for rows, labels in [*zip(x.split(4), y.split(4), strict=True)] * 2:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(rows), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(logged_losses(), losses, rtol=1e-3)
    saved = {each.name: numpy_helper.to_array(each) for each in onnx.load(tmp_path / "trained.onnx").graph.initializer}
    for name in ["cell.weight", "high.bias", "low.weight", "norm.running_mean", "norm.running_var"]:
        np.testing.assert_allclose(saved[name], module.state_dict()[name], rtol=1e-3, atol=1e-4, err_msg=name)


def test_the_weights_of_branches_and_functions_train_and_are_saved(run, poptorch, tmp_path):
    model = model_of("""(float[n,2] x) => (float[n,2] y) <float zero = {0}> {
        s = ReduceSum <keepdims = 0> (x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[n,2] r) <float[2] w = {1, 2}> { r = own.Scale(x, w) },
                   else_branch = b () => (float[n,2] r) <float[2] w = {3, 4}> { r = own.Scale(x, w) }> }
        <domain: "own", opset_import: ["" : 18]> Scale (a, w) => (b) { b = Mul(a, w) }""")
    run(model, {"x": np.float32([[1, 1], [-1, -1]])})
    np.save(tmp_path / "y.npy", np.zeros((2, 2), np.float32))
    data = ["--input", "in.npz", "--labels", "y.npy", "--loss", "mse", "--batch-size", "1", "--epochs", "1"]
    done = poptorch("train", "model.onnx", *data, "--optimizer", "sgd", "--lr", "0.5", "--save", "trained.onnx")
    assert "not be trained" not in done.stderr
    trained = onnxruntime.InferenceSession(tmp_path / "trained.onnx")
    # Each branch has one step, in which the gradient of its weight is that weight.
    for sign, expected in [(1, [0.5, 1]), (-1, [-1.5, -2])]:
        np.testing.assert_allclose(trained.run(None, {"x": np.float32([[sign, sign]])})[0], [expected])
