//! Constants, scopes, attributes, the JSON form, and the ops that check settings of their own.

use poptorch_ir::{Builder, Conv, ConvPart, ConvPlan, Dim, Graph, GraphError, Location, MultiConv, Rewriter};
use poptorch_tensor::{DType, Tensor, TensorType};
use serde_json::{Value, json};

use crate::cases::floats;
use crate::text::assert_round_trip;

#[test]
fn constants_are_shared_only_if_type_shape_and_bytes_agree() {
    let long = |last: f32| Tensor::new([101], &[&[0.0; 100][..], &[last]].concat()).unwrap();
    let values = [
        Tensor::scalar(DType::F32, 0.0),
        Tensor::scalar(DType::F32, -0.0),
        Tensor::scalar(DType::I32, 0.0),
        Tensor::new([1], &[0.0_f32]).unwrap(),
        Tensor::scalar(DType::F32, f64::NAN),
        long(1.0),
        long(2.0),
    ];
    let mut g = Builder::new();
    let first = values.clone().map(|value| g.constant(value));
    assert_eq!(g.graph().tensor_count(), values.len());
    assert_eq!(values.clone().map(|value| g.constant(value)), first);
    let mut resumed = Builder::from(g.finish());
    assert_eq!(values.map(|value| resumed.constant(value)), first);
}

#[test]
fn scopes_nest_and_end_and_show_in_errors_with_the_location() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [2, 3]).unwrap();
    let (inner, error) = g.scope("encoder", |g| {
        let inner = g.scope("block", |g| g.linear("fc", x, 3, 4)).unwrap();
        g.set_location(Some(Location::new("model.py", 12)));
        (inner, g.matmul(x, x).unwrap_err())
    });
    g.set_location(None);
    let outer = g.relu(x).unwrap();
    let provenance = |tensor| g.graph().node(g.graph().producer(tensor)).provenance();
    assert_eq!((provenance(inner), provenance(outer)), (Some("encoder/block/fc".into()), None));
    assert!(error.to_string().starts_with("matmul `encoder (model.py:12)` of `x`"), "{error}");
    assert!(g.graph().tensor("fc.weight").is_ok());
    assert_eq!(Location::caller(), Location::new(file!(), line!()));
}

