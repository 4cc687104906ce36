//! The text form.

use std::collections::BTreeSet;

use poptorch_ir::{Builder, Dim, Graph, Rewriter};
use poptorch_tensor::{DType, Tensor};

use crate::cases::{Case, cases};

pub(crate) fn assert_round_trip(graph: &Graph) {
    let text = graph.to_string();
    let parsed: Graph = text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"));
    parsed.verify().unwrap();
    assert_eq!(parsed.to_string(), text);
    for ((_, new), (_, old)) in parsed.nodes().zip(graph.nodes()) {
        assert_eq!((new.kind(), new.inputs(), new.label()), (old.kind(), old.inputs(), old.label()), "{text}");
    }
}

/// The primitives of the case's op and of its gradients.
fn primitives(case: &Case) -> Graph {
    let (mut rewriter, (id, node)) = (Rewriter::new(&case.graph), case.op());
    case.graph.nodes().for_each(|(id, _)| rewriter.expand(id).unwrap());
    if case.graph.ty(node.outputs()[0]).unwrap().dtype.is_float() {
        let dy = [Some(rewriter.get(node.outputs()[0]))];
        for (input, _) in node.inputs().iter().enumerate().filter(|(_, x)| case.graph.state(**x).is_some()) {
            rewriter.gradient(id, input, &dy).unwrap();
        }
    }
    rewriter.finish().unwrap()
}

#[test]
fn every_op_and_primitive_parses_back() {
    let mut names = BTreeSet::new();
    for case in cases() {
        let primitives = primitives(&case);
        assert_round_trip(&case.graph);
        assert_round_trip(&primitives);
        names.extend(primitives.nodes().filter_map(|(_, node)| Some(node.primitive()?.name())));
    }
    let all = "assemble call conv conv_filter_grad conv_input_grad cross_entropy gather map matmul pool pool_grad \
               random reduce scatter_add softmax view argsort bit_cast gather_elements iota scan scatter";
    assert_eq!(names, all.split(' ').collect());
}

#[test]
fn awkward_names_and_values_parse_back() {
    let mut g = Builder::new();
    for name in ["", "7", "a b", "\"quoted\"\n", "größe", "onnx::Gemm_1", "/fc/Add"] {
        let x = g.input(name, DType::F32, [Dim::open(name), Dim::Any, 2.into()]).unwrap();
        g.set_label(Some(name));
        let y = g.leaky_relu(x, 0.1 + 0.2).unwrap();
        g.suggest_name(y, name);
        g.output(name, y).unwrap();
    }
    let extremes = Tensor::new([6], &[f64::NAN, f64::NEG_INFINITY, -0.0, 1e-40, 0.1, f64::MAX]).unwrap();
    for &dtype in DType::ALL {
        g.constant(extremes.cast(dtype).unwrap());
    }
    let state = g.buffer("state", Tensor::scalar(DType::F32, 1.0)).unwrap();
    g.set_loss(state).unwrap();
    g.update(state, state).unwrap();
    assert_round_trip(g.graph());
}

#[test]
fn bad_text_is_named_with_its_line() {
    for (line, expected) in [
        ("return %x", "a line starts with `%`, `output`, `loss` or `update`, not `return`"),
        ("%y = frobnicate %x", "there is no op `frobnicate`"),
        ("%y = relu %z", "`%z` is used before it is defined"),
        ("%x = relu %x", "`%x` is defined twice"),
        ("%y %z = relu %x", "`relu` has 1 outputs but 2 are named"),
        ("%y = relu %x %x", "it takes 1 operands but was given 2"),
        ("%y = relu %x slope=1.0", "these are not the attributes of `relu`"),
        ("%y = flatten %x", "these are not the attributes of `flatten`"),
        ("%y = relu %x : f32[3]", "`relu` gives f32[2], not f32[3]"),
        ("%y = constant f32[2]", "a constant needs its values"),
        ("%y = constant f32[1] = [one]", "a number"),
        ("%y = weight f32[n]", "only an input can have open dimensions"),
        ("%y = input f33[2]", "f33"),
        ("%y = prim.view %x reshape=[3]", "[2] holds 2 elements but [3] holds 3"),
        ("output y %x %x", "expected the end of the line at `%x`"),
    ] {
        let message = format!("%x = input f32[2]\n\n{line}").parse::<Graph>().unwrap_err().to_string();
        assert!(message.starts_with("line 3: ") && message.contains(expected), "{line}: {message}");
    }
}

/// Cuts each line of ops and primitives short, drops each operand, and replaces each number.
#[test]
fn damaged_text_gives_an_error_or_a_sound_graph() {
    let mut seen = BTreeSet::new();
    for graph in cases().flat_map(|case| [primitives(&case), case.graph]) {
        let text = graph.to_string();
        let lines: Vec<_> = text.lines().collect();
        for (id, node) in graph.nodes().filter(|(_, node)| !node.inputs().is_empty()) {
            if !seen.insert((node.kind().name(), node.primitive().is_some(), node.inputs().len())) {
                continue;
            }
            let (before, line) = (lines[..id.index()].join("\n"), lines[id.index()]);
            let line = line.split(" : ").next().unwrap();
            let mut damaged: Vec<_> = (0..line.len()).map(|end| line[..end].to_string()).collect();
            damaged.extend(line.split(' ').map(|word| line.replacen(&format!(" {word}"), "", 1)));
            for (at, _) in line.match_indices(|character: char| character.is_ascii_digit()) {
                let numbers =
                    ["0", "1", "9", "-1", "9223372036854775807", "-9223372036854775808", "18446744073709551615"];
                damaged.extend(numbers.map(|number| format!("{}{number}{}", &line[..at], &line[at + 1..])));
            }
            for line in damaged {
                let parsed = std::panic::catch_unwind(|| format!("{before}\n{line}").parse::<Graph>());
                if let Ok(graph) = parsed.unwrap_or_else(|_| panic!("{before}\n{line}")) {
                    graph.verify().unwrap();
                }
            }
        }
    }
}

#[test]
fn a_pass_that_changes_a_type_is_caught_at_the_line() {
    let graph: Graph = "%x = input f32[2]\n%z = input f32[3]\n%y = relu %x\noutput \"y\" %y".parse().unwrap();
    graph.verify().unwrap();
    let nodes: Vec<_> = graph.nodes().map(|(id, node)| (id, node.outputs()[0])).collect();
    let mut rewriter = Rewriter::new(&graph);
    rewriter.copy(nodes[1].0);
    rewriter.bind(nodes[0].1, rewriter.get(nodes[1].1));
    rewriter.copy(nodes[2].0);
    let message = rewriter.finish().unwrap().verify().unwrap_err().to_string();
    assert!(message.contains("f32[3]") && message.contains("%y = relu %z : f32[2]"), "{message}");
}
