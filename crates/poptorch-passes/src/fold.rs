//! Constant folding. A view of a constant costs nothing at run time, so views stay, and no broadcast is stored.

use poptorch_ir::{Builder, Graph, GraphError, NodeId, Rewriter, TensorId};
use poptorch_primitive::{BinaryOp, Fault};
use poptorch_primitive::{Computation, Expr, ExprNode, Map, Primitive, PrimitiveError, Reduce, Term, View};
use poptorch_tensor::{DType, Scalar, Tensor};

use crate::PassError;
use crate::query::{storage, ty, view_chain, view_of};
use crate::views::add_view;

/// The plain loops are slow, so work on more positions or elements than this is left to the kernels.
const MOST_WORK: usize = 1 << 14;

/// Computes the small primitives whose operands are all constant, and moves operands that hold one value everywhere
/// into the expressions that read them.
pub(crate) fn fold_constants(graph: &Graph) -> Result<Graph, PassError> {
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        let Some(primitive) = node.primitive() else {
            rewriter.copy(id);
            continue;
        };
        let inputs = rewriter.inputs(id);
        let folded = fold(rewriter.graph(), primitive, &inputs).map_err(|problem| blame(graph, id, problem))?;
        match folded {
            Some(folded) => {
                let outputs = folded.add_to(rewriter.builder_for(id))?;
                rewriter.replace(id, &outputs);
            }
            None => rewriter.copy(id),
        }
    }
    Ok(rewriter.finish()?)
}

/// What takes a primitive's place.
enum Folded {
    Constants(Vec<Tensor>),
    /// Scalars, and the view that repeats them.
    Uniform(Vec<Tensor>, View),
    Operands(Vec<TensorId>),
    Primitive(Primitive, Vec<TensorId>),
}

impl Folded {
    fn add_to(self, builder: &mut Builder) -> Result<Vec<TensorId>, GraphError> {
        match self {
            Self::Constants(values) => Ok(values.into_iter().map(|value| builder.constant(value)).collect()),
            Self::Uniform(scalars, broadcast) => {
                let scalars = Self::Constants(scalars).add_to(builder)?;
                scalars.into_iter().map(|scalar| add_view(builder, broadcast.clone(), scalar)).collect()
            }
            Self::Operands(tensors) => Ok(tensors),
            Self::Primitive(primitive, inputs) => builder.primitive(primitive, &inputs),
        }
    }
}

fn fold(graph: &Graph, primitive: &Primitive, inputs: &[TensorId]) -> Result<Option<Folded>, PrimitiveError> {
    if matches!(primitive, Primitive::View(_) | Primitive::Call(_)) {
        return Ok(None);
    }
    let inlined = inline(graph, primitive, inputs)?;
    let computed = match &inlined {
        Some(Folded::Primitive(primitive, inputs)) => compute(graph, primitive, inputs)?,
        Some(_) => None,
        None => compute(graph, primitive, inputs)?,
    };
    Ok(computed.map(Folded::Constants).or(inlined))
}

/// A map or a reduction without its uniform operands, unless that changes nothing.
fn inline(graph: &Graph, primitive: &Primitive, inputs: &[TensorId]) -> Result<Option<Folded>, PrimitiveError> {
    let (Primitive::Map(Map { expr, .. }) | Primitive::Reduce(Reduce { expr, .. })) = primitive else {
        return Ok(None);
    };
    let values: Vec<_> = inputs.iter().map(|&input| uniform_value(graph, input)).collect();
    if values.iter().all(Option::is_none) && !expr.is_identity() {
        return Ok(None);
    }
    let (expr, used) = Expr::new(expr.args(), &substitute(expr, &values)?)?.without_unused_args();
    let inputs: Vec<_> = used.into_iter().map(|arg| inputs[arg]).collect();
    let as_operand = |&output: &usize| match expr.nodes()[output].0 {
        ExprNode::Arg(arg) => Some(inputs[arg]),
        _ => None,
    };
    Ok(match primitive {
        Primitive::Map(map) if inputs.is_empty() => {
            let scalars = Primitive::from(Map::new([], expr)).evaluate(&[])?;
            Some(Folded::Uniform(scalars, View::Broadcast(map.shape.clone())))
        }
        Primitive::Map(map) => Some(match expr.outputs().iter().map(as_operand).collect() {
            Some(operands) => Folded::Operands(operands),
            None => Folded::Primitive(Map::new(&map.shape, expr).into(), inputs),
        }),
        // A reduction takes its shape from its operands, so it has to keep one.
        Primitive::Reduce(reduce) if !inputs.is_empty() => {
            Some(Folded::Primitive(Reduce::new(reduce.reduction, &reduce.axes, expr).into(), inputs))
        }
        _ => None,
    })
}

