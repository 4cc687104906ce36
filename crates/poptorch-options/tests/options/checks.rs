//! What a session refuses or warns of.

use std::path::Path;

use poptorch_options::{Key, Kind, OptionError, Options, Status};

use crate::options;

#[test]
fn typed_values_are_held_to_the_same_ranges() {
    let default = Options::default;
    assert_eq!(default().with_threads(1024).check(), Ok(()));
    for (options, expected) in [
        (default().with_threads(0), "threads"),
        (default().with_device_iterations(usize::MAX), "device_iterations"),
        (default().with_input_group_size(0), "input_group_size"),
        (default().with_loss_scaling_threshold(f64::NAN), "automaticLossScalingSettings.thresholdUpperCountProportion"),
        (default().with_memory_proportion(0, -0.1), "available_memory_proportion"),
        (options("numIOTiles=33"), "numIOTiles"),
    ] {
        assert!(matches!(options.check(), Err(OptionError::Value { key, .. }) if key == expected), "{expected}");
    }
}

#[test]
fn options_at_odds_are_refused_by_both_names() {
    for settings in [
        "enableGradientAccumulation=false gradient_accumulation=2",
        "enableReplicatedGraphs=false replication_factor=2",
        "output_return_period=3 device_iterations=4 output_mode=EveryN",
        "input_group_size=2 replication_factor=1",
        "input_group_size=2 replication_factor=3",
        "distributed_process_id=1 num_distributed_processes=1",
        "globalReplicationFactor=3 replication_factor=2",
        "globalReplicationFactor=4 replication_factor=2 num_distributed_processes=3",
        "globalReplicaOffset=1 replication_factor=2 num_distributed_processes=3",
        "globalReplicaOffset=4 globalReplicationFactor=4",
        "enableDistributedReplicatedGraphs=false globalReplicationFactor=2",
        "partialsTypeMatMuls=half matmulOptions=partialsType=float",
        "firstDotOp=5 finalDotOp=4",
        "enableExplicitMainLoops=true useHostCopyOps=false",
        "aliasZeroCopy=true explicitRecomputation=false",
        "opxModifyChecking=true replication_factor=2",
        "tensors_liveness=3 serial_phases_execution=false",
    ] {
        let Err(OptionError::Conflict { key, other, .. }) = options(settings).check() else { panic!("{settings}") };
        assert!(settings.starts_with(key) && settings.contains(other), "{settings}");
    }
}

#[test]
fn only_what_can_be_honoured_is_accepted() {
    for settings in [
        "output_return_period=2 device_iterations=4 output_mode=EveryN",
        "enableExplicitIR=true aliasZeroCopy=true",
        "ipu_id=0 sync_pattern=2 available_memory_proportion.0=0.3",
        "enableOutlining=false kahnTieBreaker=FIFO outlineThreshold=-inf",
        "execution_mode=Sharded connection_type=1 replication_factor=1 location_weight.onChip=1",
    ] {
        assert_eq!(options(settings).check(), Ok(()), "{settings}");
    }
    for key in Key::all().filter(|key| key.status() == Status::ClosedSdk) {
        let value = if key.kind() == Kind::Bool { "true" } else { "a=b" };
        assert_eq!(
            options(&format!("{}={value}", key.name())).check(),
            Err(OptionError::ClosedSdk { key: key.name() })
        );
    }
}

#[test]
fn a_default_follows_other_options_and_a_different_value_wins_with_a_warning() {
    let distributed = options("num_distributed_processes=3 distributed_process_id=2 replication_factor=4");
    assert_eq!(
        ["globalReplicationFactor", "globalReplicaOffset"].map(|key| distributed.get(key).unwrap()),
        ["12", "8"]
    );
    let in_replicas = options("globalReplicationFactor=12 globalReplicaOffset=8 replication_factor=4");
    assert_eq!((in_replicas.check(), in_replicas.process_id(), in_replicas.processes()), (Ok(()), 2, 3));
    let agreeing = options("gradient_accumulation=2 enableGradientAccumulation=true");
    assert!(agreeing.warnings().is_empty() && Options::default().warnings().is_empty());

    let differing = options("enableGradientAccumulation=true");
    assert_eq!(differing.get("enableGradientAccumulation").unwrap(), "true");
    let warning =
        "option `enableGradientAccumulation` is set to true, in place of false (from gradient_accumulation > 1)";
    assert_eq!(differing.warnings(), [warning]);
}

#[test]
fn the_other_spelling_of_log_dir_only_warns() {
    let options = options("log_dir=wanted logDir=other");
    assert_eq!(options.log_dir(), Path::new("wanted"));
    assert_eq!(options.warnings(), ["option `logDir` is ignored; set `log_dir`"]);
}
