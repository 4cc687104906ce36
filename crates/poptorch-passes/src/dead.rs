use poptorch_ir::{Graph, GraphError, Rewriter};

/// Drops the nodes, inputs and state included, that no result depends on.
pub(crate) fn remove_dead(graph: &Graph) -> Result<Graph, GraphError> {
    let is_live = graph.ancestors(graph.results().chain(graph.updates().map(|(state, _)| state)));
    let mut rewriter = Rewriter::new(graph);
    graph.nodes().filter(|(id, _)| is_live[id.index()]).for_each(|(id, _)| rewriter.copy(id));
    rewriter.finish()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::check;

    #[test]
    fn unused_inputs_state_and_ops_go_but_state_that_is_written_stays() {
        let before = "
            %x = input f32[2]
            %unused = input f32[2]
            %idle = weight f32[2]
            %last = buffer f32[2]
            %dead = add %unused %idle
            update %last %x";
        check(
            remove_dead,
            before,
            expect![[r#"
            %x = input f32[2]
            %last = buffer f32[2]
            update %last %x
        "#]],
        );
    }
}
