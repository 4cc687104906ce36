//! Spreads that cannot be, and what their errors say.

use poptorch_compiler::{Compiler, DType, Mode, Placement, Tensor};
use poptorch_tests::{Case, io};

use super::{adam, placed_tower, plain_tower};
use crate::agree::options;

#[test]
fn errors_give_the_numbers_and_the_cure() {
    let on = Placement::on_ipu;
    let io = "execution_mode=Sharded numIOTiles=32";
    for (model, settings, words) in [
        (
            plain_tower(),
            "num_ipus=3 gradient_accumulation=4",
            &["is 4", "which is 5 (3 forward and 2 more", "Sharded"][..],
        ),
        (placed_tower(&[on(0), on(1)]), "", &["`gradient_accumulation` is 1", "which is 3"]),
        (plain_tower(), "placement=0,0,1", &["3 entries", "6 layers", "`fc0`", "one IPU for each layer"]),
        (plain_tower(), "placement=0,0,0,0,1,1,1", &["7 entries", "6 layers"]),
        (plain_tower(), "placement=0,0,0,1,2,2 num_ipus=2", &["on IPU 2", "has 2", "raise `num_ipus`"]),
        (placed_tower(&[on(0), on(1)]), "num_ipus=1", &["on IPU 1", "has 1"]),
        (
            placed_tower(&[on(1), on(1).in_phase(1)]),
            "execution_mode=Phased",
            &["phase 0 on IPU 1", "both be even", "serial_"],
        ),
        (plain_tower(), "execution_mode=Phased num_ipus=3", &["2 sets", "3 IPUs", "multiple of 2"]),
        (
            placed_tower(&[on(0), on(1).in_phase(3)]),
            "execution_mode=Phased executionPhaseSettings.phases=2",
            &["phase 3", "are 2"],
        ),
        (placed_tower(&[on(0).in_stage(0), on(1).in_stage(0)]), "", &["stage 0", "IPU 0 and on IPU 1"]),
        (placed_tower(&[on(0).in_stage(0), on(1).in_stage(1), on(0).in_stage(0)]), "", &["in stage 0", "of stage 1"]),
        (plain_tower(), "num_ipus=2 virtualGraphMode=Manual", &["no op is placed"]),
        (plain_tower(), "num_ipus=2 virtualGraphMode=Off", &["`Off`", "`num_ipus` is `2`"]),
        (plain_tower(), "execution_mode=Sharded enablePipelining=true", &["set only one"]),
        (plain_tower(), "numIOTiles=40", &["40 IO tiles", "IPU's 40", "lower"]),
        (plain_tower(), "overlapped_inputs=gain=iterations", &["`gain`", "`numIOTiles`"]),
        (plain_tower(), "location_weight=onChip=0,useIOTilesToLoad=1", &["`table`", "`numIOTiles`"]),
        (
            plain_tower(),
            "numIOTiles=32 execution_mode=Pipelined overlapped_inputs=gain=iterations",
            &["`gain`", "Sharded"],
        ),
        (plain_tower(), &format!("{io} overlapped_inputs=gian=iterations"), &["`gian`", "gain"]),
        (plain_tower(), "recomputation_checkpoints=nothing", &["`nothing`"]),
    ] {
        let message = model.profile(Some(&adam()), 2, settings).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{settings}: {message}");
    }
    let message = plain_tower().profile(None, 2, "num_ipus=3 device_iterations=2").unwrap_err().to_string();
    assert!(message.contains("`device_iterations` is 2") && message.contains("which is 3;"), "{message}");
    let last_only =
        plain_tower().profile(None, 2, &format!("{io} overlapped_outputs=logits=iterations output_mode=Final"));
    assert!(last_only.unwrap_err().to_string().contains("All or Sum"));
}

#[test]
fn a_buffer_that_a_later_stage_updates_is_refused_in_a_pipeline_only() {
    let mut g = Case::new(DType::F32);
    let (x, last) = (g.x(&[2]), g.buffer("last", Tensor::new([2], &[1.0_f32, 2.0]).unwrap()).unwrap());
    let early = g.add(x, last).unwrap();
    g.set_placement(Placement::on_ipu(1));
    let late = g.mul(early, early).unwrap();
    g.update(last, late).and_then(|()| g.output("y", late)).unwrap();
    let run = |mode: &str| {
        let settings = format!("device=sim tiles_per_ipu=2 device_iterations=2 execution_mode={mode}");
        let mut session = Compiler::new(g.graph().clone()).options(options(&settings)).build().unwrap();
        let (inputs, mut outputs) =
            (vec![("x0".into(), Tensor::new([4], &[1.0_f32; 4]).unwrap())], poptorch_compiler::Outputs::new());
        session
            .infer_and_update_into(&io(&inputs), &mut outputs)
            .map(|()| outputs["y"].values::<f32>().unwrap().to_vec())
    };
    assert_eq!(run("Sharded").unwrap(), [4.0, 9.0, 25.0, 100.0]);
    let message = run("Pipelined").unwrap_err().to_string();
    assert!(message.contains("`last` f32[2] is read in stage 0 and updated in stage 1"), "{message}");
}

#[test]
fn a_fault_in_one_replicas_pipeline_leaves_the_weights_and_the_next_step_whole() {
    let (model, shared) = (plain_tower(), "gradient_accumulation=3 replication_factor=2");
    let own = "device=sim tiles_per_ipu=2 num_ipus=2 location_weight=useReplicatedTensorSharding=1,minElementsForReplicatedTensorSharding=0";
    let weights = [String::new(), own.into()].map(|own| {
        let mut session = model.session(Some(&adam()), &format!("{shared} {own}")).unwrap();
        let (good, before) = (model.step(&session, Mode::Training, 2, 0), session.weights());
        let mut bad = good.clone();
        bad[2].1.values_mut::<i64>().unwrap()[7] = 99;
        assert!(session.train(&io(&bad)).unwrap_err().to_string().contains("99"));
        assert!(session.weights().iter().eq(before.iter()));
        session.train(&io(&good)).unwrap();
        session.weights()
    });
    weights[0].iter().for_each(|(name, expected)| poptorch_tests::assert_close(name, &weights[1][name], expected));
}
