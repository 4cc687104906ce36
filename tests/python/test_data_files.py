"""Data as people save it, read by the command and compared with NumPy, Pillow and torchvision."""

import csv
import gzip
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.torch
import samples
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageOps
from torchvision import datasets, transforms

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 4, 4), dtype=np.uint8)
NAMES = np.array(["=cat", "007", "Éléphant"])


@pytest.fixture
def mirror(tmp_path, poptorch):
    """What a model whose input has `shape` is given, under some flags."""

    def seen(shape, *flags, model=None):
        if model is None:
            x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name in "xy")
            graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
            (tmp_path / "mirror.onnx").write_bytes(helper.make_model(graph).SerializeToString())
        poptorch("run", model or "mirror.onnx", "--output", "out.npz", "--input", *flags)
        return np.load(tmp_path / "out.npz")["y"]

    return seen


@pytest.fixture
def train(tmp_path, poptorch, logged_losses):
    (tmp_path / "model.onnx").write_bytes(samples.network())
    np.save(tmp_path / "x.npy", PIXELS[:, None].astype(np.float32) / 255)
    np.save(tmp_path / "y.npy", samples.LABELS)

    def losses(*flags):
        poptorch("train", "model.onnx", "--save", "out.onnx", "--log", "log.jsonl", "--batch-size", 5, *flags)
        return logged_losses()

    return losses


