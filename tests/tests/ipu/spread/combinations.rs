//! Strategies and levers together, drawn at random. Set `POPTORCH_RANDOM_SPREADS` to try more of them.

use poptorch_compiler::{DType, Lamb, Optimizer, Sgd};
use poptorch_tests::{Classifier, random_graph};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::{Model, adam, plain_tower};
use crate::agree::Trial;

/// Each with the accumulation that it needs.
const STRATEGIES: &[(&str, usize)] = &[
    ("", 1),
    ("num_ipus=2 execution_mode=Pipelined", 3),
    ("num_ipus=3 execution_mode=Pipelined", 5),
    ("num_ipus=3 execution_mode=Sharded", 1),
    ("num_ipus=2 execution_mode=Phased", 1),
    ("num_ipus=2 execution_mode=Phased tensors_liveness=OffChipAfterFwd", 1),
    ("execution_mode=Phased serial_phases_execution=true tensors_liveness=OffChipAfterEachPhase", 1),
    ("num_ipus=2 execution_mode=Phased serial_phases_execution=true separate_backward_phase=true", 1),
];
const RECOMPUTATIONS: &[&str] = &["auto", "None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"];
const LEVERS: &[&str] = &[
    "location_activation.onChip=0",
    "location_weight.onChip=0",
    "location_optimizer.onChip=0",
    "location_accumulator.onChip=0",
    "location_weight=useReplicatedTensorSharding=1,minElementsForReplicatedTensorSharding=20",
    "location_optimizer=useReplicatedTensorSharding=1,minElementsForReplicatedTensorSharding=0",
    "location_accumulator.useReplicatedTensorSharding=1",
    "tiles_per_ipu=34 numIOTiles=32 location_weight.useIOTilesToLoad=1 location_activation.useIOTilesToStore=1",
    "available_memory_proportion=0",
    "accumulateOuterFragmentSettings.schedule=OverlapCycleOptimized",
    "replicatedCollectivesSettings.mergeAllReduceCollectives=true",
    "enable_fusion=false",
];
const PIECES: &[&str] = &["", "", "batchSerializationSettings.factor=3", "serialized_matmuls=fc*=output_channels:3"];

fn runner(cases: u32) -> TestRunner {
    let cases = std::env::var("POPTORCH_RANDOM_SPREADS").map_or(cases, |count| count.parse().unwrap());
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 20, ..Config::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
}

/// Settings, with the accumulation that they need.
fn spreads() -> impl Strategy<Value = (String, usize)> {
    (select(STRATEGIES), select(RECOMPUTATIONS), subsequence(LEVERS, 0..6)).prop_map(
        |((strategy, least), recomputation, levers)| {
            (format!("{strategy} autoRecomputation={recomputation} {}", levers.join(" ")), least)
        },
    )
}

#[test]
fn random_combinations_follow_the_plain_run() {
    let batching = (0..2_usize, 1..4_usize, select(&["Running", "Post"][..]), select(PIECES));
    let outcome = runner(40).run(&(spreads(), batching, 0..4_usize), |((own, least), (more, replicas, mean, pieces), case)| {
        let optimizer: Optimizer = match case {
            0 => adam(),
            1 => Lamb::new(0.01).epsilon(1e-3).into(),
            _ => Sgd::new(0.02).momentum(0.5).max_grad_norm(1.0).into(),
        };
        let model = if case == 3 { Model::from(Classifier::convolutional(4, 2)) } else { plain_tower() };
        // The convolutional net has no such products.
        let pieces = if case == 3 && pieces.contains("fc") { "" } else { pieces };
        let shared = format!(
            "gradient_accumulation={} replication_factor={replicas} meanAccumulationAndReplicationReductionStrategy={mean}",
            least + more
        );
        model.assert_follows(&optimizer, &shared, &format!("{own} {pieces}"));
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn random_graphs_give_the_cpus_numbers_however_they_are_spread() {
    let spreads = spreads().prop_filter("a trial has one micro-batch", |(_, least)| *least == 1);
    let graphs = (select(&[DType::F32, DType::F32, DType::F64][..]), 6..24_usize, any::<u64>().no_shrink());
    let outcome = runner(120).run(&(spreads, graphs), |((own, _), (dtype, ops, seed))| {
        let g = random_graph(dtype, seed, ops);
        Trial { own: &own, ..Trial::new(g.graph(), &g.inputs) }
            .assert_agrees(&format!("seed {seed} with {own}:\n{}", g.graph()), 3);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}
