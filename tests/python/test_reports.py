"""`--html`, `--trace` and `--dot`. The pages are opened in headless Chromium."""

import json
import re
import time
from collections import defaultdict

import numpy as np
import onnx
import pytest
from browser import CHROMIUM, Browser
from onnx import helper, numpy_helper

PIPELINE = "--optimizer adamw --batch-size 4 --ipus 2 --tiles 8 --accumulate 6"
HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<!--<script><img src=x onerror=alert(1)>",
    "\"quoted\" 'twice' back\\slash\\n &amp; /* slot */ ${x} \\",
    "bell\x07line\nfeed\u2028turn\u202e",
]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("there is no Chromium; `.ci/run` installs it on Debian, and POPTORCH_CHROMIUM names another")
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.settle()
    assert not chromium.complaints()


def save_model(folder, nodes, weights, width):
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width]) for name in "xy"]
    graph = helper.make_graph(nodes, "net", ends[:1], ends[1:], weights)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), folder / "model.onnx"
    )


def save_layers(folder, names=("first", "second", "third", "fourth"), width=32):
    """A product and a tanh for each name."""
    nodes, weights, last, random = [], [], "x", np.random.default_rng(0)
    for at, name in enumerate(names):
        values = random.normal(size=(width, width)).astype(np.float32) / width**0.5
        weights.append(numpy_helper.from_array(values, f"{name}.weight"))
        nodes.append(helper.make_node("MatMul", [last, f"{name}.weight"], [f"{name}.out"], name=name))
        last = "y" if at == len(names) - 1 else f"t{at}"
        nodes.append(helper.make_node("Tanh", [f"{name}.out"], [last], name=f"tanh{at}"))
    save_model(folder, nodes, weights, width)


def keys_of(poptorch, line, status=0):
    return json.loads(poptorch(*line.split(), "--json", status=status).stdout)


def column(browser, table, title):
    where = f'table[aria-label="{table}"]'
    return browser.texts(f"{where} td:nth-child({browser.texts(f'{where} th').index(title) + 1})")


def readout(browser):
    """What the drawing that has the focus says."""
    return browser.evaluate("document.activeElement.nextElementSibling.textContent")


def pixels(browser, label, shade):
    """How many pixels of a drawing have a colour of the style sheet."""
    return browser.evaluate(f"""(() => {{
        const canvas = document.querySelector('canvas[aria-label^="{label}"]');
        const probe = document.body.appendChild(document.createElement("i"));
        probe.style.color = "var(--{shade})";
        const wanted = getComputedStyle(probe).color.match(/\\d+/g).map(Number);
        const {{ data }} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        let count = 0;
        for (let at = 0; at < data.length; at += 4) count += wanted.every((it, part) => it === data[at + part]);
        return count;
    }})()""")


def threads_of(path):
    """A trace's slices by process and thread, in nanoseconds. No two on one thread may overlap."""
    events, threads = json.loads(path.read_text())["traceEvents"], defaultdict(list)
    names = {(it["pid"], it["tid"]): it["args"]["name"] for it in events if it["ph"] == "M"}
    for it in sorted((it for it in events if it["ph"] == "X"), key=lambda it: (it["ts"], it["dur"])):
        slices, start = threads[names[it["pid"], 0], names[it["pid"], it["tid"]]], round(1000 * it["ts"])
        assert not slices or slices[-1]["end"] <= start, it
        slices.append({**it, "start": start, "end": start + round(1000 * it["dur"])})
    return dict(threads)


