//! What each strategy and lever costs and saves in the model.

use poptorch_compiler::Profile;
use poptorch_model::MemoryKind;

use super::{adam, tower};

const BLOCKS: usize = 8;
const WIDTH: usize = 96;

fn training(rows: usize, settings: &str) -> Profile {
    tower(BLOCKS, WIDTH, |_, _, _| ()).profile(Some(&adam()), rows, settings).unwrap()
}

fn most_data(profile: &Profile) -> u64 {
    profile.data_bytes().chunks(profile.target().tiles_per_ipu).map(|tiles| tiles.iter().sum()).max().unwrap()
}

#[test]
fn a_pipeline_takes_the_time_of_its_slowest_ipu_in_each_step() {
    let [one, sharded, pipelined] = ["", "num_ipus=4 execution_mode=Sharded", "num_ipus=4 autoRecomputation=None"]
        .map(|own| training(64, &format!("gradient_accumulation=32 syntheticDataMode=Zeros {own}")));
    let pipeline = pipelined.pipeline().unwrap();
    let step = |step: u64| {
        let busy = pipeline.stages.iter().zip(0..).filter(|(_, stage)| (*stage..stage + 32).contains(&step));
        (0..4)
            .map(|ipu| busy.clone().filter(|(it, _)| it.ipu == ipu).map(|(it, _)| it.cycles).sum::<u64>())
            .max()
            .unwrap()
    };
    assert_eq!((pipeline.steps, pipeline.cycles), (32 + 7 - 1, (0..38).map(step).sum()));
    assert!(sharded.cycles() > one.cycles() && 2 * pipelined.cycles() < one.cycles(), "{pipelined}");
    assert!(2 * most_data(&sharded) < most_data(&one), "{sharded}");
}

#[test]
fn a_stash_is_as_deep_as_the_stages_that_it_spans() {
    let profile = training(64, "gradient_accumulation=5 num_ipus=3");
    let stashes = profile.tensors().iter().filter(|tensor| tensor.kind == MemoryKind::Stashes);
    let depth =
        |name: &str| stashes.clone().find(|it| it.name == name).map(|it| it.bytes / it.ty.bytes().unwrap() as u64);
    // The embedding reads the words in stage 0, and its gradient does in stage 4.
    assert_eq!(depth("words"), Some(5));
    let kept = training(64, "gradient_accumulation=5 num_ipus=3 autoRecomputation=None");
    assert!(2 * profile.memory()[MemoryKind::Stashes] < kept.memory()[MemoryKind::Stashes]);
    assert!(profile.cost().flops > kept.cost().flops);
}

#[test]
fn pipelined_inference_takes_a_step_for_each_iteration_and_later_stage() {
    let profile = tower(4, 16, |_, _, _| ()).profile(None, 4, "num_ipus=3 device_iterations=10").unwrap();
    assert_eq!(profile.pipeline().map(|it| (it.stages.len(), it.steps)), Some((3, 12)));
}

#[test]
fn each_replica_keeps_its_share_of_sharded_optimizer_state() {
    let moments = |profile: &Profile| {
        profile.tensors().iter().filter(|it| it.name.starts_with("Accl")).map(|it| it.bytes).sum::<u64>()
    };
    let weights = (BLOCKS * (WIDTH + 2) + super::WORDS) * WIDTH;
    let sharding = "location_optimizer=useReplicatedTensorSharding=1,minElementsForReplicatedTensorSharding=0";
    for replicas in [2, 4, 8] {
        let [whole, sharded] = ["", sharding].map(|own| training(4, &format!("replication_factor={replicas} {own}")));
        assert_eq!([moments(&whole), moments(&sharded)], [8 * weights as u64, 8 * weights as u64 / replicas]);
        // A ring passes each byte on twice, except for the replica's own share.
        let sent = 2 * 4 * weights as u64 * (replicas - 1) / replicas;
        assert_eq!([whole.cost().collective_bytes, sharded.cost().collective_bytes], [sent; 2]);
    }
}

#[test]
fn levers_trade_time_for_memory() {
    let plain = training(256, "gradient_accumulation=2");
    for (own, kind) in [
        ("location_activation.onChip=0", MemoryKind::Temporaries),
        ("autoRecomputation=RecomputeAll", MemoryKind::Temporaries),
        ("location_weight.onChip=0", MemoryKind::Weights),
        ("location_optimizer.onChip=0", MemoryKind::OptimizerState),
        ("location_accumulator.onChip=0", MemoryKind::Accumulators),
        ("execution_mode=Phased", MemoryKind::Temporaries),
    ] {
        let profile = training(256, &format!("gradient_accumulation=2 {own}"));
        assert!(3 * profile.memory()[kind] < 2 * plain.memory()[kind], "{own}: {profile}\n{plain}");
        assert!(most_data(&profile) < most_data(&plain) && profile.cycles() > plain.cycles(), "{own}");
    }
}

#[test]
fn what_overlaps_takes_less_time() {
    let io = "tiles_per_ipu=72 numIOTiles=32 execution_mode=Sharded gradient_accumulation=4 device_iterations=2";
    let overlapped = |overlap: &str| format!("{io} overlapped_inputs=words={overlap},gain={overlap},labels={overlap}");
    let updates = "num_ipus=3 gradient_accumulation=5 accumulateOuterFragmentSettings.schedule=";
    let excluding = format!("{updates}Scheduler accumulateOuterFragmentSettings.excludedVirtualGraphs=0");
    let replicas = "replication_factor=2 replicatedCollectivesSettings.mergeAllReduceCollectives=";
    for (slow, quick) in [
        (overlapped("none"), overlapped("accumulation")),
        (overlapped("accumulation"), overlapped("iterations")),
        (format!("{io} location_weight=onChip=0"), format!("{io} location_weight=onChip=0,useIOTilesToLoad=1")),
        (format!("{updates}Serial"), excluding.clone()),
        (excluding, format!("{updates}Scheduler")),
        (format!("{replicas}false"), format!("{replicas}true")),
    ] {
        assert!(training(64, &quick).cycles() < training(64, &slow).cycles(), "{quick}");
    }
    let phased = training(64, "execution_mode=Phased num_ipus=2");
    assert!(phased.cost().off_chip_cycles < phased.ops().iter().map(|op| op.cost.off_chip_cycles).sum::<u64>() * 4 / 5);
}

#[test]
fn an_update_moves_only_the_gradient_of_a_shared_weight_between_ipus() {
    let profile =
        super::plain_tower().profile(Some(&adam()), 2, "gradient_accumulation=5 placement=0,0,1,1,2,2").unwrap();
    let moved = profile.ops().iter().filter(|op| op.label.starts_with("Accum___") && op.cost.link_bytes > 0);
    let moved: Vec<_> = moved.map(|op| (&*op.label, op.cost.link_bytes)).collect();
    // It goes to the table's IPU, and zeros come back.
    assert_eq!(moved, [("Accum___table___part1", 2 * 11 * 9 * 4)]);
}
