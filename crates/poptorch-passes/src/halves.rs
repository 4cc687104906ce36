//! One graph as two that run at different times, as a forward and a backward pass do under PyTorch's autograd.

use poptorch_ir::{Builder, Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::{Primitive, Product, View};

use crate::dead::remove_dead;
use crate::query::{storage, ty, view_of};
use crate::{PassError, Pipeline};

/// The two graphs. Each has only the inputs that it needs.
///
/// The first has an output, and the second an input, called `saved N` for each value that the second reuses. An
/// image is saved with its channels last, as convolutions and pools would otherwise have to rearrange it twice.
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
        let is_view = |tensor| view_of(&whole, tensor).is_some();
        let late_operands = whole.nodes().filter(|(id, _)| !is_early[id.index()]).flat_map(|(_, node)| node.inputs());
        // A view costs nothing to take again, where saving it would be a copy.
        let needed = late_operands.chain(late.iter().map(|(_, tensor)| tensor)).map(|&x| storage(&whole, x));
        let mut saved: Vec<_> = needed.filter(|&tensor| is_computed_early(tensor)).collect();
        saved.sort_unstable();
        saved.dedup();

        let mut first = whole.clone();
        first.retain_outputs(|name| !is_late(name));
        let mut first = Builder::from(first);
        let is_image = images(&whole);
        for (at, &tensor) in saved.iter().enumerate() {
            let stored = if is_image[tensor.index()] { with_axes_turned(&mut first, tensor, 1)? } else { tensor };
            first.output(&format!("saved {at}"), stored)?;
        }
        let is_done = |tensor| is_computed_early(tensor) && !is_view(tensor);
        let second = second_half(&whole, &late, (&saved, &is_image), is_done)?;
        Ok(Self { first: remove_dead(&first.finish())?, second: remove_dead(&second)? })
    }
}

/// The graph of the `outputs`, in which what `is_done` is an input if it is `saved`, and is otherwise left out.
fn second_half(
    whole: &Graph,
    outputs: &[(&str, TensorId)],
    (saved, is_image): (&[TensorId], &[bool]),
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
            let (ty, builder, name) = (ty(whole, tensor), rewriter.builder_for(id), format!("saved {at}"));
            let mut sizes = ty.shape.to_vec();
            let input = if is_image[tensor.index()] {
                sizes[1..].rotate_left(1);
                let stored = builder.input(&name, ty.dtype, sizes)?;
                with_axes_turned(builder, stored, ty.shape.rank() - 2)?
            } else {
                builder.input(&name, ty.dtype, sizes)?
            };
            rewriter.bind(tensor, input);
        }
    }
    let mut second = Builder::from(rewriter.graph().clone());
    outputs.iter().try_for_each(|&(name, tensor)| second.output(name, rewriter.get(tensor)))?;
    Ok(second.finish())
}

/// For each tensor, whether a convolution or a pool makes it, or elementwise work on such a tensor.
fn images(graph: &Graph) -> Vec<bool> {
    let mut is_image = vec![false; graph.tensor_count()];
    for (_, node) in graph.nodes() {
        let makes_images = match node.primitive() {
            Some(Primitive::Contraction(it)) => matches!(it.product, Product::Conv(_) | Product::ConvInputGrad(..)),
            Some(Primitive::Pool(_)) => true,
            Some(Primitive::Map(_) | Primitive::Assemble(_)) => node.inputs().iter().any(|x| is_image[x.index()]),
            _ => false,
        };
        node.outputs().iter().for_each(|output| is_image[output.index()] = makes_images);
    }
    is_image
}

/// `x` with so many axes moved from behind its first one to its end.
fn with_axes_turned(builder: &mut Builder, x: TensorId, count: usize) -> Result<TensorId, GraphError> {
    let mut order: Vec<_> = (0..ty(builder.graph(), x).shape.rank()).collect();
    order[1..].rotate_left(count);
    Ok(builder.primitive(View::Transpose(order).into(), &[x])?[0])
}
