//! Small things that every part of a step adds to a graph.

use poptorch_ir::{Builder, Graph, GraphError, State, TensorId};
use poptorch_primitive::{Expr, Reduce, Reduction, Term, View};
use poptorch_tensor::{DType, Shape, TensorType};

/// How many scalars one map adds up, within the limit on an expression's operands.
const TERMS_PER_SUM: usize = 16;

/// The operands of a map that is being written.
#[derive(Default)]
pub(crate) struct Operands(pub(crate) Vec<TensorId>);

impl Operands {
    pub(crate) fn read(&mut self, tensor: TensorId) -> Term {
        Term::arg(self.0.iter().position(|&known| known == tensor).unwrap_or_else(|| {
            self.0.push(tensor);
            self.0.len() - 1
        }))
    }
}

pub(crate) fn ty(graph: &Graph, tensor: TensorId) -> &TensorType {
    graph.ty(tensor).expect("weights and their gradients have types")
}

/// The tensor of `state`, which is declared unless the graph has it. This searches the whole graph.
pub(crate) fn shared_state(builder: &mut Builder, state: State) -> Result<TensorId, GraphError> {
    let is_same = |known: &State| known.name == state.name && known.role == state.role && known.ty == state.ty;
    let known = builder.graph().states().find(|(_, known)| is_same(known)).map(|(tensor, _)| tensor);
    known.map_or_else(|| builder.state(state), Ok)
}

pub(crate) fn to_scalar(builder: &mut Builder, tensor: TensorId) -> Result<TensorId, GraphError> {
    Ok(builder.primitive(View::Reshape(Shape::default()).into(), &[tensor])?[0])
}

/// The scalar that is the sum of `term` over the elements of `tensor`, which is its one argument.
pub(crate) fn sum_over(builder: &mut Builder, tensor: TensorId, term: Term) -> Result<TensorId, GraphError> {
    let TensorType { dtype, shape, .. } = ty(builder.graph(), tensor).clone();
    let expr = Expr::new(&[dtype], &[term]).expect("callers write a short expression of one float");
    let axes: Vec<_> = (0..shape.rank()).collect();
    let sum = builder.primitive(Reduce::new(Reduction::Sum, &axes, expr).into(), &[tensor])?[0];
    to_scalar(builder, sum)
}

/// The sum, in `dtype`, of any number of scalars.
pub(crate) fn total(builder: &mut Builder, scalars: &[TensorId], dtype: DType) -> Result<TensorId, GraphError> {
    let mut sum = builder.constant(poptorch_tensor::Tensor::scalar(dtype, 0.0));
    for chunk in scalars.chunks(TERMS_PER_SUM) {
        let term = (1..=chunk.len()).fold(Term::arg(0), |sum, at| sum + Term::arg(at).cast(dtype));
        sum = builder.map(&[&[sum], chunk].concat(), &[term])?[0];
    }
    Ok(sum)
}