def test_the_page_shows_the_profiles_figures(poptorch, browser, tmp_path):
    save_layers(tmp_path)
    keys = keys_of(poptorch, f"profile model.onnx {PIPELINE} --html page.html")
    browser.open(tmp_path / "page.html")
    assert browser.texts("h2") == ["What to try next", "Memory", "Liveness", "Timeline", "Ops", "Tensors"]
    memory, fullest, duration, _, idle = browser.texts(".card")
    assert "Fits" in memory and f"{keys['max_tile_bytes'] / keys['bytes_per_tile']:.1%}" in fullest
    assert f"{keys['cycles']:,} cycles" in duration and "6 micro-batches" in idle
    assert column(browser, "ops", "Layer") == [op["layer"] for op in keys["ops"][:15]]
    alive = max(keys["tensors"], key=lambda tensor: tensor["worst_tile_bytes"])
    assert column(browser, "tensors alive at the peak", "Tensor")[0].startswith(alive["name"])
    loads = [sum(stage["cycles"] for stage in keys["stages"] if stage["ipu"] == ipu) for ipu in (0, 1)]
    assert (
        f"wait {1 - np.mean(loads) / max(loads):.0%} of the time for IPU {np.argmax(loads)}" in browser.texts("ul")[0]
    )
    assert pixels(browser, "Map", "bad") == 0
    assert all(pixels(browser, "Timeline", shade) > 100 for shade in ("blue", "orange", "pink", "faint"))


def test_the_keyboard_reaches_everything(poptorch, browser, tmp_path):
    save_layers(tmp_path)
    keys = keys_of(poptorch, f"profile model.onnx {PIPELINE} --html page.html")
    browser.open(tmp_path / "page.html")
    browser.tab_to("Map of the tiles")
    assert readout(browser).startswith(f"Tile {keys['worst_tile']} ")
    browser.press("PageUp", "PageUp", "ArrowRight", "PageDown")
    assert readout(browser).startswith("Tile 9 (IPU 1)")
    assert any(text.startswith("What fills tile 9 ") for text in browser.texts("h3"))
    browser.tab_to("Memory of each tile")
    browser.press("End")
    assert f"{min(keys['tile_bytes']) / keys['bytes_per_tile']:.1%}" in readout(browser)
    browser.tab_to("Temporary memory")
    assert "where the fullest tile peaks" in readout(browser)

    browser.tab_to("Timeline. ")
    browser.press("Home")
    assert re.match(r"IPU 0 .*micro-batch 0", readout(browser))
    browser.press("ArrowDown")
    assert re.match(r"IPU 1 .*idle", readout(browser)), "the second IPU waits while the pipeline fills"
    bubbles = pixels(browser, "Timeline", "faint")
    browser.press(*"+++++")
    assert pixels(browser, "Timeline", "faint") > 1.2 * bubbles

    browser.tab_to("Search ops")
    browser.type("THIRD")
    assert column(browser, "ops", "Layer") == [op["layer"] for op in keys["ops"] if "third" in op["layer"]] != []
    browser.evaluate("document.activeElement.select()")
    browser.type(" ")
    browser.tab_to("Layer")
    layers = sorted((op["layer"] for op in keys["ops"]), key=str.lower)
    for expected in (layers, layers[::-1]):
        browser.press("Enter")
        assert column(browser, "ops", "Layer")[0] == expected[0]


def test_the_theme_follows_the_system_and_the_button(poptorch, browser, tmp_path):
    def brightness():
        return int(browser.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))

    save_layers(tmp_path)
    poptorch("profile", "model.onnx", "--html", "page.html")
    browser.open(tmp_path / "page.html", scheme="dark", width=400)
    assert brightness() < 50 and browser.evaluate("document.documentElement.scrollWidth") == 400
    browser.tab_to("Light theme")
    browser.press("Enter")
    assert brightness() > 200 and pixels(browser, "Timeline", "blue") > 0