def write_table(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(rows)


def read_table(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_every_format_trains_to_the_same_bits(tmp_path, train):
    expected, order = train("--input", "x.npy", "--labels", "y.npy"), np.argsort(NAMES)
    x, flat = PIXELS[:, None] / 255, PIXELS.reshape(24, 16)
    np.savez_compressed(tmp_path / "odd.bin", x=np.asfortranarray(x.astype(">f8")), y=samples.LABELS[:, None] * 1.0)
    np.save(tmp_path / "bytes.npy", PIXELS)
    (tmp_path / "images-idx3").write_bytes(gzip.compress(samples.idx(PIXELS)))
    (tmp_path / "labels-idx1").write_bytes(samples.idx(samples.LABELS))
    np.savetxt(tmp_path / "bare.csv.gz", np.column_stack([flat, samples.LABELS]), "%d", ",")
    np.savetxt(tmp_path / "x.txt", x.reshape(24, 16))
    np.savetxt(tmp_path / "y.txt", samples.LABELS)
    named = [[at, NAMES[order[label]], *row] for at, (label, row) in enumerate(zip(samples.LABELS, flat, strict=True))]
    write_table(tmp_path / "named.npy", [["Zoo"], [], ["", "Kind", *"abcdefghijklmnop"], *named], delimiter=";")
    for flags in [
        "odd.bin.npz --labels y",
        "bytes.npy --labels y.npy --divide-by 255",
        "images-idx3 --labels labels-idx1 --divide-by 255",
        "bare.csv.gz --labels last --divide-by 255",
        "x.txt --labels y.txt",
        "named.npy --labels kind --divide-by 255",
    ]:
        assert train("--input", *flags.split()) == expected, flags


def test_bytes_are_never_divided_unless_a_flag_says_so(tmp_path, poptorch, mirror):
    np.save(tmp_path / "bytes.npy", PIXELS)
    assert np.array_equal(mirror([16], "bytes.npy"), PIXELS.reshape(24, 16))
    assert "--divide-by 255" in poptorch("run", "mirror.onnx", "--input", "bytes.npy", "--output", "o.npz").stderr


def test_a_run_applies_the_columns_scale_and_classes_of_its_training(tmp_path, poptorch, train):
    rows = [[*row, NAMES[label]] for row, label in zip(PIXELS.reshape(24, 16), samples.LABELS, strict=True)]
    table = [[*"abcdefghijklmnop", "kind"], *rows]
    write_table(tmp_path / "train.csv", table)
    train("--input", "train.csv", "--labels", "kind", "--divide-by", 255, "--mean", 0.5, "--epochs", 30, "--lr", 0.05)
    poptorch("export", "out.onnx", "--output", "exported.onnx")
    write_table(
        tmp_path / "later.csv", [[str(cell).upper() for cell in [at, *row[::-1]]] for at, row in enumerate(table)]
    )
    np.save(tmp_path / "ready.npy", PIXELS[:, None].astype(np.float32) / 255 - 0.5)
    poptorch("run", "out.onnx", "--input", "ready.npy", "--raw", "--output", "expected.npz")
    scores, classes = np.load(tmp_path / "expected.npz")["y"], ["007", "=cat", "Éléphant"]
    assert len(set(scores.argmax(1))) == 3

    for model in ["out.onnx", "exported.onnx"]:
        poptorch("run", model, "--input", "later.csv", "--output", "out.csv")
        found = read_table(tmp_path / "out.csv")
        assert [row["label"] for row in found] == [["'007", "'=cat", "Éléphant"][at] for at in scores.argmax(1)]
        np.testing.assert_allclose([[float(row[f"y[{name}]"]) for name in classes] for row in found], scores, atol=1e-5)

    write_table(tmp_path / "short.csv", [row[1:] for row in table])
    assert "no column `a`" in poptorch("run", "out.onnx", "--input", "short.csv", "--output", "o.csv", status=1).stderr


def test_preprocessing_of_version_1_is_applied(tmp_path, poptorch):
    # It is `y = x`, for two columns that were divided by 2, less [1, 2] and over 4, with the classes `no` and `yes`.
    shutil.copy(samples.ROOT / "tests/fixtures/preprocessing-version-1.onnx", tmp_path / "model.onnx")
    (tmp_path / "x.csv").write_text("b,a\n12,2\n4,18\n")
    poptorch("run", "model.onnx", "--input", "x.csv", "--output", "y.csv")
    assert (tmp_path / "y.csv").read_text() == "label,y[no],y[yes]\nyes,0.0,1.0\nno,2.0,0.0\n"
    later = (tmp_path / "model.onnx").read_bytes().replace(b'"version":1', b'"version":2')
    (tmp_path / "model.onnx").write_bytes(later)
    assert "version 2" in poptorch("run", "model.onnx", "--input", "x.csv", "--output", "y.csv", status=1).stderr


@pytest.fixture
def photos(tmp_path):
    """torchvision's view of a folder with every kind of image, to which hidden entries are then added."""
    random = np.random.default_rng(1)
    (exif := Image.Exif())[0x0112] = 6
    for name, mode, size, extra in [
        ("Zebra/2.png", "RGB", (12, 10), {}),
        ("Zebra/10.PNG", "RGBA", (40, 33), {}),
        ("Zebra/1/deep.bmp", "RGB", (9, 30), {}),
        ("10/grey.png", "L", (25, 25), {}),
        ("10/turned.jpg", "RGB", (48, 32), {"exif": exif, "quality": 100, "subsampling": 0}),
        ("10/palette.png", "P", (20, 20), {}),
        ("9/really a png.jpg", "LA", (7, 6), {"format": "PNG"}),
        ("9/a.webp", "RGB", (21, 17), {"lossless": True}),
        ("9/b.tiff", "RGB", (21, 17), {}),
    ]:
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (*size[::-1], 4), dtype=np.uint8))
        (image if "A" in mode else image.convert("RGB")).convert(mode).save(path, **extra)
    folder = datasets.ImageFolder(tmp_path / "photos", loader=lambda path: ImageOps.exif_transpose(Image.open(path)))
    for name in [".DS_Store", "9/._a.webp", ".ipynb_checkpoints/a.png", "__MACOSX/9/a.png", "9/Thumbs.db", "notes.txt"]:
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"no image")
    return folder


