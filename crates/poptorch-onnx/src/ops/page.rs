//! The tables in docs/onnx-ops.md come from the table of ops. `UPDATE_EXPECT=1` refreshes them.

use std::collections::{BTreeMap, BTreeSet};

use expect_test::expect_file;

use super::{TABLES, find};

const MARKER: &str = "<!-- Generated from here on: UPDATE_EXPECT=1 cargo test -p poptorch-onnx -->\n";

/// What the page says of the ops whose gradient is not a plain yes. tests/python/test_onnx_node_cases.py checks it.
const GRADIENTS: &[(&str, &str)] = &[
    (
        "No: its results are integers or booleans",
        "And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater GreaterOrEqual IsInf IsNaN
         Less LessOrEqual Multinomial NonMaxSuppression NonZero Not OptionalHasElement Or Pack SequenceLength Shape Size
         Unpack Xor",
    ),
    (
        "No: it reads only sizes, types or settings",
        "BlackmanWindow Constant ConstantOfShape EyeLike HammingWindow HannWindow MelWeightMatrix RandomNormal
         RandomNormalLike RandomUniform RandomUniformLike SequenceEmpty TfIdfVectorizer",
    ),
    ("No: it is flat between its jumps", "Bernoulli Ceil Floor Hardmax Round Sign"),
    ("No: it works on bits", "BitCast DequantizePacked"),
    ("Yes, for its two values", "OneHot"),
    ("Yes, except for the boxes", "MaxRoiPool RoiAlign"),
    ("Yes, except for sizes, scales and regions", "Resize Upsample"),
    (
        "Straight through",
        "ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul QuantizeLinear
         com.microsoft.DequantizeLinear com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat
         com.microsoft.QAttention com.microsoft.QGemm com.microsoft.QLinearAdd com.microsoft.QLinearAveragePool
         com.microsoft.QLinearConcat com.microsoft.QLinearGlobalAveragePool com.microsoft.QLinearLeakyRelu
         com.microsoft.QLinearMul com.microsoft.QLinearSigmoid com.microsoft.QLinearSoftmax
         com.microsoft.QuantizeLinear",
    ),
    ("Yes, except for the quantised weights", "com.microsoft.MatMulNBits"),
];

#[test]
fn the_page_is_current() {
    let mut gradients = BTreeMap::new();
    for (gradient, ops) in GRADIENTS {
        for op in ops.split_whitespace() {
            assert!(find(op).is_some() && gradients.insert(op, *gradient).is_none(), "{op} is unknown or repeated");
        }
    }
    let mut domains = BTreeMap::<_, BTreeSet<_>>::new();
    for &(op, since, _) in TABLES.iter().copied().flatten() {
        let (domain, name) = op.rsplit_once('.').unwrap_or(("ai.onnx", op));
        let row = (name, since, gradients.get(op).copied().unwrap_or("Yes"));
        assert!(domains.entry(domain).or_default().insert(row), "{op} has two rules");
    }

    let page = expect_file![concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/onnx-ops.md")];
    let mut text = page.data().split_once(MARKER).unwrap().0.to_owned() + MARKER;
    for (domain, rows) in domains {
        text += &format!("\n## `{domain}`\n\n| Op | From opset | Gradient |\n|---|---|---|\n");
        text.extend(rows.iter().map(|(name, since, gradient)| format!("| {name} | {since} | {gradient} |\n")));
    }
    page.assert_eq(&text);
}
