//! The one primitive that does the work of several nodes.

use poptorch_ir::{Graph, Node, NodeId, TensorId};
use poptorch_primitive::{Expr, Map, Primitive, Reduce, Term};

use crate::query::ty;

/// A primitive, with the tensors of the old graph that it reads and that it stores.
pub(super) struct Fused {
    pub(super) primitive: Primitive,
    pub(super) inputs: Vec<TensorId>,
    pub(super) outputs: Vec<TensorId>,
}

/// The elementwise part of a primitive.
pub(super) fn expr_of(primitive: &Primitive) -> Option<&Expr> {
    match primitive {
        Primitive::Map(map) => Some(&map.expr),
        Primitive::Reduce(reduce) => Some(&reduce.expr),
        Primitive::Contraction(contraction) => Some(&contraction.epilogue),
        _ => None,
    }
}

/// The primitive for `members`, which are connected and in the graph's order, unless there is none: at most one of
/// them may be other than a map, and their expression has to stay within its limits.
pub(super) fn combine(graph: &Graph, members: &[NodeId], uses: &[usize]) -> Option<Fused> {
    let nodes: Vec<_> = members.iter().map(|&member| graph.node(member)).collect();
    let mut others = nodes.iter().filter(|node| !matches!(node.primitive(), Some(Primitive::Map(_))));
    let leader = *others.next().unwrap_or(&nodes[0]);
    // A contraction reads whole rows of its factors, so they have to be stored before it starts.
    let factors = factors(leader);
    if others.next().is_some() || factors.iter().any(|&factor| members.contains(&graph.producer(factor))) {
        return None;
    }

    let mut body = Body { first_arg: usize::from(!factors.is_empty()), args: Vec::new(), values: Vec::new() };
    nodes.iter().try_for_each(|node| body.add(node))?;
    let stored = body.values.iter().filter(|value| value.uses < uses[value.tensor.index()]);
    let (outputs, terms): (Vec<_>, Vec<_>) = stored.map(|value| (value.tensor, value.term.clone())).unzip();
    let dtypes: Vec<_> = factors.first().into_iter().chain(&body.args).map(|&arg| ty(graph, arg).dtype).collect();
    let expr = Expr::new(&dtypes, &terms).ok()?;

    let primitive = match leader.primitive()? {
        Primitive::Map(map) => Map::new(&map.shape, expr).into(),
        Primitive::Contraction(contraction) => contraction.clone().with_epilogue(expr).into(),
        Primitive::Reduce(reduce) if outputs == leader.outputs() && !body.args.is_empty() => {
            Reduce::new(reduce.reduction, &reduce.axes, expr).into()
        }
        _ => return None,
    };
    Some(Fused { primitive, inputs: [factors, &body.args].concat(), outputs })
}

/// The operands that a contraction multiplies; none for anything else.
fn factors(node: &Node) -> &[TensorId] {
    if matches!(node.primitive(), Some(Primitive::Contraction(_))) { &node.inputs()[..2] } else { &[] }
}

/// The members' expressions, each written in terms of those before it.
struct Body {
    /// The number of the first of `args`. A contraction's product comes before them.
    first_arg: usize,
    args: Vec<TensorId>,
    values: Vec<Value>,
}

/// A tensor that a member makes.
struct Value {
    tensor: TensorId,
    term: Term,
    /// How often members read it.
    uses: usize,
}

impl Body {
    fn add(&mut self, node: &Node) -> Option<()> {
        let (product, operands) = node.inputs().split_at(factors(node).len());
        let product = product.first().map(|_| Term::arg(0));
        let args: Vec<_> = product.into_iter().chain(operands.iter().map(|&operand| self.read(operand))).collect();
        let terms = expr_of(node.primitive()?)?.apply(&args);
        self.values.extend(node.outputs().iter().zip(terms).map(|(&tensor, term)| Value { tensor, term, uses: 0 }));
        Some(())
    }

    fn read(&mut self, tensor: TensorId) -> Term {
        if let Some(value) = self.values.iter_mut().find(|value| value.tensor == tensor) {
            value.uses += 1;
            return value.term.clone();
        }
        let at = self.args.iter().position(|&arg| arg == tensor).unwrap_or_else(|| {
            self.args.push(tensor);
            self.args.len() - 1
        });
        Term::arg(self.first_arg + at)
    }
}