/// The one value that `tensor` holds everywhere, if it is constant and not empty.
fn uniform_value(graph: &Graph, tensor: TensorId) -> Option<Scalar> {
    let constant = graph.constant(storage(graph, tensor)).filter(|_| ty(graph, tensor).shape.elements() > 0)?;
    let (bytes, size) = (constant.bytes(), constant.dtype().size());
    (bytes[size..] == bytes[..bytes.len() - size]).then(|| constant.dtype().read(&bytes[..size]))
}

/// The outputs of `expr` where some of its arguments have known `values`. Only exact simplifications are made.
fn substitute(expr: &Expr, values: &[Option<Scalar>]) -> Result<Vec<Term>, Fault> {
    let (mut known, mut terms) = (Vec::<Option<Scalar>>::new(), Vec::<Term>::new());
    for &(node, dtype) in expr.nodes() {
        let value = known_value(node, dtype, values, &known)?;
        let is_one = |at: usize| known[at].is_some_and(|value| value.to_f64() == 1.0);
        terms.push(match (value, node) {
            (Some(value), _) => Term::constant(dtype, value),
            (_, ExprNode::Arg(arg)) => Term::arg(arg),
            (_, ExprNode::Unary(op, x)) => terms[x].unary(op),
            (_, ExprNode::Binary(BinaryOp::Mul | BinaryOp::Div, a, b)) if is_one(b) => terms[a].clone(),
            (_, ExprNode::Binary(BinaryOp::Mul, a, b)) if is_one(a) => terms[b].clone(),
            (_, ExprNode::Binary(op, a, b)) => terms[a].binary(op, &terms[b]),
            (_, ExprNode::Select(condition, a, b)) => match known[condition] {
                Some(holds) => terms[if holds.is_true() { a } else { b }].clone(),
                None => terms[condition].select(&terms[a], &terms[b]),
            },
            (_, ExprNode::Cast(x)) => terms[x].cast(dtype),
            // A kind of node that this pass does not know: the expression stays as it is.
            _ => return Ok(expr.apply(&(0..values.len()).map(Term::arg).collect::<Vec<_>>())),
        });
        known.push(value);
    }
    Ok(expr.outputs().iter().map(|&output| terms[output].clone()).collect())
}

fn known_value(
    node: ExprNode,
    dtype: DType,
    args: &[Option<Scalar>],
    known: &[Option<Scalar>],
) -> Result<Option<Scalar>, Fault> {
    let value = match node {
        ExprNode::Arg(arg) => args[arg],
        ExprNode::Constant(bytes) => Some(dtype.read(&bytes[..dtype.size()])),
        ExprNode::Unary(op, x) => known[x].map(|x| op.apply(x)),
        ExprNode::Binary(op, a, b) => known[a].zip(known[b]).map(|(a, b)| op.apply(a, b)).transpose()?,
        ExprNode::Select(condition, a, b) => known[condition].and_then(|c| known[if c.is_true() { a } else { b }]),
        ExprNode::Cast(x) => known[x],
        _ => None,
    };
    Ok(value.map(|value| dtype.cast(value)))
}

