"""The examples run, and learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

EXAMPLES = Path(__file__).parents[3] / "crates/poptorch-py/examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example, and returns each epoch's loss and then the accuracy."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(r"(?:loss|accuracy) (\S+)", capsys.readouterr().out)]

    return run


def test_digits_are_learnt(run):
    *_, accuracy = run("mnist.py", "--epochs", 1)
    assert accuracy > 0.9


def test_a_small_distilbert_is_fine_tuned_and_saved(run, tmp_path):
    words = sorted(set(re.findall("[a-z]+", (EXAMPLES / "distilbert.py").read_text())))
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), dim=32, hidden_dim=64, n_layers=1, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    tokenizer = transformers.DistilBertTokenizer(vocab=vocabulary)
    tokenizer.save_pretrained(tmp_path)

    *losses, _ = run("distilbert.py", "--model", tmp_path, "--epochs", 8, "--lr", 5e-3, "--save", tmp_path / "new")
    assert losses[0] > 0.5 > 0.2 > losses[-1]
    trained = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "new")
    with torch.no_grad():
        scores = trained(**tokenizer(["the film was awful", "the film was great"], return_tensors="pt")).logits
    assert scores.argmax(1).tolist() == [0, 1]
