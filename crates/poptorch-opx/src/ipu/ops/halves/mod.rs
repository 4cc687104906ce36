//! Keeps 16-bit floats in 16 bits.
//!
//! The passes make all arithmetic `f32`, with conversions around it. A vertex widens as it loads and rounds as it
//! stores, so those conversions need neither work nor memory of their own.

mod separate;

use poptorch_ir::{Graph, TensorId};
use poptorch_primitive::{Expr, ExprNode, Primitive};
use poptorch_tensor::DType;

pub(in crate::ipu) use separate::separate;

/// For each tensor, by index, the 16-bit type in which it is kept although the graph says `f32`.
///
/// Either all its values came from that type, or all its readers round to it.
pub(in crate::ipu) fn narrow_types(graph: &Graph) -> Vec<Option<DType>> {
    let (stored, mut narrow) = (stored_types(graph), vec![None; graph.tensor_count()]);
    for &tensor in graph.nodes().flat_map(|(_, node)| node.outputs()) {
        narrow[tensor.index()] = Some(stored[tensor.index()]).filter(|&stored| stored != dtype(graph, tensor));
    }
    narrow
}

fn stored_types(graph: &Graph) -> Vec<DType> {
    let needs = needs(graph);
    let mut stored = vec![DType::F32; graph.tensor_count()];
    for (_, node) in graph.nodes() {
        let of_input = |input: &TensorId| stored[input.index()];
        let inherited = match node.primitive() {
            Some(Primitive::View(_) | Primitive::Gather(_)) => Some(of_input(&node.inputs()[0])),
            Some(Primitive::Map(map)) if is_conversion(&map.expr) => Some(of_input(&node.inputs()[0])),
            Some(Primitive::Assemble(_)) => {
                node.inputs().iter().map(of_input).reduce(|a, b| if a == b { a } else { DType::F32 })
            }
            _ => None,
        };
        // Sums that are built up in their output would be rounded at every term.
        let writes_once = matches!(
            node.primitive(),
            Some(Primitive::Map(_) | Primitive::Pool(_) | Primitive::Softmax(_) | Primitive::CrossEntropy(_))
        );
        for &output in node.outputs() {
            stored[output.index()] = match (dtype(graph, output), needs[output.index()], inherited) {
                (DType::F32, Need::Variable, _) => DType::F32,
                (DType::F32, _, Some(narrow)) if narrow.is_half() => narrow,
                (DType::F32, Need::Rounded(narrow), _) if writes_once => narrow,
                (own, ..) => own,
            };
        }
    }
    stored
}

/// What the readers of an `f32` tensor ask of it.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    /// Its values after rounding to this type.
    Rounded(DType),
    /// Its exact values.
    Values,
    /// A variable of its own type, as the host and functions do.
    Variable,
}

impl Need {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, need) | (need, Self::Nothing) => need,
            (Self::Variable, _) | (_, Self::Variable) => Self::Variable,
            _ if self == other => self,
            _ => Self::Values,
        }
    }
}

fn needs(graph: &Graph) -> Vec<Need> {
    let mut needs = vec![Need::Nothing; graph.tensor_count()];
    graph.results().for_each(|result| needs[result.index()] = Need::Variable);
    for (_, node) in graph.nodes().rev() {
        for (number, input) in node.inputs().iter().enumerate() {
            let need = match node.primitive() {
                Some(Primitive::View(_)) => needs[node.outputs()[0].index()],
                Some(Primitive::Map(map)) => need_of(&map.expr, number),
                Some(Primitive::Reduce(reduce)) => need_of(&reduce.expr, number),
                Some(Primitive::Contraction(product)) if number >= 2 => need_of(&product.epilogue, number - 1),
                Some(Primitive::Call(_)) | None => Need::Variable,
                Some(_) => Need::Values,
            };
            needs[input.index()] = needs[input.index()].and(need);
        }
    }
    needs
}

fn need_of(expr: &Expr, arg: usize) -> Need {
    let Some(at) = expr.nodes().iter().position(|(node, _)| *node == ExprNode::Arg(arg)) else { return Need::Nothing };
    let readers = expr.nodes().iter().filter(|(node, _)| node.operands().any(|operand| operand == at));
    let needs = readers.map(|&(node, dtype)| match node {
        ExprNode::Cast(_) if dtype.is_half() => Need::Rounded(dtype),
        _ => Need::Values,
    });
    needs.fold(if expr.outputs().contains(&at) { Need::Values } else { Need::Nothing }, Need::and)
}

/// Whether it does nothing but widen a 16-bit float to `f32`, or round an `f32` to one.
fn is_conversion(expr: &Expr) -> bool {
    let &[(ExprNode::Arg(0), from), (ExprNode::Cast(0), to)] = expr.nodes() else { return false };
    let converts = (from.is_half() && to == DType::F32) || (from == DType::F32 && to.is_half());
    converts && expr.args().len() == 1 && expr.outputs() == [1]
}

/// An open tensor is refused later, by name.
fn dtype(graph: &Graph, tensor: TensorId) -> DType {
    graph.ty(tensor).map_or(DType::F32, |ty| ty.dtype)
}
