//! Every op, primitive and scalar function.

use poptorch_compiler::{Builder, DType, Dim, Graph, Order, Tensor, TensorId, TensorType};
use poptorch_ir::{
    Attention, Border, Combine, ConvTranspose, Interpolation, LayerNorm, Recurrent, RecurrentOperands, Resize, Rewriter,
};
use poptorch_onnx::Export;
use poptorch_primitive::{BinaryOp, Term, UnaryOp};
use poptorch_tests::{Built, Case, floats};

use crate::{assert_survives, read_back};

/// The ops that may have no form in the opset.
const UNWRITTEN: [&str; 3] = ["bit_cast", "pool_regions", "suppress"];

/// Each case of the ops' own fixtures in `dtype`, but for those that draw random numbers or that ONNX cannot express.
fn fixtures(dtype: DType) -> impl Iterator<Item = (String, Graph)> {
    let cases = include_str!("../../../crates/poptorch-ir/tests/ir/fixtures/ops.txt").split("\n\n");
    cases.filter_map(move |case| {
        let mut text = case.trim_start_matches("kink").replace(" f64[", &format!(" {dtype}["));
        let results = (0..).take_while(|at| case.contains(&format!("%y{at}")));
        text.extend(results.map(|at| format!("\noutput y{at} %y{at}")));
        let graph: Graph = text.parse().ok().filter(|_| !case.contains("= random ") && !case.contains("\"always\""))?;
        let refusal = read_back(&Export::new(&graph)).err().map(|error| error.to_string());
        if refusal.is_some_and(|refusal| refusal.contains("nothing to build it from")) {
            assert!(UNWRITTEN.iter().any(|op| text.contains(&format!("= {op} "))), "{text}");
            return None;
        }
        Some((text, graph))
    })
}

#[test]
fn every_fixture_survives_as_an_op_and_as_primitives() {
    for dtype in [DType::F64, DType::F32] {
        let cases: Vec<_> = fixtures(dtype).collect();
        assert!(cases.len() > 200, "only {} cases of {dtype}", cases.len());
        for (text, graph) in cases {
            assert_survives(&text, &graph, &[]);
            // A determinant expands to a call of the library's own code.
            if !text.contains("= det ") {
                assert_survives(&format!("expanded {text}"), &graph.specialise(&[]).unwrap().expand().unwrap(), &[]);
            }
        }
    }
}

#[test]
fn a_fixture_with_open_dimensions_survives_or_asks_for_fixed_ones() {
    let (mut open, mut refused) = (0, 0);
    for (text, graph) in fixtures(DType::F32) {
        let Some((x, state)) = graph.states().next().filter(|(_, state)| state.ty.shape.rank() > 0) else { continue };
        let dims = [Dim::open("batch")].into_iter().chain(state.ty.shape[1..].iter().map(|&size| size.into()));
        let mut rewriter = Rewriter::new(&graph);
        let input = rewriter.builder_for(graph.producer(x)).input("x", state.ty.dtype, dims).unwrap();
        rewriter.bind(x, input);
        graph.nodes().filter(|(id, _)| *id != graph.producer(x)).for_each(|(id, _)| rewriter.reapply(id).unwrap());
        let graph = rewriter.finish().unwrap();
        match read_back(&Export::new(&graph)) {
            Ok(_) => open += 1,
            Err(error) => {
                assert!(error.to_string().ends_with("specialise the graph first"), "{error}\n{text}");
                refused += 1;
                continue;
            }
        }
        assert_survives(&format!("open {text}"), &graph, &[("x", state.value().unwrap())]);
    }
    assert!(open > 3 * refused, "{open} cases stay open and {refused} do not");
}

#[test]
fn every_scalar_function_survives_on_every_type_that_it_takes() {
    let floats = [-2.5, -1.0, -0.3, -1e-9, 0.0, 1e-9, 0.5, 1.0, 1.5, 2.0, 3.99];
    let whole = [-128, -9, -2, -1, 1, 2, 3, 7, 64, 65, 127];
    let (a, b) = (Term::arg(0), Term::arg(1));
    let unary = UnaryOp::ALL.iter().map(|&op| (op.name(), a.unary(op)));
    for (name, term) in unary.chain(BinaryOp::ALL.iter().map(|&op| (op.name(), a.binary(op, &b)))) {
        let mut types = 0;
        for &dtype in DType::ALL {
            let values =
                (0..floats.len()).map(|at| if dtype.is_float() { floats[at].into() } else { whole[at].into() });
            let column = Tensor::from_scalars(TensorType::new(dtype, [floats.len(), 1]), values).unwrap();
            let given = [("a", column.clone()), ("b", column.reshape([floats.len()]).unwrap())];
            let mut g = Builder::new();
            let inputs = given.clone().map(|(name, x)| g.input(name, dtype, x.shape().iter().copied()).unwrap());
            // A formula rounds more often than one function does, which shows in 16 bits.
            let is_rounded = dtype.is_float() && dtype.size() == 2 && ["log1p", "expm1"].contains(&name);
            if let (Ok(y), false) = (g.map(&inputs, std::slice::from_ref(&term)), is_rounded) {
                g.output("y", y[0]).unwrap();
                assert_survives(&format!("{name} of {dtype}"), g.graph(), &given);
                types += 1;
            }
        }
        assert!(types > 0, "{name}");
    }
}

type Layer = fn(&mut Case, TensorId) -> Built;

