"""The `onnx` package's own node cases: each gives the right result or is refused by name, and has the right slope."""

import os
import re
from collections import defaultdict
from pathlib import Path

import node_cases
import node_gradients
import pytest

PAGE = Path(__file__).parents[2] / "docs/onnx-ops.md"


@pytest.fixture(scope="module")
def binary():
    return Path(os.environ["POPTORCH_BIN"]).resolve()


@pytest.fixture(scope="module")
def cases():
    return node_cases.plain_cases()


@pytest.fixture(scope="module")
def slopes(cases, binary):
    """Each case that has a slope to measure, with its verdict and the reason."""
    chosen = list(filter(node_gradients.is_suitable, cases))
    return [(case, *found) for case, found in zip(chosen, node_gradients.check_all(chosen, binary), strict=True)]


def expected_refusal(case):
    """What the message must name, if the case is beyond the documented limits."""
    node, opset = case.model.graph.node[0], case.model.opset_import[0].version
    if node.domain == "ai.onnx.ml":
        return f"op ai.onnx.ml.{node.op_type}"
    if node.op_type == "ImageDecoder":
        return "op ImageDecoder"
    return f"opset {opset}" if node.domain == "" and opset < 7 else None


def test_every_case_passes_or_is_refused_for_a_known_limit(cases, binary):
    verdicts, surprises = node_cases.check_all(cases, binary), []
    for case, (verdict, reason) in zip(cases, verdicts, strict=True):
        words = expected_refusal(case)
        if not (verdict == "refused" and words in reason if words else verdict == "passed"):
            surprises.append(f"{case.name} is {verdict}: {reason[:300]}")
    assert surprises == []
    assert sum(verdict == "passed" for verdict, _ in verdicts) > 0.99 * len(cases)


def test_every_gradient_follows_finite_differences(slopes):
    assert [f"{case.name} is {found}: {why}" for case, found, why in slopes if found in ("wrong", "refused")] == []


def test_the_page_of_ops_says_which_have_a_gradient(slopes):
    standard = PAGE.read_text().split("## `ai.onnx`")[1].split("\n## ")[0]
    stated = dict(re.findall(r"^\| (\w+) \| \d+ \| (Yes|No|Straight through)", standard, re.MULTILINE))
    verdicts = defaultdict(set)
    for case, verdict, _ in slopes:
        verdicts[case.model.graph.node[0].op_type].add(verdict)
    measured = {
        op: "Yes" if "right" in found else "No" if found == {"flat"} else None for op, found in verdicts.items()
    }
    assert measured == {op: stated[op] for op in measured}
    assert len(measured) > len(stated) / 2
