//! The report, and its advice.

use poptorch_primitive::{Computation, Contraction, Expr, Product, View};
use poptorch_program::ipu::{Action, Blocks, Grid, IpuTarget, IpuVersion, Step};
use poptorch_program::{Operand, Storage};
use poptorch_tensor::{DType, TensorType};

use super::{Vectors, square};
use crate::Advice::{self, *};
use crate::Profile;

/// A program with a megabyte called `name` on tiles 3 and 5.
fn overfull(target: IpuTarget, name: &str, storage: Storage) -> Profile {
    let mut program = Vectors::new(target);
    let (seed, loss) = (program.state("seed", 1, 0), program.vector("loss", Storage::Loss, 1, 0));
    let spread = View::Broadcast([1 << 18].into()).apply(&seed.layout).unwrap();
    let spread = Operand::new(seed.variable, spread);
    let storages = match &storage {
        Storage::State(name) => [storage.clone(), Storage::State(format!("{name}2"))],
        _ => [storage.clone(), storage],
    };
    let mut steps = vec![square("loss", &seed, &loss, 0)];
    for (tile, storage) in [3, 5].into_iter().zip(storages) {
        steps.push(square(name, &spread, &program.vector(name, storage, 1 << 18, tile), tile));
    }
    Profile::new(&program.finish(steps))
}

#[test]
fn advice_follows_what_fills_the_tile() {
    let (whole, state) = (IpuTarget::default, |name: &str| Storage::State(name.into()));
    let cases: [(_, _, &[Advice]); 6] = [
        (whole(), Storage::Scratch, &[Accumulate, HalfPrecision]),
        (whole(), state("w"), &[HalfPrecision, SmallerModel]),
        (whole(), state("Accl2___w"), &[LeanerOptimizer, OptimizerOffChip, HalfPrecision, Freeze]),
        (whole(), state("Accum___w"), &[NoAccumulation, HalfPrecision, Freeze]),
        (whole().with_tiles(6), Storage::Scratch, &[MoreTiles, Accumulate, HalfPrecision]),
        (IpuTarget::new(IpuVersion::Ipu1), Storage::Scratch, &[Accumulate, LargerIpu, HalfPrecision]),
    ];
    for (target, storage, advice) in cases {
        let case = format!("{storage:?} on {target}");
        assert_eq!(overfull(target, "big", storage).advice(), advice, "{case}");
    }
}

#[test]
fn a_product_that_fills_its_tile_with_buffers_gets_advice_on_its_plan() {
    let cases: [(_, &[Advice]); 2] = [
        (DType::F32, &[SmallerBatch, LowerMemoryProportion]),
        (DType::F16, &[SmallerBatch, LowerMemoryProportion, HalfPartials]),
    ];
    for (dtype, advice) in cases {
        let mut program = Vectors::new(IpuTarget::default());
        let mut matrix = |name: &str, shape: [usize; 2], tile| {
            let mapping = Grid::on_tile(&shape, tile).into();
            program.0.variable(name, Storage::State(name.into()), TensorType::new(dtype, shape), mapping)
        };
        let operands = vec![matrix("a", [1, 1 << 18], 1), matrix("b", [1 << 18, 1], 2), matrix("c", [1, 1], 0)];
        let factors = operands[..2].iter().map(|factor| TensorType::new(DType::F32, factor.layout.shape())).collect();
        let matmul = Computation::new(Contraction::new(Product::Matmul, Expr::identity(DType::F32)).into(), factors);
        let work = Blocks::new(matmul.unwrap(), operands, Grid::on_tile(&[1, 1, 1 << 18], 0));
        let step = Step::new("layer", "matmul", Action::Compute(vec![work.into()]));
        let profile = Profile::new(&program.finish(vec![step]));
        assert_eq!(profile.advice(), advice, "{dtype}");
        assert_eq!(profile.to_string().contains("f16 products use f32 partials"), dtype == DType::F16);
        for (proportion, expected) in [(0.3, [true, false]), (0.01, [false, true]), (0.0, [false, false])] {
            let advice = profile.clone().with_memory_proportion(proportion).advice();
            assert_eq!([LowerMemoryProportion, LeastMemory].map(|it| advice.contains(&it)), expected);
        }
    }
}

#[test]
fn one_row_is_not_to_be_made_fewer() {
    let profile = overfull(IpuTarget::default(), "big", Storage::Scratch);
    assert_eq!([1, 2].map(|rows| profile.clone().with_batch_size(rows).advice()[0]), [SmallerInputs, Accumulate]);
}

#[test]
fn a_program_that_does_not_fit_gets_the_whole_report() {
    let profile = overfull(IpuTarget::default(), "fc\u{1b}[2J\n\u{202e}é", Storage::Scratch);
    let (report, refusal) = (profile.to_string(), profile.refusal().unwrap());
    assert_eq!((profile.fits(), profile.tiles_over(), profile.worst_tile()), (false, 2, 3));
    assert!(refusal.starts_with("2 tiles are out of memory: tile 3 needs 1,05"), "{refusal}");
    assert!(refusal.contains("of its 638,976 bytes (temporaries 1.0 MiB); try a smaller batch"), "{refusal}");
    let name = r"fc\u{1b}[2J\n\u{202e}é";
    for wanted in ["NO: 2 tiles", name, "f32[262144]", "Costliest ops", "Largest tensors", "--accumulate", "estimates"]
    {
        assert!(report.contains(wanted), "{wanted} is not in\n{report}");
    }
    assert!(!report.contains(['\u{1b}', '\u{202e}']), "{report}");
}

#[test]
fn a_full_tile_fits_and_one_byte_more_does_not() {
    let needed = overfull(IpuTarget::default(), "big", Storage::Scratch).max_tile_bytes() as usize;
    for (room, fits) in [(needed, true), (needed - 1, false)] {
        let mut target = IpuTarget::default();
        target.bytes_per_tile = room;
        let profile = overfull(target, "big", Storage::Scratch);
        assert_eq!([profile.fits(), profile.refusal().is_none(), profile.advice().is_empty()], [fits; 3], "{room}");
    }
}

#[test]
fn an_empty_program_has_a_report() {
    let profile = Profile::new(&Vectors::new(IpuTarget::default()).finish(Vec::new()));
    assert_eq!((profile.cycles(), profile.peak_moment(), profile.tflops()), (0, None, 0.0));
    assert!(!profile.to_string().contains("NaN"));
}