fn indices(g: &mut Case, shape: &[usize]) -> TensorId {
    let values: Vec<_> = (0..shape.iter().product::<usize>() as i64).map(|at| at * 2 % 3 - 1).collect();
    g.constant(Tensor::new(shape, &values).unwrap())
}

fn recurrent(g: &mut Case, x: TensorId, layer: Recurrent, [directions, gates]: [usize; 2]) -> Built {
    let operands = RecurrentOperands::new(g.w(&[directions, gates * 3, 4]), g.w(&[directions, gates * 3, 3]));
    let (operands, x) =
        (operands.bias(g.w(&[directions, gates * 6])), g.reshape_with(x, [0, -1, 4], poptorch_ir::ZeroSize::Copied)?);
    Ok(g.recurrent(x, operands, layer)?[0])
}

/// Each takes `[batch, 4, length, 4]`.
const LAYERS: &[(&str, Layer)] = &[
    ("attention", |g, x| g.attention([x, x, x], &[], Attention::default().causal(0))),
    ("masked attention", |g, x| {
        let (shared, first) = (g.slice(x, [0], [2], [1], [])?, g.slice(x, [0], [1], [3], [])?);
        let zero = g.constant(Tensor::scalar(DType::F32, 0.0));
        let mask = g.less(zero, first)?;
        g.attention([x, shared, shared], &[mask], Attention::default().causal(1).softcap(2.0))
    }),
    ("layer_norm", |g, x| {
        let (scale, bias) = (g.w(&[4]), g.w(&[4]));
        g.layer_norm(x, Some(scale), Some(bias), LayerNorm::default())
    }),
    ("layer_norm with no scale", |g, x| g.layer_norm(x, None, None, LayerNorm::default().first_axis(2))),
    ("rms_norm of channels", |g, x| g.rms_norm(x, None, LayerNorm::default().axes(&[1]))),
    ("einsum", |g, x| g.einsum("bhid,bhjd->bij", &[x, x])),
    ("lstm", |g, x| recurrent(g, x, Recurrent::lstm().bidirectional().batch_first(), [2, 4])),
    ("gru", |g, x| recurrent(g, x, Recurrent::gru().backward(), [1, 3])),
    ("lstm in PyTorch's order", |g, x| recurrent(g, x, Recurrent::lstm().pytorch_order(), [1, 4])),
    ("gru in PyTorch's order", |g, x| recurrent(g, x, Recurrent::gru().pytorch_order(), [1, 3])),
    ("resize", |g, x| g.resize(x, [7, 9], Resize::new(Interpolation::Linear))),
    ("conv_transpose", |g, x| {
        let filters = g.w(&[4, 2, 3, 3]);
        g.conv_transpose(x, filters, None, ConvTranspose::default().strides(&[2]).padding(1).output_padding(&[1]))
    }),
    ("pad_with", |g, x| g.pad_with(x, [0, 0, 1, 2, 0, 0, 2, 1], Border::Reflect)),
    ("top_k", |g, x| Ok(g.top_k(x, [2], -1, Order::Descending)?.0)),
    ("sort", |g, x| Ok(g.sort(x, 2, Order::Ascending)?.1)),
    ("gather_nd", |g, x| {
        let at = indices(g, &[3, 2]);
        g.gather_nd(x, at, 0)
    }),
    ("scatter", |g, x| {
        let at = indices(g, &[2, 2]);
        let updates = g.gather(x, at, 1)?;
        g.scatter(x, at, updates, 1, Combine::Add)
    }),
    ("triu", |g, x| g.triu(x, [1])),
    ("compress", |g, x| {
        let (flat, zero) = (g.reshape(x, [-1])?, g.constant(Tensor::scalar(DType::F32, 0.0)));
        let is_positive = g.less(zero, flat)?;
        g.compress(flat, is_positive, 0)
    }),
    ("repeat", |g, x| {
        let w = g.w(&[4, 4]);
        Ok(g.repeat(3, &[x], |g, trip, carried| {
            let (product, trip) = (g.matmul(carried[0], w)?, g.cast(trip, DType::F32)?);
            Ok(vec![g.add(product, trip)?])
        })?[0])
    }),
    ("if_else", |g, x| {
        let (total, zero) =
            (g.reduce_sum(x, [], poptorch_ir::ReducedAxes::Drop)?, g.constant(Tensor::scalar(DType::F32, 0.0)));
        let is_negative = g.less(total, zero)?;
        Ok(g.if_else(is_negative, |g| Ok(vec![g.softmax(x, 2)?]), |_| Ok(vec![x]))?[0])
    }),
];

#[test]
fn layers_keep_their_dimensions_open() {
    for (name, layer) in LAYERS {
        let mut g = Case::new(DType::F32);
        let x = g.input("x", DType::F32, [Dim::open("batch"), 4.into(), Dim::open("length"), 4.into()]).unwrap();
        layer(&mut g, x).and_then(|y| g.output("y", y)).unwrap();
        for (seed, [batch, length]) in (0..).zip([[3, 5], [2, 3], [5, 4]]) {
            assert_survives(name, g.graph(), &[("x", floats(DType::F32, &[batch, 4, length, 4], seed))]);
        }
        let copy = read_back(&Export::new(g.graph())).unwrap();
        assert!(copy.inputs().map(|(_, input)| input).eq(g.graph().inputs().map(|(_, input)| input)), "{name}");
    }
}
