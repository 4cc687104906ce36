"""The example in docs/python.md runs, and does what the page says."""

import re
from pathlib import Path


def test_the_wrapping_example_learns():
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    names = {}
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert (names["scores"].argmax(1) == names["labels"]).all()
