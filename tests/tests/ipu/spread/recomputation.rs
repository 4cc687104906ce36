//! Recomputation on the CPU, where it changes no bit and saves memory.

use poptorch_compiler::{Mode, Placement};
use poptorch_tests::io;

use super::{Model, STEPS, adam, tower};

const BLOCKS: usize = 16;

/// The peak memory of a step, and the weights after some.
fn train(model: &Model, settings: &str) -> (usize, Vec<poptorch_compiler::Tensor>) {
    let mut session = model.session(Some(&adam()), &format!("threads=1 {settings}")).unwrap();
    let peak = session.prepare(Mode::Training, &io(&(model.batch)(4096, 0))).unwrap().peak_bytes;
    (0..STEPS).for_each(|step| _ = session.train(&io(&(model.batch)(8, step))).unwrap());
    (peak, session.weights().iter().map(|(_, value)| value.clone()).collect())
}

#[test]
fn every_mode_gives_the_same_bits_in_less_memory() {
    let model = tower(BLOCKS, 12, |_, _, _| ());
    let (plain, expected) = train(&model, "");
    for (mode, percent) in [("Standard", 90), ("NormOnly", 90), ("RecomputeAll", 50)] {
        let (peak, weights) = train(&model, &format!("autoRecomputation={mode}"));
        assert!(100 * peak < percent * plain, "{mode} takes {peak} bytes, and the plain run {plain}");
        assert!(weights == expected, "{mode}");
    }
}

#[test]
fn checkpoints_and_stages_bound_what_is_alive_at_once() {
    let (plain, expected) = train(&tower(BLOCKS, 12, |_, _, _| ()), "");
    let marked = tower(BLOCKS, 12, |g, block, x| {
        if block % 4 == 0 {
            g.recomputation_checkpoint(x).unwrap();
        }
    });
    let named = tower(BLOCKS, 12, |g, block, x| g.suggest_name(x, &format!("x{block}")));
    let staged = tower(BLOCKS, 12, |g, block, _| g.set_placement(Placement::on_ipu(block / 4)));
    for (model, settings) in [
        (&marked, "autoRecomputation=RecomputeAll"),
        (&marked, "autoRecomputation=Pipeline"),
        (&named, "autoRecomputation=Pipeline recomputation_checkpoints=x4,x8,x12"),
        (&staged, "autoRecomputation=Pipeline"),
    ] {
        let (peak, weights) = train(model, settings);
        assert!(2 * peak < plain, "{settings} takes {peak} bytes, and the plain run {plain}");
        // Nothing is fused across a checkpoint, which may round differently.
        weights
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| poptorch_tests::assert_close(settings, found, expected));
    }
    assert_eq!(train(&marked, "").0, plain);
    assert_eq!(train(&named, "autoRecomputation=Pipeline").0, plain);
}

#[test]
fn marked_ops_run_twice() {
    let products = |is_marked: bool| {
        let mut g = poptorch_tests::Case::new(poptorch_compiler::DType::F32);
        let x = g.x(&[4, 3]);
        let hidden = |g: &mut poptorch_compiler::Builder| g.linear("hidden", x, 3, 5).unwrap();
        let y = if is_marked { g.recomputed(hidden) } else { hidden(&mut g) };
        let y = g.linear("head", y, 5, 2).unwrap();
        g.conclude(&[y]).unwrap();
        let compiler = poptorch_compiler::Compiler::new(g.graph().clone()).optimizer(adam());
        let mixed = compiler.clone().options(crate::agree::options("autoRecomputation=Standard")).build();
        assert_eq!(mixed.err() == Some(poptorch_compiler::Error::MixedRecomputation), is_marked);
        let ops = compiler.build().unwrap().profile(Mode::Training, &io(&g.inputs)).unwrap();
        ops.iter().filter(|op| op.primitive == "matmul").count()
    };
    // Two forward, two for the weights' gradients and one between the layers.
    assert_eq!([products(false), products(true)], [5, 6]);
}
