"""Times `poptorch run` of BERT-base from the start of the command to its end, and sets its memory beside the weights'.

    python benchmarks/first_result.py target/release/poptorch --folder target/bert

It needs torch, onnx and transformers, and exports the model into the folder unless it is there: by both of PyTorch's
exporters, as one file and with external data. The files are in the page cache when they are timed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

MODEL = "google-bert/bert-base-uncased"
TOKENS = 128
FILES = [f"{exporter}-{form}" for exporter in ("dynamo", "torchscript") for form in ("one-file", "external")]


def export(folder: Path) -> None:
    """Writes each of FILES, the inputs, PyTorch's output and the size of the weights."""
    import numpy as np
    import onnx
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = AutoModel.from_pretrained(MODEL)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            result = self.bert(input_ids=ids, attention_mask=mask)
            return result.last_hidden_state, result.pooler_output

    torch.manual_seed(0)
    model = Encoder().eval()
    ids, mask = torch.randint(30522, (1, TOKENS)), torch.ones(1, TOKENS, dtype=torch.int64)
    mask[:, -8:] = 0
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "inputs.npz", ids=ids.numpy(), mask=mask.numpy())
    with torch.no_grad():
        np.save(folder / "expected.npy", model(ids, mask)[0].numpy())
    for exporter in ("dynamo", "torchscript"):
        whole, split = folder / f"{exporter}-one-file.onnx", folder / f"{exporter}-external.onnx"
        torch.onnx.export(
            model, (ids, mask), whole, input_names=["ids", "mask"], output_names=["hidden", "pooled"],
            dynamo=exporter == "dynamo", external_data=False, verbose=False,
        )  # fmt: skip
        data = split.with_suffix(".data")
        data.unlink(missing_ok=True)
        onnx.save(onnx.load(whole), split, save_as_external_data=True, location=data.name)
    (folder / "weight_bytes").write_text(str(sum(weight.nbytes for weight in model.parameters())))


def run(command: list[str]) -> tuple[float, int]:
    """The seconds that `command` takes, and its peak resident bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def difference(folder: Path) -> float:
    """How far the last run's output is from PyTorch's, relative to the largest value."""
    import numpy as np

    expected = np.load(folder / "expected.npy")
    return float(np.abs(np.load(folder / "out.npz")["hidden"] - expected).max() / np.abs(expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("poptorch", nargs="?", help="the command to time; without it, the files are only exported")
    parser.add_argument("--folder", type=Path, default=Path("target/bert"))
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    folder: Path = args.folder
    if args.poptorch is None:
        export(folder)
        return
    if not (folder / "weight_bytes").exists():
        # A child's peak memory starts from its parent's, so this process never holds the model.
        subprocess.run([sys.executable, __file__, "--folder", str(folder)], check=True)
    weight_bytes = int((folder / "weight_bytes").read_text())
    print(f"{'file':22} {'median s':>8} {'peak MB':>8} {'x weights':>9} {'difference':>10}")
    for name in FILES:
        files = [folder / f"{name}.onnx", "--input", folder / "inputs.npz", "--output", folder / "out.npz"]
        # The first run fills the page cache.
        runs = [run([args.poptorch, "run", *map(str, files)]) for _ in range(args.runs + 1)][1:]
        seconds, peak = statistics.median(seconds for seconds, _ in runs), max(peak for _, peak in runs)
        print(f"{name:22} {seconds:8.2f} {peak / 1e6:8.0f} {peak / weight_bytes:9.2f} {difference(folder):10.1e}")


if __name__ == "__main__":
    main()
