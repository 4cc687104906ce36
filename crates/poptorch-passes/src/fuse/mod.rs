//! Fusion: maps join the maps, contractions and reductions next to them, so that fewer tensors are stored.

mod combine;
mod groups;

use poptorch_ir::{Graph, GraphError, Rewriter};
use poptorch_primitive::Primitive;

use self::groups::Groups;

/// Visits the nodes in order, and joins each map or reduction to as many of its producers' groups as it can.
///
/// The graph must have no dead nodes.
pub(crate) fn fuse(graph: &Graph) -> Result<Graph, GraphError> {
    let mut groups = Groups::new(graph);
    for (id, node) in graph.nodes() {
        groups.add(id);
        if matches!(node.primitive(), Some(Primitive::Map(_) | Primitive::Reduce(_))) {
            let mut producers: Vec<_> = node.inputs().iter().map(|&input| graph.producer(input)).collect();
            // The latest first: an earlier one may lead to it, and can join only once it has.
            producers.sort_unstable_by(|a, b| b.cmp(a));
            producers.dedup();
            producers.into_iter().for_each(|producer| groups.try_join(producer, id));
            groups.try_join_siblings(id);
        }
    }

    let mut rewriter = Rewriter::new(graph);
    for (leader, fused) in groups.into_order() {
        let Some(fused) = fused else {
            rewriter.copy(leader);
            continue;
        };
        let inputs: Vec<_> = fused.inputs.iter().map(|&input| rewriter.get(input)).collect();
        let outputs = rewriter.builder_for(leader).primitive(fused.primitive, &inputs)?;
        fused.outputs.into_iter().zip(outputs).for_each(|(old, new)| rewriter.bind(old, new));
    }
    rewriter.finish()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn maps_join_and_store_only_what_others_read() {
        let before = "
            %x = input f32[4]
            %a = exp %x
            %b = neg %a
            %c = mul %a %b
            %d = add %c %x
            output a %a
            output d %d";
        check(
            fuse,
            before,
            expect![[r#"
            %x = input f32[4]
            %a %d = prim.map %x shape=[4] expr="(f32) t0=exp(a0); t0, add(mul(t0,neg(t0)),a0)" : f32[4] f32[4]
            output "a" %a
            output "d" %d
        "#]],
        );
    }

    #[test]
    fn a_group_has_one_contraction_whose_factors_are_stored() {
        let before = "
            %x = input f32[2,2]
            %e = exp %x
            %p = matmul %x %x
            %q = matmul %e %x
            %s = add %p %q
            %y = mul %s %e
            output y %y";
        check(
            fuse,
            before,
            expect![[r#"
            %x = input f32[2,2]
            %e = prim.map %x shape=[2,2] expr="(f32) exp(a0)" : f32[2,2]
            %p = prim.contraction %x %x product="matmul" epilogue="(f32) a0" : f32[2,2]
            %y = prim.contraction %e %x %p %e product="matmul" epilogue="(f32,f32,f32) mul(add(a1,a0),a2)" : f32[2,2]
            output "y" %y
        "#]],
        );
    }

    #[test]
    fn no_cycle_is_made() {
        let before = "
            %x = input f32[2,2]
            %a = exp %x
            %t = transpose %a order=[]
            %y = add %a %t
            output y %y";
        check(
            fuse,
            before,
            expect![[r#"
            %x = input f32[2,2]
            %a = prim.map %x shape=[2,2] expr="(f32) exp(a0)" : f32[2,2]
            %t = prim.view %a transpose=[1,0] : f32[2,2]
            %y = prim.map %a %t shape=[2,2] expr="(f32,f32) add(a0,a1)" : f32[2,2]
            output "y" %y
        "#]],
        );
    }

    #[test]
    fn a_reduction_takes_in_only_maps_that_nothing_else_reads() {
        let before = r#"
            %x = input f32[4]
            %z = input f32[4]
            %shared = exp %x
            %private = neg %z
            %sum = prim.reduce %shared %private reduction="sum" axes=[0] expr="(f32,f32) mul(a0,a1)"
            output shared %shared
            output sum %sum"#;
        check(
            fuse,
            before,
            expect![[r#"
            %x = input f32[4]
            %z = input f32[4]
            %shared = prim.map %x shape=[4] expr="(f32) exp(a0)" : f32[4]
            %sum = prim.reduce %z %shared reduction="sum" axes=[0] expr="(f32,f32) mul(a1,neg(a0))" : f32[1]
            output "shared" %shared
            output "sum" %sum
        "#]],
        );
    }

    #[test]
    fn slow_expressions_stay_out_of_vectorised_ones() {
        let before = r#"
            %x = input i64[4]
            %a = neg %x
            %b = abs %a
            %c = cast %b to="f32"
            %d = exp %c
            output d %d"#;
        check(
            fuse,
            before,
            expect![[r#"
            %x = input i64[4]
            %b = prim.map %x shape=[4] expr="(i64) abs(neg(a0))" : i64[4]
            %d = prim.map %b shape=[4] expr="(i64) exp(f32(a0))" : f32[4]
            output "d" %d
        "#]],
        );
    }

    #[test]
    fn a_writer_of_state_stays_out_of_a_group_that_others_wait_for() {
        let before = "
            %x = input f32[2,2]
            %w = weight f32[2,2]
            %g = matmul %x %x
            %new = sub %w %g
            %y = matmul %g %w
            output y %y
            update %w %new";
        check(
            fuse,
            before,
            expect![[r#"
            %x = input f32[2,2]
            %w = weight f32[2,2]
            %g = prim.contraction %x %x product="matmul" epilogue="(f32) a0" : f32[2,2]
            %new = prim.map %w %g shape=[2,2] expr="(f32,f32) sub(a0,a1)" : f32[2,2]
            %y = prim.contraction %g %w product="matmul" epilogue="(f32) a0" : f32[2,2]
            output "y" %y
            update %w %new
        "#]],
        );
    }
}