/// The outputs of `primitive`, if it is small and its operands are constants that no broadcast has grown.
fn compute(graph: &Graph, primitive: &Primitive, inputs: &[TensorId]) -> Result<Option<Vec<Tensor>>, PrimitiveError> {
    let elements = |tensor| ty(graph, tensor).shape.elements();
    let is_at_hand = |input| {
        let base = storage(graph, input);
        graph.constant(base).is_some()
            && view_chain(graph, input).all(|at| elements(at) <= elements(base).min(MOST_WORK))
    };
    if !inputs.iter().copied().all(is_at_hand) {
        return Ok(None);
    }
    let types = inputs.iter().map(|&input| ty(graph, input).clone()).collect();
    if Computation::new(primitive.clone(), types)?.whole().shape().elements() > MOST_WORK {
        return Ok(None);
    }
    let values = inputs.iter().map(|&input| constant_value(graph, input)).collect::<Result<Vec<_>, _>>()?;
    primitive.evaluate(&values).map(Some)
}

/// The value of a constant, or of a view of one.
fn constant_value(graph: &Graph, tensor: TensorId) -> Result<Tensor, PrimitiveError> {
    let views: Vec<_> = view_chain(graph, tensor).filter_map(|at| view_of(graph, at)).collect();
    let base = graph.constant(storage(graph, tensor)).expect("the caller has checked that this is a constant").clone();
    views
        .into_iter()
        .rev()
        .try_fold(base, |value, (view, _)| Ok(Primitive::from(view.clone()).evaluate(&[value])?.remove(0)))
}

fn blame(graph: &Graph, id: NodeId, problem: PrimitiveError) -> PassError {
    let node = graph.node(id);
    let layer = node.provenance().map_or_else(String::new, |label| format!(" `{label}`"));
    let op = format!("{}{layer}, which makes {},", node.kind().name(), graph.describe(node.outputs()[0]));
    PassError::Fold { op, problem: problem.into() }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn uniform_constants_move_into_expressions() {
        let before = "
            %x = input f32[2,2]
            %ones = constant f32[2] = [1.0,1.0]
            %three = constant i64[] = [3]
            %same = mul %ones %x
            %y = pow %same %three
            %base = constant i64[] = [4]
            %z = pow %x %base
            output y %y
            output z %z";
        check(
            fold_constants,
            before,
            expect![[r#"
            %x = input f32[2,2]
            %y = prim.map %x shape=[2,2] expr="(f32) mul(mul(a0,a0),a0)" : f32[2,2]
            %z = prim.map %x shape=[2,2] expr="(f32) pow(a0,4.0:f32)" : f32[2,2]
            output "y" %y
            output "z" %z
        "#]],
        );
    }

    #[test]
    fn small_constant_work_is_done_now() {
        let before = "
            %c = constant f32[1,2] = [4.0,9.0]
            %t = transpose %c order=[]
            %y = sqrt %t
            output y %y";
        check(
            fold_constants,
            before,
            expect![[r#"
            %y = constant f32[2,1] = [2.0,3.0]
            output "y" %y
        "#]],
        );
    }

    #[test]
    fn a_broadcast_is_never_stored() {
        let before = "
            %one = constant f32[] = [1.0]
            %row = constant f32[2] = [1.0,2.0]
            %ones = prim.view %one broadcast=[1000,2]
            %rows = prim.view %row broadcast=[1000,2]
            %y = neg %ones
            %z = neg %rows
            output y %y
            output z %z";
        check(
            fold_constants,
            before,
            expect![[r#"
            %row = constant f32[2] = [1.0,2.0]
            %rows = prim.view %row broadcast=[1000,2] : f32[1000,2]
            %2 = constant f32[] = [-1.0]
            %y = prim.view %2 broadcast=[1000,2] : f32[1000,2]
            %z = prim.map %rows shape=[1000,2] expr="(f32) neg(a0)" : f32[1000,2]
            output "y" %y
            output "z" %z
        "#]],
        );
    }

    #[test]
    fn a_fault_is_an_error() {
        for divisor in ["[0,0]", "[1,0]"] {
            let text = format!("%a = constant i32[2] = [6,6]\n%b = constant i32[2] = {divisor}\n%q = div %a %b @ratio");
            let error = fold_constants(&text.parse::<Graph>().unwrap().expand().unwrap()).unwrap_err();
            let start = "map `ratio`, which makes `q` i32[2], fails on its constant operands: an integer is divided by";
            assert!(error.to_string().starts_with(start), "{error}");
        }
    }
}
