"""How long `poptorch fit` takes on real models and what it finds, and whether a CPU budget holds. It needs Linux.

    cargo build --release && cargo xtask python benchmarks/fit.py [CASE...]

The models have random weights, and are exported once into the folder.
"""

import argparse
import json
import subprocess
import time
import tomllib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import bert, vision
from torch import nn


class Gpt2(nn.Module):
    """The smallest GPT-2, with its head tied to its embedding."""

    def __init__(self) -> None:
        super().__init__()
        import transformers

        config = transformers.AutoConfig.for_model("gpt2", use_cache=False, attn_implementation="eager")
        self.model = transformers.GPT2LMHeadModel(config)  # type: ignore[arg-type]

    def forward(self, words: torch.Tensor) -> Any:
        return self.model(words, attention_mask=torch.ones_like(words)).logits


WORDS, IMAGES = torch.zeros(2, 128, dtype=torch.int64), torch.zeros(2, 3, 224, 224)
#: The model, an input, and the flags of its training.
SEARCHES = {
    "bert-base": (lambda: bert(768, 12), WORDS, "--optimizer adamw"),
    "resnet-50": (lambda: vision("resnet50"), IMAGES, "--optimizer sgd --momentum 0.9"),
    "gpt-2": (Gpt2, WORDS, "--optimizer adamw"),
}
BATCH = 64
#: Each batch size, and its budget as a share of what the plain run is measured to take.
BUDGETS = [(16, 0.95), (64, 0.7)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(SEARCHES)}, train-minilm")
    parser.add_argument("--command", type=Path, default=Path("target/release/poptorch"))
    parser.add_argument("--folder", type=Path, default=Path("target/fit"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    command = Command(args.command.resolve(), args.folder)
    for name in args.cases or [*SEARCHES, "train-minilm"]:
        budget(command) if name == "train-minilm" else search(command, name)


class Command:
    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program, folder

    def __call__(self, line: str) -> dict[str, Any]:
        """Its JSON, with the `wall` seconds and the `resident` bytes that it took."""
        words = ["/usr/bin/time", "--format=%M", "--output=resident", str(self.program), *line.split(), "--json"]
        start = time.perf_counter()
        done = subprocess.run(words, cwd=self.folder, stdout=subprocess.PIPE, check=False)
        seconds, kibibytes = time.perf_counter() - start, (self.folder / "resident").read_text().split()[-1]
        return {**json.loads(done.stdout), "wall": seconds, "resident": 1024 * int(kibibytes)}

    def export(self, name: str, build: Any, example: torch.Tensor) -> None:
        if not (path := self.folder / f"{name}.onnx").exists():
            axes = {"x": {0: "batch"}}
            with warnings.catch_warnings(action="ignore"):
                # Folding would merge the batch norms into the convolutions, and untie the head.
                settings: dict[str, Any] = {"dynamic_axes": axes, "dynamo": False, "do_constant_folding": False}
                torch.onnx.export(build().eval(), (example,), path, input_names=["x"], **settings)


def search(command: Command, name: str) -> None:
    build, example, flags = SEARCHES[name]
    command.export(name, build, example)
    found = command(f"fit {name}.onnx {flags} --batch-size {BATCH} --save-options {name}.toml")
    print(
        f"{name}: {found['wall']:.1f} s for {found['plans_tried']} plans: {found['plan']}",
        *found["reasons"],
        sep="\n  ",
    )
    profile = f"profile {name}.onnx {flags}"
    again = command(f"{profile} --options {name}.toml")
    if not again["fits"] or (again["cycles"], again["tile_bytes"]) != (found["cycles"], found["tile_bytes"]):
        raise SystemExit("`profile` does not confirm the plan")
    ipus, layers = found["ipus"], len(tomllib.loads((command.folder / f"{name}.toml").read_text())["placement"])
    places = ",".join(str(layer * ipus // layers) for layer in range(layers))
    batches = f"--batch-size {found['batch_size']} --accumulate {found['micro_batches']}"
    even = command(f"{profile} {batches} --ipus {ipus} --option placement={places}")
    for label, plan in [("plan", found), ("even split", even)]:
        print(f"  {label}: {1e3 * plan['seconds']:.1f} ms, {plan['max_tile_bytes'] / plan['bytes_per_tile']:.0%} full")


def budget(command: Command) -> None:
    command.export("minilm", lambda: bert(384, 6), WORDS[:, :64])
    random = np.random.default_rng(0)
    np.savez(command.folder / "words.npz", x=random.integers(30522, size=(64, 64)), y=random.integers(2, size=64))
    train = "train minilm.onnx --input words.npz --labels y --steps 8 --save out.onnx --log log"

    def run(flags: str) -> tuple[dict[str, Any], Any]:
        outcome, lines = command(f"{train} {flags}"), (command.folder / "log").read_text().splitlines()
        return outcome, np.array([json.loads(line)["loss"] for line in lines])

    for rows, share in BUDGETS:
        plain, losses = run(f"--batch-size {rows}")
        print(f"train-minilm on {rows} rows: plain, {plain['resident'] >> 20} MiB resident, {plain['wall']:.1f} s")
        limit = int(share * plain["resident"])
        lean, own = run(f"--batch-size {rows} --max-memory {limit}")
        print(
            f"  within {limit >> 20} MiB: {lean['plan']}; {lean['peak_bytes'] >> 20} planned, "
            f"{lean['resident'] >> 20} resident, {lean['wall']:.1f} s, losses within {abs(own - losses).max():.1e}"
        )


if __name__ == "__main__":
    main()
