//! Each strategy and each lever by itself.

use poptorch_compiler::{Builder, DType, Dim, Lamb, Optimizer, Placement, Sgd};
use poptorch_model::MemoryKind;
use poptorch_tests::{Built, Classifier, assert_close, floats, io};

use super::{Model, adam, placed_tower, plain_tower};

const IO: &str = "tiles_per_ipu=35 numIOTiles=32";

#[test]
fn pipelines_follow_the_plain_run_in_m_plus_s_minus_one_steps() {
    for (ipus, micro_batches, own) in [
        (2, 3, ""),
        (2, 8, "autoRecomputation=None"),
        (3, 5, "enable_fusion=false"),
        (4, 7, "location_activation.onChip=0"),
        (3, 6, "placement=0,1,2,2,2,2 accumulateOuterFragmentSettings.schedule=Scheduler"),
    ] {
        let shared = format!("gradient_accumulation={micro_batches} device_iterations=2");
        let profile = plain_tower().assert_follows(&adam(), &shared, &format!("num_ipus={ipus} {own}"));
        let pipeline = profile.pipeline().unwrap();
        let expected: Vec<_> = (0..ipus).chain((0..ipus - 1).rev()).collect();
        assert_eq!(pipeline.stages.iter().map(|stage| stage.ipu).collect::<Vec<_>>(), expected);
        assert_eq!(pipeline.steps, micro_batches + expected.len() as u64 - 1);
        assert!(profile.cost().link_bytes > 0 && profile.memory()[MemoryKind::Stashes] > 0);
    }
}

#[test]
fn a_models_own_placement_may_start_anywhere_and_return_to_an_ipu() {
    let model = placed_tower(&[0, 2, 1, 0].map(Placement::on_ipu));
    let profile = model.assert_follows(&adam(), "gradient_accumulation=7", "");
    let ipus: Vec<_> = profile.pipeline().unwrap().stages.iter().map(|stage| stage.ipu).collect();
    assert_eq!((ipus, profile.target().ipus), (vec![0, 2, 1, 0, 1, 2, 0], 3));
    assert!(model.assert_follows(&adam(), "", "execution_mode=Sharded").pipeline().is_none());

    let profile = plain_tower().assert_follows(&adam(), "gradient_accumulation=3", "placement=1,1,1,0,0,0");
    assert_eq!(profile.pipeline().unwrap().stages.len(), 3);
}

#[test]
fn sharded_steps_follow_the_plain_run() {
    let clipped: Optimizer = Sgd::new(0.1).momentum(0.9).max_grad_norm(0.5).into();
    for optimizer in [adam(), clipped, Lamb::new(0.01).epsilon(1e-3).into()] {
        plain_tower().assert_follows(&optimizer, "", "num_ipus=3");
        plain_tower().assert_follows(&optimizer, "gradient_accumulation=2", "num_ipus=2 execution_mode=Sharded");
    }
}

#[test]
fn batch_norms_keep_their_statistics_in_every_strategy() {
    let optimizer = Sgd::new(0.01).momentum(0.5).into();
    for own in ["num_ipus=2", "num_ipus=3 execution_mode=Sharded", "num_ipus=2 execution_mode=Phased"] {
        Model::from(Classifier::convolutional(4, 2)).assert_follows(
            &optimizer,
            "gradient_accumulation=3 replication_factor=2",
            own,
        );
    }
}

#[test]
fn phases_follow_the_plain_run_with_every_liveness() {
    let serial = ["AlwaysLive", "OffChipAfterFwd", "OffChipAfterFwdNoOverlap", "OffChipAfterEachPhase"];
    let moved = serial.map(|liveness| {
        let own = format!("execution_mode=Phased serial_phases_execution=true tensors_liveness={liveness}");
        plain_tower().assert_follows(&adam(), "", &own).cost().off_chip_bytes
    });
    assert!(moved[0] > 0 && moved.is_sorted_by(|a, b| a < b), "{moved:?}");

    let parallel = placed_tower(&[0, 1, 2, 3].map(|phase| Placement::on_ipu(phase % 2).in_phase(phase)));
    for own in ["", "tensors_liveness=OffChipAfterFwd", "separate_backward_phase=true"] {
        parallel.assert_follows(&adam(), "gradient_accumulation=2", &format!("execution_mode=Phased {own}"));
    }
    plain_tower().assert_follows(&adam(), "", "execution_mode=Phased num_ipus=4 executionPhaseSettings.phases=2");
}

