"""A spread of the samples in PyTorch's `op_db`. `cargo xtask torch-ops` runs them all."""

from collections import Counter

from op_samples import check_all, operators


def test_samples_agree_or_are_refused():
    verdicts = [(op.full_name, *each[:2]) for op in operators() for each in check_all(op, limit=12)]
    assert [each for each in verdicts if each[1] == "wrong"] == []
    counts = Counter(verdict for _, verdict, _ in verdicts)
    assert counts["agreed"] >= 0.95 * (counts["agreed"] + counts["refused"]) > 1000
