//! A max pool's gradient is several times larger than what it is made from, and mostly zeros.

use poptorch_ir::{Graph, GraphError, Node, Rewriter, TensorId};
use poptorch_primitive::{Expr, Map, Pool, PoolGrad, Pooling, Primitive, Reduction, Term, Window};

use crate::query::{made_by, ty, use_counts};

/// Moves a ReLU's mask and a bias's sum from a max pool's gradient to the small gradient that it spreads. Each saves a
/// pass over the large tensor, and the small mask can be an epilogue.
pub(crate) fn hoist_over_pool_grads(graph: &Graph) -> Result<Graph, GraphError> {
    let (mut rewriter, uses) = (Rewriter::new(graph), use_counts(graph));
    for (id, node) in graph.nodes() {
        let outputs = if let Some(Mask { expr, pool, x, pooled, dy }) = mask(graph, node, &uses) {
            let map = Map::new(&ty(graph, dy).shape, expr.clone());
            let [x, pooled, dy] = [x, pooled, dy].map(|tensor| rewriter.get(tensor));
            let masked = rewriter.builder_for(id).primitive(map.into(), &[pooled, dy])?[0];
            let builder = rewriter.builder_for(graph.producer(node.inputs()[1]));
            builder.primitive(PoolGrad::new(pool.clone()).into(), &[x, masked])?
        } else if let Some((sum, dy)) = channel_sum(rewriter.graph(), node, &rewriter.inputs(id)) {
            rewriter.builder_for(id).primitive(sum.clone(), &[dy])?
        } else {
            rewriter.copy(id);
            continue;
        };
        rewriter.replace(id, &outputs);
    }
    rewriter.finish()
}

/// The gradient `dy` of `pooled = pool(x)`, spread over `x` and then masked by `expr`, where `x` is a ReLU's output.
///
/// Only a window's winner gets any gradient, and its value is in `pooled`, so masking `dy` by that gives the same.
struct Mask<'a> {
    expr: &'a Expr,
    pool: &'a Pool,
    x: TensorId,
    pooled: TensorId,
    dy: TensorId,
}

fn mask<'a>(graph: &'a Graph, node: &'a Node, uses: &[usize]) -> Option<Mask<'a>> {
    let (Primitive::Map(Map { expr, .. }), &[y, spread]) = (node.primitive()?, node.inputs()) else { return None };
    let (pool, x, dy) = max_pool_grad(graph, spread).filter(|&(_, x, _)| x == y && uses[spread.index()] == 1)?;
    let mut earlier = graph.consumers(x).filter(|&id| id < graph.producer(spread)).map(|id| graph.node(id));
    let forward = earlier.find(|node| matches!(node.primitive(), Some(Primitive::Pool(other)) if other == pool))?;
    let relu_mask = Expr::new(expr.args(), &[Term::arg(0).less_equal(0.0).select(0.0, Term::arg(1))]).ok()?;
    (*expr == relu_mask).then_some(Mask { expr, pool, x, pooled: forward.outputs()[0], dy })
}

/// If `node`, reading `inputs` of `graph`, sums a max pool's gradient over all positions: that sum, and the gradient
/// before it was spread, which has the same one.
fn channel_sum<'a>(graph: &Graph, node: &'a Node, inputs: &[TensorId]) -> Option<(&'a Primitive, TensorId)> {
    let (sum @ Primitive::Reduce(reduce), &[spread]) = (node.primitive()?, inputs) else { return None };
    let (pool, x, dy) = max_pool_grad(graph, spread)?;
    let shape = &ty(graph, x).shape;
    let is_plain_sum = reduce.reduction == Reduction::Sum && reduce.expr.is_identity();
    let covers_positions = (2..shape.rank()).all(|axis| reduce.axes.contains(&axis));
    let has_winners = shape.elements() > 0 && pool.windows.iter().all(always_touches_input);
    (is_plain_sum && covers_positions && has_winners).then_some((sum, dy))
}

/// A window that lies wholly on padding passes its gradient to nothing.
fn always_touches_input(window: &Window) -> bool {
    let padding = window.padding.0.max(window.padding.1);
    padding == 0 || (window.dilation == 1 && padding < window.size)
}

/// If `tensor` is the gradient of a max pool: the pool, its input, and its output's gradient.
fn max_pool_grad(graph: &Graph, tensor: TensorId) -> Option<(&Pool, TensorId, TensorId)> {
    let (Primitive::PoolGrad(PoolGrad { pool, .. }), &[x, dy]) = made_by(graph, tensor)? else { return None };
    (pool.pooling == Pooling::Max).then_some((pool, x, dy))
}

#[cfg(test)]
mod tests {
    use poptorch_ir::{Builder, Pool};
    use poptorch_optim::Sgd;
    use poptorch_tensor::Tensor;

    use crate::Pipeline;

    #[test]
    fn the_step_is_that_of_the_unfused_graph() {
        for (case, pool) in [
            ("plain", Pool::max(&[2])),
            ("overlapping", Pool::max(&[3]).strides(&[1]).padding(1)),
            ("overhanging", Pool::max(&[3]).ceil_mode()),
            ("a window on padding alone", Pool::max(&[2]).padding(2)),
            ("taps that straddle the input", Pool::max(&[2]).dilations(&[9]).padding(1)),
            ("average", Pool::average(&[2])),
        ] {
            // Whole numbers, so that the order of a sum does not matter.
            let values = [-3.0_f32, -2.0, 1.0, 1.0, -1.0, 4.0, 0.0, -5.0];
            let step = |pipeline: Pipeline, has_relu: bool| {
                let mut g = Builder::new();
                let x = g.weight("x", Tensor::new([1, 1, 8], &values)?)?;
                let bias = g.weight("bias", Tensor::new([1], &[1.0_f32])?)?;
                let y = g.add(x, bias)?;
                let y = if has_relu { g.relu(y)? } else { y };
                let pooled = g.pool(y, pool.clone())?;
                let loss = g.reduce_sum(pooled, [], poptorch_ir::ReducedAxes::Drop)?;
                g.set_loss(loss)?;
                Ok::<_, Box<dyn std::error::Error>>(pipeline.run(g.graph(), &[])?.evaluate(&[])?.updates)
            };
            let sgd = Pipeline::training(&Sgd::new(1.0).into());
            for has_relu in [false, true] {
                let expected = step(sgd.clone().without_fusion(), has_relu).unwrap();
                assert_eq!(step(sgd.clone(), has_relu).unwrap(), expected, "{case}");
            }
        }
    }
}