def test_images_come_as_torchvision_gives_them(photos, mirror):
    def expected(*steps, mode="RGB"):
        steps = transforms.Compose([*steps, transforms.ToTensor()])
        return torch.stack([steps(image.convert("RGB").convert(mode)) for image, _ in photos]).numpy()

    # Pillow rounds between its two passes, and JPEG decoders round differently.
    stretch, level = transforms.Resize((10, 12)), 1.01 / 255
    np.testing.assert_allclose(mirror([3, 10, 12], "photos"), expected(stretch), atol=level)
    np.testing.assert_allclose(mirror([10, 12, 3], "photos"), expected(stretch).transpose(0, 2, 3, 1), atol=level)
    np.testing.assert_allclose(mirror([1, 10, 12], "photos"), expected(stretch, mode="L"), atol=level)
    cropped = (expected(transforms.Resize(16), transforms.CenterCrop(14)) - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 2
    flags = ["--crop", 0.875, "--mean", "0.1,0.2,0.3", "--std", 2]
    np.testing.assert_allclose(mirror([3, 14, 14], "photos", *flags), cropped, atol=level / 2)


def test_an_image_folder_trains_with_torchvisions_classes(tmp_path, poptorch, photos, mirror, train):
    np.save(tmp_path / "ready.npy", mirror([1, 4, 4], "photos", "--mean", 0.5))
    np.save(tmp_path / "classes.npy", photos.targets)
    assert train("--input", "ready.npy", "--labels", "classes.npy") == train("--input", "photos", "--mean", 0.5)
    scores = mirror(None, "ready.npy", "--raw", model="out.onnx")
    report = json.loads(poptorch("run", "out.onnx", "--input", "photos", "--output", "out.csv", "--json").stdout)
    assert report["classes"] == photos.classes == ["10", "9", "Zebra"]
    files = [os.path.relpath(path, photos.root) for path, _ in photos.samples]
    found = [(row["file"], row["label"]) for row in read_table(tmp_path / "out.csv")]
    assert found == [(file, photos.classes[at]) for file, at in zip(files, scores.argmax(1), strict=True)]
    np.testing.assert_allclose(mirror(None, f"photos/{files[0]}", model="out.onnx"), scores[:1], atol=1e-6)

    def refusal():
        return poptorch("train", "model.onnx", "--input", "photos", "--save", "out.onnx", status=1).stderr

    (tmp_path / "photos/9/cut.png").write_bytes((tmp_path / "photos/Zebra/2.png").read_bytes()[:80])
    assert "9/cut.png`: it cannot be decoded" in refusal()
    (tmp_path / "photos/empty").mkdir()
    assert "photos/empty`: the folder holds no images" in refusal()


def test_shards_of_a_wrapped_module_in_bf16_load(tmp_path, train, mirror):
    weights = {name: (2 * torch.tensor(value)).bfloat16() for name, value in samples.weights().items()}
    safetensors.torch.save_file({name: value.float() for name, value in weights.items()}, tmp_path / "plain")
    places = {f"module.{name}": f"shard-{at % 2}" for at, name in enumerate(weights)}
    for shard in set(places.values()):
        own = {name: weights[name.removeprefix("module.")] for name, place in places.items() if place == shard}
        safetensors.torch.save_file(own, tmp_path / shard)
    (tmp_path / "index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    own, plain, sharded = (
        mirror(None, "x.npy", *flags, model="model.onnx")
        for flags in [[], ["--weights", "plain"], ["--weights", "index.json"]]
    )
    assert np.array_equal(sharded, plain) and not np.allclose(plain, own)


def test_data_that_is_larger_than_the_memory_trains_and_runs(tmp_path, logged_losses):
    rows, width = 4096, 1 << 16
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (rows, width))
    x[:, -1] = np.arange(rows) / rows
    np.save(tmp_path / "y.npy", np.zeros(rows, np.float32))
    weight = numpy_helper.from_array(np.full((width, 1), 2, np.float32), "w")
    ports = [[helper.make_tensor_value_info(name, 1, ["batch", size])] for name, size in [("x", width), ("y", 1)]]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", *ports, [weight])
    (tmp_path / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    for line in [
        "train model.onnx --labels y.npy --lr 0 --batch-size 16 --save out.onnx --log log.jsonl",
        "run model.onnx --output out.npz",
    ]:
        limited = ["sh", "-c", 'ulimit -d 262144; exec "$@"', "sh", os.path.abspath(os.environ["POPTORCH_BIN"])]
        subprocess.run([*limited, *line.split(), "--input", "x.npy", "--threads", "2"], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "out.npz")["y"][:, 0], 2 * x[:, -1])
    assert np.mean(logged_losses()) == pytest.approx(np.mean(np.square(2 * x[:, -1])), rel=1e-5)
    (tmp_path / "x.npy").unlink()