#[test]
fn attributes_are_sorted_go_on_later_ops_and_survive_expansion_and_both_forms() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [2]).unwrap();
    let before = g.neg(x).unwrap();
    g.set_location(Some(Location::new("a b.py", 3)));
    for (key, value) in [("z", "old"), ("a", "1"), ("z", "2")] {
        g.set_attribute("notes", key, value);
    }
    let both = g.exp(x).unwrap();
    g.clear_attribute("notes", "a").unwrap();
    let one = g.abs(x).unwrap();
    for (attribute, key) in [("notes", "a"), ("other", "z")] {
        let expected = GraphError::AttributeNotSet { attribute: attribute.into(), key: key.into() };
        assert_eq!(g.clear_attribute(attribute, key), Err(expected));
    }
    g.clear_attribute("notes", "z").unwrap();
    let after = g.tanh(x).unwrap();
    assert_round_trip(g.graph());

    let graph: Graph = g.finish().expand().unwrap().to_string().parse().unwrap();
    assert!(graph.node(graph.producer(both)).attributes().eq([("notes", "a", "1"), ("notes", "z", "2")]));
    let json: Value = graph.to_json().parse().unwrap();
    let attributes = [before, both, one, after].map(|y| json["nodes"][y.index()]["attributes"].to_string());
    assert_eq!(attributes, ["null", r#"{"notes":{"a":"1","z":"2"}}"#, r#"{"notes":{"z":"2"}}"#, "null"]);
    assert_eq!(json["nodes"][both.index()]["location"], json!({"file": "a b.py", "line": 3}));
}

#[test]
fn the_json_form_holds_the_whole_graph() {
    let text = "
        %x = input f32[batch,?,2]
        %w = weight f32[] = [3.0]
        %c = constant f32[2] = [0.5,-inf]
        %y = leaky_relu %x slope=0.25 @head
        output out %y
        loss %w
        update %w %w";
    let graph: Graph = text.parse().unwrap();
    let expected = json!({
        "version": 1,
        "tensors": [
            {"name": "x", "dtype": "f32", "shape": ["batch", null, 2]},
            {"name": "w", "dtype": "f32", "shape": []},
            {"name": "c", "dtype": "f32", "shape": [2]},
            {"name": "y", "dtype": null, "shape": null},
        ],
        "nodes": [
            {"kind": "input", "inputs": [], "outputs": [0]},
            {"kind": "weight", "inputs": [], "outputs": [1]},
            {"kind": "constant", "inputs": [], "outputs": [2], "values": [0.5, "-inf"]},
            {
                "kind": "op", "inputs": [0], "outputs": [3],
                "name": "leaky_relu", "settings": {"slope": 0.25}, "label": "head",
            },
        ],
        "outputs": [{"name": "out", "tensor": 3}],
        "loss": 1,
        "updates": [{"state": 1, "value": 1}],
    });
    assert_eq!(graph.to_json().parse::<Value>().unwrap(), expected);
    assert!(graph.tensor_names().eq(["c", "out", "w", "x", "y"]));
    assert_eq!(graph.tensor("out"), graph.tensor("y"));
    assert!(matches!(graph.tensor("v"), Err(GraphError::UnknownName { .. })));
    assert_eq!(Graph::default().tensor_names().count(), 0);
}

#[test]
fn zeros_and_ones_count_past_32_bits_and_may_be_empty() {
    let mut g = Builder::new();
    let huge = g.ones(DType::F32, [1 << 16, 1 << 16]).unwrap();
    assert_eq!(g.graph().ty(huge), Some(&TensorType::new(DType::F32, [1 << 16, 1 << 16])));
    let x = g.input("x", DType::F32, [Dim::Any]).unwrap();
    let like_x = g.shape(x).unwrap();
    let rows = [
        (g.slice(huge, [-1, -2], [i64::MAX; 2], [], []), Tensor::new([1, 2], &[1.0_f32; 2])),
        (g.zeros(DType::Bool, [0, 3]), Tensor::from_bools([0, 3], &[])),
        (g.ones(DType::Bool, [2]), Tensor::from_bools([2], &[true; 2])),
        (g.zeros(DType::I32, like_x), Tensor::new([3], &[0_i32; 3])),
    ];
    assert_eq!(g.graph().ty(rows[0].0.clone().unwrap()), Some(rows[0].1.as_ref().unwrap().ty()));
    rows.iter().enumerate().skip(1).for_each(|(at, (y, _))| g.output(&at.to_string(), y.clone().unwrap()).unwrap());
    let results = g.finish().evaluate(&[("x", Tensor::new([3], &[7.0_f32; 3]).unwrap())]).unwrap();
    assert!(results.outputs.into_iter().map(|(_, y)| y).eq(rows.into_iter().skip(1).map(|(_, y)| y.unwrap())));
}

#[test]
fn bad_settings_are_named() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1, 2, 3]).unwrap();
    let open = g.input("open", DType::F32, [Dim::Any]).unwrap();
    let three = g.input("three", DType::F32, [3]).unwrap();
    let (part, hints) = (ConvPart::new(x, x, None, Conv::default()), MultiConv::default);
    let mut multi = |parts: &[ConvPart], hints| g.multi_conv(parts, hints).map(|outputs| outputs[0]);
    for (result, expected) in [
        (multi(&[], hints()), "multi_conv: parts: there are none"),
        (
            multi(std::slice::from_ref(&part), hints().cycle_back_off(f64::NAN)),
            "cycle_back_off: NaN must be from 0 to 1",
        ),
        (multi(&[part.clone(), part.clone().memory_proportion(1.5)], hints()), "memory_proportion: 1.5 in part 2"),
        (multi(&[part.partials(DType::F16)], hints()), "partials: f16 in part 1 is not available"),
        (g.unfold(open, 0, 0, 1), "size: it is 0"),
        (g.unfold(open, 0, 1, 0), "step: it is 0"),
        (g.unfold(x, 2, 4, 1), "size: 4 is more than the 3 elements of axis 2"),
        (g.unfold(x, 3, 1, 1), "there is no axis 3"),
        (g.zeros(DType::F32, [2, -1]), "negative size"),
        (g.ones(DType::F32, [1 << 40, 1 << 40]), "does not fit in memory"),
        (g.prelu(x, three), "slope: [3] does not fit [1,2,3]"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_multi_conv_gives_each_parts_result_and_keeps_its_hints() {
    let mut g = Builder::new();
    let mut constant = |shape: &[usize], values: &[f32]| g.constant(Tensor::new(shape, values).unwrap());
    let (x, bias) = (constant(&[1, 1, 4], &[1.0, 2.0, 4.0, 8.0]), constant(&[1], &[0.5]));
    let (difference, sum) = (constant(&[1, 1, 2], &[-1.0, 1.0]), constant(&[1, 1, 2], &[1.0, 1.0]));
    let parts = [
        ConvPart::new(x, difference, None, Conv::default()),
        ConvPart::new(x, sum, Some(bias), Conv::default().strides(&[2])).memory_proportion(0.25).dithering(),
    ];
    let outputs = g.multi_conv(&parts, MultiConv::default().plan(ConvPlan::Serial)).unwrap();
    let later = g.neg(x).unwrap();
    let attributes = |y| g.graph().node(g.graph().producer(y)).attributes().collect::<Vec<_>>();
    for (key, value) in [("memory_proportion", "0.25"), ("plan", "serial"), ("dithering", "true")] {
        assert!(attributes(outputs[1]).contains(&("multi_conv", key, value)), "{key}");
    }
    assert!(attributes(later).is_empty());
    ["a", "b"].iter().zip(outputs).for_each(|(name, y)| g.output(name, y).unwrap());
    let results: Vec<_> = g.finish().evaluate(&[]).unwrap().outputs.iter().map(|(_, y)| floats(y)).collect();
    assert_eq!(results, [vec![1.0, 2.0, 4.0], vec![3.5, 12.5]]);
}

#[test]
fn a_reapplied_node_follows_its_new_operands() {
    let graph: Graph = "%x = input f32[2]\n%y = relu %x\noutput y %y".parse().unwrap();
    let ids: Vec<_> = graph.nodes().map(|(id, _)| id).collect();
    for (dim, expected) in [(Dim::Fixed(5), Some(TensorType::new(DType::F32, [5]))), (Dim::Any, None)] {
        let mut rewriter = Rewriter::new(&graph);
        let x = rewriter.builder_for(ids[0]).input("x", DType::F32, [dim]).unwrap();
        rewriter.replace(ids[0], &[x]);
        rewriter.reapply(ids[1]).unwrap();
        let new = rewriter.finish().unwrap();
        new.verify().unwrap();
        assert_eq!(new.ty(new.tensor("y").unwrap()), expected.as_ref());
    }
}
