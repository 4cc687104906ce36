//! What the newest opset's own cases leave out: older forms, open shapes, and refusals.

use poptorch_ir::Dim;

use super::*;
use crate::ModelProblem;

#[test]
fn each_opset_has_its_own_semantics() {
    let vector = |values: &[f32]| floats(&[values.len()], values);
    let (signed, grid) = (vector(&[-7.0, 3.0, 9.0]), floats(&[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    let (zeros, ramp) = (filled(&[2, 3, 4], 0.0), floats(&[1, 1, 5], &[1.0, 2.0, 3.0, 4.0, 5.0]));
    for (opset, node, x, expected) in [
        (11, "y = Softmax(x)", &zeros, filled(&[2, 3, 4], 1.0 / 12.0)),
        (13, "y = Softmax(x)", &zeros, filled(&[2, 3, 4], 1.0 / 4.0)),
        (13, "y = Softmax(x) axis=1", &zeros, filled(&[2, 3, 4], 1.0 / 3.0)),
        (7, "y = LogSoftmax(x) axis=0", &zeros, filled(&[2, 3, 4], -(24_f32.ln()))),
        (10, "y = Clip(x) max=6.0", &signed, vector(&[-7.0, 3.0, 6.0])),
        (11, "y = Clip(x,,six)", &signed, vector(&[-7.0, 3.0, 6.0])),
        (11, "y = Clip(x,six)", &signed, vector(&[6.0, 6.0, 9.0])),
        (9, "y = Slice(x) starts=[1] ends=[9] axes=[1]", &grid, floats(&[2, 2], &[2.0, 3.0, 5.0, 6.0])),
        (11, "a,y = Split(x) axis=-1 split=[2,1]", &grid, floats(&[2, 1], &[3.0, 6.0])),
        (13, "a,y = Split(x)", &grid, floats(&[1, 3], &[4.0, 5.0, 6.0])),
        (18, "a,y = Split(x) num_outputs=2", &signed, vector(&[9.0])),
        (11, "y = Squeeze(x) axes=[0]", &ramp, ramp.reshape([1, 5]).unwrap()),
        (11, "y = Unsqueeze(x) axes=[-1]", &signed, signed.reshape([3, 1]).unwrap()),
        (12, "y = ReduceSum(x) axes=[1] keepdims=0", &grid, vector(&[6.0, 15.0])),
        (13, "y = ReduceSum(x,last) keepdims=0", &grid, vector(&[6.0, 15.0])),
        (17, "y = ReduceMean(x) axes=[1]", &grid, floats(&[2, 1], &[2.0, 5.0])),
        (18, "y = ReduceL1(x) noop_with_empty_axes=1", &signed, vector(&[7.0, 3.0, 9.0])),
        (10, "y = Pad(x) pads=[1,-1] value=2.0", &signed, vector(&[2.0, -7.0, 3.0])),
        (10, "y = Pad(x) pads=[-4,2]", &signed, vector(&[0.0])),
        (7, "y = Dropout(x) ratio=0.5", &signed, signed.clone()),
        (12, "y = Dropout(x,zero,yes)", &signed, signed.clone()),
        (12, "y = Dropout(x)", &signed, signed.clone()),
        (13, "y = Gather(x,last) axis=-1", &grid, floats(&[2, 1], &[3.0, 6.0])),
        (
            19,
            "y = AveragePool(x) kernel_shape=[2] strides=[2] ceil_mode=1 count_include_pad=1",
            &ramp,
            floats(&[1, 1, 3], &[1.5, 3.5, 5.0]),
        ),
        (7, "y = MaxPool(x) kernel_shape=[2]", &ramp, floats(&[1, 1, 4], &[2.0, 3.0, 4.0, 5.0])),
    ] {
        let model = Model::new(opset).node(node).initializer("last", &ints(&[-1]));
        let model = model.initializer("six", &filled(&[], 6.0)).initializer("zero", &filled(&[], 0.0));
        let model = model.initializer("yes", &Tensor::scalar(DType::Bool, true));
        let fixed: Vec<_> = x.shape().iter().map(usize::to_string).collect();
        for dims in [fixed.join(","), vec!["?"; fixed.len()].join(",")] {
            assert_close(&run(&model.clone().input("x", &dims).graph(), x), &expected, &format!("{node} on {dims}"));
        }
    }
}

#[test]
fn same_padding_follows_the_input_size() {
    let model = Model::new(11).input("x", "1,1,h,w").initializer("w", &filled(&[1, 1, 3, 3], 1.0));
    let graph = model.node("y = Conv(x,w) strides=[2,2] auto_pad=SAME_UPPER").graph();
    assert_eq!(run(&graph, &filled(&[1, 1, 4, 4], 1.0)), floats(&[1, 1, 2, 2], &[9.0, 6.0, 6.0, 4.0]));
    let expected = floats(&[1, 1, 3, 3], &[4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0]);
    assert_eq!(run(&graph, &filled(&[1, 1, 5, 5], 1.0)), expected);
}

#[test]
fn ignored_labels_are_left_out_of_the_mean() {
    for (ignored, attribute) in [(-100, "ignore_index=-100"), (1, "ignore_index=1")] {
        let model = Model::new(13).input("x", "2,2").initializer("labels", &ints(&[0, ignored]));
        let graph = model.node(&format!("y = SoftmaxCrossEntropyLoss(x,labels) {attribute}")).graph();
        assert_close(&run(&graph, &floats(&[2, 2], &[0.0, 0.0, 5.0, 0.0])), &filled(&[], 2_f32.ln()), attribute);
    }
}

#[test]
fn parts_are_taken_from_a_sequence() {
    let (x, scalar) = (floats(&[5], &[1.0, 2.0, 3.0, 4.0, 5.0]), |value: i64| Tensor::scalar(DType::I64, value));
    let model = |split: &str, position| {
        let model = Model::new(18).input("x", "n").initializer("two", &scalar(2)).initializer("at", &scalar(position));
        model.initializer("sizes", &ints(&[1, 4])).node(&format!("parts = SplitToSequence{split}"))
    };
    for (split, position, expected) in [
        ("(x,two)", 1, floats(&[2], &[3.0, 4.0])),
        ("(x,two)", -1, floats(&[1], &[5.0])),
        ("(x,sizes) keepdims=0", 0, floats(&[1], &[1.0])),
        ("(x,sizes)", 1, floats(&[4], &[2.0, 3.0, 4.0, 5.0])),
        ("(x) keepdims=0", 2, filled(&[], 3.0)),
    ] {
        assert_eq!(run(&model(split, position).node("y = SequenceAt(parts,at)").graph(), &x), expected, "{split}");
    }
    assert!(model("(x,two)", 3).node("y = SequenceAt(parts,at)").graph().evaluate(&[("x", x)]).is_err());
    assert_mentions(&model("(x)", 0).node("y = Neg(parts)").error(), &["Neg of a sequence"]);
    assert_mentions(&model("(x)", 0).node("y = Relu(x)").output("parts").error(), &["output that is a sequence"]);
}

#[test]
fn split_sizes_must_cover_the_axis() {
    let graph = Model::new(11).input("x", "n").node("a,y = Split(x) split=[1,1]").graph();
    let message = graph.evaluate(&[("x", filled(&[3], 0.0))]).unwrap_err().to_string();
    assert_mentions(&message, &["Split `a`", "axis of size 3", "sizes [1, 1]"]);
}

#[test]
fn open_dimensions_are_kept_however_they_are_spelt() {
    let graph = Model::new(13).input("x", "batch,,?,-1,None,0,3").node("y = Relu(x)").graph();
    let expected = [Dim::open("batch"), Dim::Any, Dim::Any, Dim::Any, Dim::Any, Dim::Any, 3.into()];
    assert_eq!(graph.inputs().next().unwrap().1.dims, expected);
}

#[test]
fn everything_unsupported_is_listed_at_once() {
    let model = Model::new(18).input("x", "1,1,4");
    let nodes = [
        "a = StringSplit(x)",
        "b = StringSplit(a)",
        "c = com.example.Relu(b)",
        "d = Relu(c,x) slope=0.1",
        "e,at = Tanh(d)",
        "f = Pad(e,at) mode=spiral",
        "g = ReduceMean(f) axes=[0]",
        "h = Gelu(g)",
        "i = SoftmaxCrossEntropyLoss(h,x) reduction=max",
        "y = Cast(i) to=8",
    ];
    let error = nodes.into_iter().fold(model, Model::node).open().graph().unwrap_err();
    let OnnxError::Load { problem, .. } = error else { panic!("{error}") };
    let ModelProblem::Unsupported(found) = *problem else { panic!("{problem}") };
    let expected = [
        "op StringSplit: 2 times, at `a`, `b`",
        "op com.example.Relu: once, at `c`",
        "Relu with the attribute `slope` at opset 18: once, at `d`",
        "Relu with input 2 at opset 18",
        "Tanh with output 2",
        "Pad with mode=spiral",
        "ReduceMean with the attribute `axes` at opset 18",
        "op Gelu before opset 20",
        "SoftmaxCrossEntropyLoss with reduction=max",
        "strings: once, at `y`",
    ];
    assert_eq!(found.len(), expected.len(), "{found:?}");
    found.iter().zip(expected).for_each(|(found, expected)| assert_mentions(&found.to_string(), &[expected]));
}

#[test]
fn a_long_list_of_unsupported_nodes_is_cut_short() {
    let model = (0..23).fold(Model::new(18).input("x", "1"), |model, at| model.node(&format!("n{at} = Odd(x)")));
    assert_mentions(&model.node("y = Relu(x)").error(), &["23 times, at `n0`, `n1`,", "`n19` and 3 more"]);
}

#[test]
fn a_flag_is_0_or_1() {
    for (node, flag) in [
        ("MaxPool(x) kernel_shape=[2,2]", "ceil_mode=2"),
        ("ReduceMax(x)", "keepdims=2"),
        ("Trilu(x)", "upper=-1"),
        ("IsInf(x)", "detect_negative=3"),
        ("Unique(x)", "sorted=2"),
    ] {
        assert_mentions(&Model::new(18).input("x", "1,1,4,4").node(&format!("y = {node} {flag}")).error(), &[flag]);
    }
}

#[test]
fn invalid_models_are_named() {
    for (opset, node, expected) in [
        (6, "y = Relu(x)", "opset 6"),
        (99, "y = Relu(x)", "opset 99"),
        (13, "y = Relu(ghost)", "node `y` reads `ghost`"),
        (13, "z = Relu(x)", "output reads `y`"),
        (13, "x = Relu(x)", "`x` is defined twice"),
        (13, "y = Add(x)", "Add node `y` lacks input 2"),
        (13, "y = Concat(x)", "lacks `axis`"),
        (13, "y = Softmax(x) axis=0.5", "needs `axis` as Int"),
        (13, "y = MaxPool(x) kernel_shape=[2,2] strides=[2]", "strides [2]"),
        (13, "y = MaxPool(x) kernel_shape=[2,2] pads=[1,1,1,1] auto_pad=VALID", "auto_pad=VALID"),
        (13, "y = Conv(x,x) kernel_shape=[3,3]", "kernel_shape [3, 3]"),
        (13, "y = Gemm(x,x)", "gemm `y` of `x` f32[1,1,4,4]"),
    ] {
        assert_mentions(&Model::new(opset).input("x", "1,1,4,4").node(node).error(), &["model.onnx", expected]);
    }
}

#[test]
fn batch_norm_in_training_mode_updates_its_statistics() {
    for (opset, node, reads, variance) in [
        (15, "y,m,v = BatchNormalization(x,scale,bias,mean,var) momentum=0.75 training_mode=1", None, 3.5),
        (9, "y,m,v,a,b = BatchNormalization(x,scale,bias,mean,var) momentum=0.75", None, 3.5),
        // The specification's biased variance.
        (15, "y,m,v = BatchNormalization(x,scale,bias,mean,var) momentum=0.75 training_mode=1", Some("v"), 3.25),
    ] {
        let mut model = reads.into_iter().fold(Model::new(opset).input("x", "n,1").node(node), Model::output);
        for (name, value) in [("scale", 2.0), ("bias", 1.0), ("mean", 10.0), ("var", 4.0)] {
            model = model.initializer(name, &filled(&[1], value));
        }
        let step = model.graph().evaluate(&[("x", floats(&[2, 1], &[1.0, 3.0]))]).unwrap();
        assert_close(&step.outputs[0].1, &floats(&[2, 1], &[-1.0, 3.0]), node);
        assert_eq!(step.updates, [("mean".into(), filled(&[1], 8.0)), ("var".into(), filled(&[1], variance))]);
    }
}
