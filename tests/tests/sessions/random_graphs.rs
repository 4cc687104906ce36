//! Seeded random graphs against the plain loops. Set `POPTORCH_RANDOM_GRAPHS` to try more of them.

use poptorch_compiler::DType;
use poptorch_tests::{assert_like_plain_loops, random_graph};

#[test]
fn random_graphs_match_the_plain_loops() {
    let count = std::env::var("POPTORCH_RANDOM_GRAPHS").map_or(120, |count| count.parse().unwrap());
    let mut trained = 0;
    for seed in 0..count {
        let g = random_graph(DType::F32, seed, 3 + seed as usize % 11);
        trained += u64::from(assert_like_plain_loops(&format!("seed {seed}:\n{}", g.graph()), g.graph(), &g.inputs));
    }
    assert!(trained > count / 2, "most graphs must have a gradient, but only {trained} do");
}