def test_a_model_that_does_not_fit_gets_every_file(poptorch, browser, tmp_path):
    save_layers(tmp_path, width=256)
    keys = keys_of(poptorch, "profile model.onnx --tiles 1 --html page.html --trace trace.json --dot graph.dot", 1)
    browser.open(tmp_path / "page.html")
    assert "Does not fit" in browser.texts(".card")[0] and pixels(browser, "Map", "bad") > 100
    assert browser.texts("li")[:-1] == [f"Try {advice}." for advice in keys["advice"]] != []
    assert threads_of(tmp_path / "trace.json") and "digraph" in (tmp_path / "graph.dot").read_text()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--optimizer sgd --accumulate 3",
        "--ipus 2 --option device_iterations=5",
        PIPELINE,
        f"{PIPELINE} --option execution_mode=Sharded",
        f"{PIPELINE} --option execution_mode=Phased",
        f"{PIPELINE} --replicas 2 --option location_optimizer.onChip=0",
        "--optimizer sgd --accumulate 3 --option numIOTiles=32",
        "--optimizer sgd --accumulate 3 --option numIOTiles=32 --option overlapped_inputs=x=accumulation",
    ],
)
def test_the_trace_adds_up_to_the_profile(poptorch, tmp_path, flags):
    save_layers(tmp_path)
    keys = keys_of(poptorch, f"profile model.onnx {flags} --trace trace.json")
    threads = threads_of(tmp_path / "trace.json")
    assert {process for process, _ in threads} == {f"IPU {ipu}" for ipu in range(keys["ipus"])}
    for kind in ("runs", "ops", "activity"):
        end = max(slices[-1]["end"] for (_, thread), slices in threads.items() if thread.startswith(kind))
        assert end == pytest.approx(1e9 * keys["seconds"], abs=1), kind
    computed = sum(it["args"]["cycles"] for slices in threads.values() for it in slices if it["name"] == "compute")
    assert computed == sum(op["compute_cycles"] for op in keys["ops"])
    for stage in keys["stages"]:
        runs = [it["args"] for it in threads[f"IPU {stage['ipu']}", "runs"] if it["name"] == stage["name"]]
        assert [(it["run"], it["cycles"]) for it in runs] == [
            (n, stage["cycles"]) for n in range(keys["micro_batches"])
        ]


def test_bench_sets_each_op_against_its_floor(poptorch, browser, tmp_path):
    save_layers(tmp_path, width=256)
    flags = "--batch-size 128 --steps 3 --per-op --option device_iterations=2 --html page.html --trace trace.json"
    ops = keys_of(poptorch, f"bench model.onnx {flags}")["per_op"]
    products = [op for op in ops if op["op"] == "matmul"]
    assert len(products) == 4
    for op in products:
        assert op["flops"] == pytest.approx(2 * 2 * 128 * 256 * 256, rel=0.01)
        assert 2 * 4 * 256 * 256 < op["bytes"] <= 2 * 4 * (256 * 256 + 2 * 128 * 256)
    slices = threads_of(tmp_path / "trace.json")["CPU", "ops"]
    assert slices[-1]["end"] == pytest.approx(1e6 * sum(op["median_ms"] for op in ops))
    browser.open(tmp_path / "page.html")
    assert column(browser, "ops", "Layer") == [op["layer"] for op in ops]
    assert all(float(share[:-1].replace(",", "")) > 0 for share in column(browser, "ops", "Floor / time"))


def save_data(folder, rows):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, y=x.argmax(1))
    save_layers(folder, ["only"], width=4)


TRAIN = "train model.onnx --input data.npz --labels y --save out.onnx --html page.html"


@pytest.mark.parametrize(("rows", "epochs", "pooled"), [(40, 3, 1), (4, 4201, 4)])
def test_training_draws_its_curves(poptorch, browser, logged_losses, tmp_path, rows, epochs, pooled):
    save_data(tmp_path, rows)
    keys = keys_of(poptorch, f"{TRAIN} --epochs {epochs} --batch-size 8 --validate 0.25 --log log.jsonl --warmup 9")
    browser.open(tmp_path / "page.html")
    updates, _, validation, accuracy = browser.texts(".card strong")
    assert (updates, accuracy) == (f"{keys['steps']:,}", f"{keys['validation_accuracy']:.1%}")
    assert float(validation) == pytest.approx(keys["validation_loss"], rel=1e-3)
    assert pixels(browser, "Loss", "orange") > 100 and pixels(browser, "Learning rate", "green") > 100
    browser.tab_to("Logarithmic")
    browser.press("Enter")
    browser.tab_to("Loss. ")
    browser.press("Home", "ArrowRight")
    step, loss = re.match(r"Update (\d+): loss ([\d.]+)\.", readout(browser)).groups()
    assert int(step) == 2 * pooled
    assert float(loss) == pytest.approx(np.mean(logged_losses()[pooled : 2 * pooled]), rel=1e-3)


