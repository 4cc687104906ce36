"""Writes scale.onnx, the model of the crate's example."""

from pathlib import Path

import onnx

TEXT = """
<ir_version: 10, opset_import: ["": 20]>
scale (float[batch, 2] x) => (float[batch, 2] y) <float[2] w = {1, 1}> { y = Mul(x, w) }
"""

onnx.save(onnx.parser.parse_model(TEXT), Path(__file__).with_name("scale.onnx"))
