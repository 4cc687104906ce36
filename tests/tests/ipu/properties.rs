//! Random small graphs on the simulator. Set `POPTORCH_RANDOM_GRAPHS` to try more of them.

use poptorch_compiler::DType;
use poptorch_tests::random_graph;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::agree::Trial;

#[test]
fn random_graphs_give_the_cpus_numbers_and_the_models_counts() {
    let cases = std::env::var("POPTORCH_RANDOM_GRAPHS").map_or(150, |count| count.parse().unwrap());
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 20, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let settings = (select(&[0.6, 0.002, 0.0002][..]), proptest::bool::weighted(0.7), any::<bool>());
    let strategy = (1..14_usize, any::<u64>().no_shrink(), select(&[1, 7, 64, 1472][..]), settings);
    let outcome = runner.run(&strategy, |(ops, seed, tiles, (proportion, fusion, checks))| {
        let g = random_graph(DType::F32, seed, ops);
        let settings = format!(
            "available_memory_proportion=0={proportion} enable_fusion={fusion} opxAliasChecking={checks} \
             opxModifyChecking={checks}"
        );
        let case = format!("seed {seed} with {settings}:\n{}", g.graph());
        Trial { settings: &settings, ..Trial::new(g.graph(), &g.inputs) }.assert_agrees(&case, tiles);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}