def test_a_run_that_diverges_keeps_its_curve(poptorch, browser, tmp_path):
    save_data(tmp_path, 40)
    poptorch(*f"{TRAIN} --steps 100 --optimizer sgd --lr 1000 --weight-decay 1000".split(), status=1)
    browser.open(tmp_path / "page.html")
    assert "Stopped" in browser.texts("dt") and "Loss" in browser.texts("h2")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("command", ["profile", "bench --steps 1"])
def test_names_stay_text(poptorch, browser, tmp_path, command):
    save_layers(tmp_path, HOSTILE)
    (tmp_path / "model.onnx").rename(tmp_path / "<b>&lt;.onnx")
    poptorch(*f"{command} <b>&lt;.onnx --html page.html --trace trace.json --dot graph.dot".split())
    browser.open(tmp_path / "page.html")
    assert browser.texts("h1") == ["<b>&lt;.onnx"] and browser.evaluate("document.title").startswith("<b>&lt;.onnx")
    assert len(browser.texts("script")) == 3 and not browser.texts("img")
    assert {*HOSTILE[:3], r"bell\u{7}line\nfeed\u{2028}turn\u{202e}"} <= set(column(browser, "ops", "Layer"))
    assert set(HOSTILE) <= {it["name"] for slices in threads_of(tmp_path / "trace.json").values() for it in slices}
    assert '\\\\"' not in (tmp_path / "trace.json").read_text(), "Perfetto misreads a string that ends so"

    statement = r'  \w+ -> \w+;|  \w+ \[(?:shape=box, )?label="((?:[^"\\\x00-\x1f]|\\[\\"n])*)"\];'
    found = [re.fullmatch(statement, line) for line in (tmp_path / "graph.dot").read_text().split("\n")[1:-2]]
    assert all(found)
    labels = [json.loads(f'"{it[1]}"').replace("&amp;", "&") for it in found if it[1]]
    assert all(any(label.endswith(name) for label in labels) for name in HOSTILE[:3])


def test_50_000_ops_make_a_small_and_quick_page(poptorch, browser, tmp_path):
    count = 50_000
    names = [f"/model/encoder/layer.{at}/attention/self/query/MatMul" for at in range(count)]
    tensors = ["x", *(f"{name}_output_0" for name in names[:-1]), "y"]
    nodes = [helper.make_node("MatMul", [tensors[at], "w"], [tensors[at + 1]], name=names[at]) for at in range(count)]
    save_model(tmp_path, nodes, [numpy_helper.from_array(np.eye(2, dtype=np.float32), "w")], 2)
    poptorch("profile", "model.onnx", "--tiles", "64", "--html", "page.html", status=1)
    assert (tmp_path / "page.html").stat().st_size < 10_000_000

    start = time.monotonic()
    browser.open(tmp_path / "page.html")
    browser.tab_to("Timeline. ")
    browser.press(*"++++")
    browser.tab_to("Search ops")
    browser.tab_to("Layer")
    browser.press("Enter", "Enter")
    browser.evaluate("document.querySelector('[aria-label=\"Search ops\"]').focus()")
    browser.type("/layer.4999")
    assert column(browser, "ops", "Layer") == [*names[:49_989:-1], names[4999]]
    # Most of this is room for a busy machine.
    assert time.monotonic() - start < 20
    assert browser.evaluate("document.querySelectorAll('*').length") < 2000
