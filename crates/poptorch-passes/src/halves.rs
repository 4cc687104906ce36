//! One graph as two that run at different times, as a forward and a backward pass do under PyTorch's autograd.

use poptorch_ir::{Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::Primitive;

use crate::dead::remove_dead;
use crate::query::{storage, ty};
use crate::{PassError, Pipeline};

/// The two graphs. Each has only the inputs that it needs.
///
/// The first has an output, and the second an input, called `saved N` for each value that the second reuses.
///
/// ```
/// # use poptorch_ir::Graph;
/// # use poptorch_passes::Halves;
/// let graph: Graph = r#"
///     %x = input f32[2]
///     %dy = input f32[2]
///     %y = exp %x
///     %dx = mul %dy %y
///     output "y" %y
///     output "dx" %dx"#.parse()?;
/// let halves = Halves::new(&graph, |output| output == "dx")?;
/// let inputs = |graph: &Graph| graph.inputs().map(|(_, input)| input.name.clone()).collect::<Vec<_>>();
/// assert_eq!(inputs(&halves.first), ["x"]);
/// assert!(inputs(&halves.second).contains(&"saved 0".into()));
/// assert_eq!(inputs(&halves.second).len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Halves {
    /// Gives the early outputs. It draws all the random numbers and makes all the calls for effect.
    pub first: Graph,
    /// Gives the late outputs.
    pub second: Graph,
}

impl Halves {
    /// Cuts `graph`, whose inputs have fixed shapes and whose only state is the random one, by which of its outputs
    /// are late.
    pub fn new(graph: &Graph, is_late: impl Fn(&str) -> bool) -> Result<Self, PassError> {
        // Gradients restate parts of the forward pass, which merge with it only as primitives.
        let whole = Pipeline::inference().without_fusion().run(graph, &[])?;
        let (late, early): (Vec<_>, Vec<_>) = whole.outputs().partition(|(name, _)| is_late(name));
        let draws = whole.random_state().into_iter().flat_map(|state| whole.consumers(state));
        let draws = draws.map(|node| whole.node(node).outputs()[0]);
        let effects = whole.results().skip(whole.outputs().len());
        let is_early = whole.ancestors(early.iter().map(|&(_, tensor)| tensor).chain(draws).chain(effects));

        let is_computed_early = |tensor: TensorId| {
            let node = whole.producer(tensor);
            is_early[node.index()] && whole.node(node).primitive().is_some()
        };
        let is_view = |tensor| matches!(whole.node(whole.producer(tensor)).primitive(), Some(Primitive::View(_)));
        let late_operands = whole.nodes().filter(|(id, _)| !is_early[id.index()]).flat_map(|(_, node)| node.inputs());
        // A view costs nothing to take again, where saving it would be a copy.
        let needed = late_operands.chain(late.iter().map(|(_, tensor)| tensor)).map(|&x| storage(&whole, x));
        let mut saved: Vec<_> = needed.filter(|&tensor| is_computed_early(tensor)).collect();
        saved.sort_unstable();
        saved.dedup();

        let mut first = whole.clone();
        first.retain_outputs(|name| !is_late(name));
        let mut first = poptorch_ir::Builder::from(first);
        saved.iter().enumerate().try_for_each(|(at, &tensor)| first.output(&format!("saved {at}"), tensor))?;
        let second = second_half(&whole, &late, &saved, |tensor| is_computed_early(tensor) && !is_view(tensor))?;
        Ok(Self { first: remove_dead(&first.finish())?, second: remove_dead(&second)? })
    }
}

/// The graph of the `outputs`, in which what `is_done` is an input if it is `saved`, and is otherwise left out.
fn second_half(
    whole: &Graph,
    outputs: &[(&str, TensorId)],
    saved: &[TensorId],
    is_done: impl Fn(TensorId) -> bool,
) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(whole);
    let is_present = |tensor| {
        let stored = storage(whole, tensor);
        !is_done(stored) || saved.binary_search(&stored).is_ok()
    };
    for (id, node) in whole.nodes() {
        if !is_done(node.outputs()[0]) {
            if is_present(node.outputs()[0]) {
                rewriter.copy(id);
            }
            continue;
        }
        for (at, &tensor) in node.outputs().iter().filter_map(|x| Some((saved.binary_search(x).ok()?, x))) {
            let ty = ty(whole, tensor);
            let input = rewriter.builder_for(id).input(&format!("saved {at}"), ty.dtype, ty.shape.iter().copied())?;
            rewriter.bind(tensor, input);
        }
    }
    let mut second = poptorch_ir::Builder::from(rewriter.graph().clone());
    outputs.iter().try_for_each(|&(name, tensor)| second.output(name, rewriter.get(tensor)))?;
    Ok(second.finish())
}