#[test]
fn each_class_of_tensor_may_be_off_chip_or_on_the_io_tiles() {
    for class in ["activation", "weight", "optimizer", "accumulator"] {
        let follow = |fields| {
            plain_tower().assert_follows(&adam(), "gradient_accumulation=2", &format!("{IO} location_{class}={fields}"))
        };
        for fields in ["onChip=0", "onChip=0,useIOTilesToLoad=1,useIOTilesToStore=1"] {
            let profile = follow(fields);
            assert!(profile.off_chip_memory() > 0 && profile.cost().off_chip_bytes > 0, "{class}");
        }
        let profile = follow("useIOTilesToStore=1");
        assert!(profile.off_chip_memory() == 0 && profile.data_bytes()[3..].iter().any(|&bytes| bytes > 0), "{class}");
    }
}

#[test]
fn overlapped_streams_follow_the_plain_run() {
    let own = format!("{IO} overlapped_inputs=words=accumulation,gain=iterations overlapped_outputs=logits=iterations");
    plain_tower().assert_follows(&adam(), "gradient_accumulation=2 device_iterations=2", &own);
    plain_tower().assert_follows(
        &adam(),
        "gradient_accumulation=2",
        &format!("{own} num_ipus=2 execution_mode=Sharded"),
    );
}

#[test]
fn uneven_micro_batches_follow_the_plain_run() {
    let shared = "gradient_accumulation=3 replication_factor=2 broadcast_buffers=false meanAccumulationAndReplicationReductionStrategy=Running";
    let own = "device=sim tiles_per_ipu=3 num_ipus=2 location_accumulator.useReplicatedTensorSharding=1";
    for model in [plain_tower(), Classifier::convolutional(4, 2).into()] {
        let [cpu, sim] = ["", own].map(|own| {
            let mut session = model.session(Some(&Sgd::new(0.05).into()), &format!("{shared} {own}")).unwrap();
            let batches = [4, 4, 2].map(|rows| (model.batch)(rows, rows as u64));
            let weighted: Vec<_> = batches.iter().map(|batch| (io(batch), batch[0].1.shape()[0] as f64)).collect();
            (0..3).for_each(|_| _ = session.train_micro_batches(&weighted).unwrap());
            session.weights()
        });
        cpu.iter().for_each(|(name, expected)| assert_close(name, &sim[name], expected));
    }
}

#[test]
fn replicas_follow_the_plain_run_with_any_state_sharded() {
    let sharded = |class: &str| {
        format!("location_{class}=useReplicatedTensorSharding=1,minElementsForReplicatedTensorSharding=20")
    };
    let lamb: Optimizer = Lamb::new(0.01).epsilon(1e-3).max_grad_norm(1.0).into();
    for (optimizer, shared) in [
        (adam(), "replication_factor=2"),
        (lamb, "replication_factor=4 gradient_accumulation=2 input_group_size=2 input_cgt=Orthogonal"),
        (
            adam(),
            "replication_factor=2 gradient_accumulation=2 meanAccumulationAndReplicationReductionStrategy=Running",
        ),
        (
            adam(),
            "replication_factor=2 automaticLossScalingSettings.enabled=true accumulationAndReplicationReductionType=Sum",
        ),
    ] {
        let merged = "replicatedCollectivesSettings.mergeAllReduceCollectives=true".into();
        for own in [String::new(), merged, sharded("optimizer"), sharded("weight"), sharded("accumulator")] {
            assert!(plain_tower().assert_follows(&optimizer, shared, &own).cost().collective_bytes > 0);
        }
    }
}

#[test]
fn a_stage_may_update_a_buffer_whose_old_value_its_gradient_needs() {
    let mut g = Builder::new();
    let mut build = || -> Built<()> {
        let x = g.input("x", DType::F32, [Dim::open("batch"), 4.into()])?;
        let scale = g.buffer("scale", floats(DType::F32, &[4], 5))?;
        let y = g.linear("early", x, 4, 4).and_then(|y| g.mul(y, scale))?;
        g.cos(scale).and_then(|next| g.update(scale, next))?;
        g.set_placement(Placement::on_ipu(1));
        let logits = g.linear("late", y, 4, 4).and_then(|y| g.add(y, scale))?;
        let loss = g.mse(logits, x)?;
        g.output("logits", logits).and_then(|()| g.set_loss(loss))
    };
    build().unwrap();
    let batch = |rows: usize, seed: u64| vec![("x".into(), floats(DType::F32, &[rows, 4], seed))];
    let model = Model { graph: g.finish(), batch: Box::new(batch) };
    for recomputation in ["None", "Pipeline"] {
        model.assert_follows(&adam(), "gradient_accumulation=3", &format!("autoRecomputation={recomputation}"));
    }
}
