//! Simplifying views.

use poptorch_ir::{Builder, Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::SerialisationMode::{InputChannels, OutputChannels};
use poptorch_primitive::{Contraction, Primitive, Product, Span, View};

use crate::query::{made_by, ty, use_counts, view_chain, view_of};

/// Drops views that change nothing, joins neighbours of one kind, and turns a transposed matrix product into the
/// product of the transposes, which gives a weight's gradient the weight's own shape.
pub(crate) fn simplify_views(graph: &Graph) -> Result<Graph, GraphError> {
    let (mut rewriter, uses) = (Rewriter::new(graph), use_counts(graph));
    for (id, node) in graph.nodes() {
        let Some((view, old)) = view_of(graph, node.outputs()[0]) else {
            rewriter.copy(id);
            continue;
        };
        let x = rewriter.get(old);
        // A product that anything else reads would be computed twice.
        let product = transposed_product(rewriter.graph(), view, x)
            .filter(|_| view_chain(graph, old).all(|tensor| uses[tensor.index()] == 1));
        let result = match product {
            Some((product, [a, b])) => {
                let made_at = view_chain(graph, old).last().map_or(id, |product| graph.producer(product));
                let builder = rewriter.builder_for(made_at);
                let factors = [add_view(builder, view.clone(), b)?, add_view(builder, view.clone(), a)?];
                builder.primitive(product.into(), &factors)?[0]
            }
            None => add_view(rewriter.builder_for(id), view.clone(), x)?,
        };
        rewriter.replace(id, &[result]);
    }
    rewriter.finish()
}

/// Adds `view` of `x` in its simplest form.
pub(crate) fn add_view(builder: &mut Builder, view: View, x: TensorId) -> Result<TensorId, GraphError> {
    let graph = builder.graph();
    let (view, x) = match (view, view_of(graph, x)) {
        (view @ View::Reshape(_), Some((View::Reshape(_), inner)))
        | (view @ View::Broadcast(_), Some((View::Broadcast(_), inner))) => (view, inner),
        (View::Transpose(second), Some((View::Transpose(first), inner))) => {
            (View::Transpose(second.iter().map(|&axis| first[axis]).collect()), inner)
        }
        (view, _) => (view, x),
    };
    if is_identity(&view, &ty(graph, x).shape) { Ok(x) } else { Ok(builder.primitive(view.into(), &[x])?[0]) }
}

fn is_identity(view: &View, shape: &[usize]) -> bool {
    match view {
        View::Reshape(new) | View::Broadcast(new) => **new == *shape,
        View::Transpose(order) => order.is_sorted(),
        View::Slice(spans) => *spans == Span::whole(shape),
        _ => false,
    }
}

/// The bare matrix product that makes `x`, with its factors, if `view` swaps its rows and columns.
fn transposed_product(graph: &Graph, view: &View, x: TensorId) -> Option<(Contraction, [TensorId; 2])> {
    let (View::Transpose(order), (Primitive::Contraction(contraction), &[a, b])) = (view, made_by(graph, x)?) else {
        return None;
    };
    let batch = order.len() - 2;
    let swaps = order.iter().copied().eq((0..batch).chain([batch + 1, batch]));
    (swaps && contraction.product == Product::Matmul && contraction.epilogue.is_identity()).then(|| {
        let mut transposed = contraction.clone();
        transposed.serial = contraction.serial.map(|serial| serial.swapped(InputChannels, OutputChannels));
        (transposed, [a, b])
    })
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn neighbours_join_and_identities_go() {
        let before = "
            %x = input f32[2,3,4]
            %a = prim.view %x transpose=[1,2,0]
            %b = prim.view %a transpose=[1,0,2]
            %c = prim.view %b transpose=[2,1,0]
            %d = prim.view %c reshape=[24]
            %e = prim.view %d reshape=[1,24]
            %f = prim.view %e broadcast=[5,24]
            %g = prim.view %f broadcast=[6,5,24]
            output b %b
            output g %g";
        check(
            simplify_views,
            before,
            expect![[r#"
            %x = input f32[2,3,4]
            %b = prim.view %x transpose=[2,1,0] : f32[4,3,2]
            %e = prim.view %x reshape=[1,24] : f32[1,24]
            %g = prim.view %e broadcast=[6,5,24] : f32[6,5,24]
            output "b" %b
            output "g" %g
        "#]],
        );
    }

    #[test]
    fn a_transposed_product_becomes_the_product_of_the_transposes() {
        let before = "
            %x = input f32[8,3]
            %dy = input f32[8,5]
            %xt = transpose %x order=[]
            %p = matmul %xt %dy @fc
            %dw = transpose %p order=[]
            output dw %dw";
        check(
            simplify_views,
            before,
            expect![[r#"
            %x = input f32[8,3]
            %dy = input f32[8,5]
            %2 = prim.view %dy transpose=[1,0] @fc : f32[5,8]
            %dw = prim.contraction %2 %x product="matmul" epilogue="(f32) a0" @fc : f32[5,3]
            output "dw" %dw
        "#]],
        );
    }

    #[test]
    fn a_shared_product_is_not_computed_twice() {
        let before = "
            %x = input f32[3,3]
            %p = matmul %x %x
            %t = transpose %p order=[]
            output p %p
            output t %t";
        check(
            simplify_views,
            before,
            expect![[r#"
            %x = input f32[3,3]
            %p = prim.contraction %x %x product="matmul" epilogue="(f32) a0" : f32[3,3]
            %t = prim.view %p transpose=[1,0] : f32[3,3]
            output "p" %p
            output "t" %t
        "#]],
        );
    }
}
