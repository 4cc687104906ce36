use poptorch_ir::{Builder, Graph, GraphError};
use poptorch_primitive::Term;

use crate::query::storage;

/// Adds a copy of each new value of state that is needed before the step is sure not to fault. The copy then counts
/// as the state's writer, and can wait.
pub(crate) fn defer_updates(graph: &Graph) -> Result<Graph, GraphError> {
    let is_early = graph.ancestors(graph.faulting_nodes().map(|id| graph.node(id).outputs()[0]));
    let mut without_updates = graph.clone();
    without_updates.clear_updates();
    let mut builder = Builder::from(without_updates);
    for (state, value) in graph.updates() {
        let needs_copy = is_early[graph.producer(storage(graph, value)).index()];
        let value = if needs_copy { builder.map(&[value], &[Term::arg(0)])?[0] } else { value };
        builder.update(state, value)?;
    }
    Ok(builder.finish())
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn a_new_value_that_precedes_a_fault_is_copied() {
        let before = "
            %i = input i64[1]
            %early = buffer f32[2]
            %late = buffer f32[2]
            %a = neg %early
            %b = neg %late
            %y = gather %a %i axis=0
            output y %y
            update %early %a
            update %late %b";
        check(
            defer_updates,
            before,
            expect![[r#"
            %i = input i64[1]
            %early = buffer f32[2]
            %late = buffer f32[2]
            %a = prim.map %early shape=[2] expr="(f32) neg(a0)" : f32[2]
            %b = prim.map %late shape=[2] expr="(f32) neg(a0)" : f32[2]
            %y = prim.gather %a %i axis=0 : f32[1]
            %6 = prim.map %a shape=[2] expr="(f32) a0" : f32[2]
            output "y" %y
            update %early %6
            update %late %b
        "#]],
        );
    }
}
