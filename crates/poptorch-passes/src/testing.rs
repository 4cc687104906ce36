//! Passes tested as text.

use std::fmt::Debug;

use expect_test::Expect;
use poptorch_ir::Graph;

/// Checks what `pass` makes of `before`, whose ops are expanded first. Nodes that it leaves dead are not shown.
pub(crate) fn check<E: Debug>(pass: fn(&Graph) -> Result<Graph, E>, before: &str, after: Expect) {
    let graph = pass(&before.parse::<Graph>().unwrap().expand().unwrap()).unwrap();
    graph.verify().unwrap();
    after.assert_eq(&crate::dead::remove_dead(&graph).unwrap().to_string());
}