def test_a_table_labels_images_by_their_names(tmp_path, poptorch, train):
    (tmp_path / "flat").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / f"flat/{number}.png")
    np.save(tmp_path / "sorted.npy", samples.LABELS[sorted(range(24), key=lambda number: f"{number}.png")])
    expected = train("--input", "flat", "--labels", "sorted.npy")
    for name in ["{}.png", "{}", "data\\flat\\{}.png"]:
        rows = [[name.format(number), "uvw"[label]] for number, label in enumerate(samples.LABELS)]
        write_table(tmp_path / "labels.csv", [["file", "kind"], *rows])
        assert train("--input", "flat", "--labels", "labels.csv") == expected, name
    write_table(tmp_path / "labels.csv", [["file", "kind"], *rows[1:]])
    line = "train model.onnx --input flat --save out.onnx --labels"
    assert "`0.png` has 0 rows" in poptorch(*line.split(), "labels.csv", status=1).stderr
    assert "in the order of their names" in poptorch(*line.split(), "y.npy").stderr


def test_an_archive_may_hold_other_arrays(tmp_path, poptorch, train):
    expected, x = train("--input", "x.npy", "--labels", "y.npy"), np.load(tmp_path / "x.npy")
    np.savez(tmp_path / "all.npz", x_test=x[:3], x_train=x, y_train=samples.LABELS, names=NAMES, x=np.array([{}]))
    for labels in ["y_train", "all.npz:y_train"]:
        assert train("--input", "x=all.npz:x_train", "--labels", labels) == expected
    for flags, words in [
        ("all.npz --labels y_train", "pickle"),
        ("all.npz:x_train --labels names", "strings"),
        ("all.npz:z --labels y_train", "choose among `x_test`"),
    ]:
        assert words in poptorch(*f"train model.onnx --save o.onnx --input {flags}".split(), status=1).stderr.lower()


def test_floats_for_a_model_of_bytes_are_not_scaled_by_guess(tmp_path, poptorch, train, mirror):
    np.save(tmp_path / "bytes.npy", PIXELS)
    train("--input", "bytes.npy", "--labels", "y.npy", "--divide-by", 255, "--mean", 0.5)
    expected, line = mirror(None, "bytes.npy", model="out.onnx"), "run out.onnx --input x.npy --output one.npy"
    assert "--divide-by 1 if" in poptorch(*line.split(), status=1).stderr
    poptorch(*line.split(), "--divide-by", 1)
    np.testing.assert_allclose(np.load(tmp_path / "one.npy"), expected, atol=1e-6)
    train("--input", "bytes.npy", "--labels", "y.npy", "--divide-by", 255)
    assert "taken to be divided already" in poptorch(*line.split()).stderr


def test_columns_that_numbers_name_are_found_again(tmp_path, train, mirror):
    table = [[*range(400, 560, 10), "y"], *np.column_stack([PIXELS.reshape(24, 16), samples.LABELS])]
    write_table(tmp_path / "waves.csv", table)
    train("--input", "waves.csv", "--labels", "y")
    write_table(tmp_path / "later.csv", [row[15::-1] for row in table])
    np.save(tmp_path / "plain.npy", PIXELS.astype(np.float32))
    assert np.array_equal(mirror(None, "later.csv", model="out.onnx"), mirror(None, "plain.npy", model="out.onnx"))


def test_one_column_may_have_decimal_commas(tmp_path, mirror):
    (tmp_path / "one.csv").write_text("a\n1,5\n2,25\n3\n")
    assert mirror([1], "one.csv", "--decimal", "comma").tolist() == [[1.5], [2.25], [3]]


def test_a_cut_jpeg_is_refused_and_pixels_that_look_like_text_are_not(tmp_path, poptorch, mirror):
    Image.new("L", (4, 4), ord("A")).save(tmp_path / "grey.pgm")
    np.testing.assert_allclose(mirror([1, 4, 4], "grey.pgm"), np.full((1, 1, 4, 4), ord("A") / 255))
    Image.fromarray(np.tile(PIXELS.reshape(16, 24), (4, 4))).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-300])
    mirror([1, 4, 4], "whole.jpg")
    assert "cut short" in poptorch("run", "mirror.onnx", "--input", "cut.jpg", "--output", "o.npz", status=1).stderr
