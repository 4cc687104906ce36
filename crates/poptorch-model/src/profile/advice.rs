//! What to try when a program does not fit, chosen by what fills its worst tile.

use std::cmp::Reverse;
use std::fmt;

use poptorch_primitive::Primitive;
use poptorch_program::Storage;
use poptorch_program::ipu::{Action, IpuTarget, IpuVersion, Step, TileProgram, Work};
use poptorch_tensor::DType;

use super::{MemoryKind, Profile};

/// The available memory proportion that [`Advice::LowerMemoryProportion`] spells out.
const LOW_PROPORTION: f64 = 0.2;
/// What spells out [`Advice::HalfPartials`].
pub(super) const HALF_PARTIALS: &str =
    "--option partialsTypeMatMuls=half, --option convolutionOptions=partialsType=half";

/// A change that would make room on the worst tile. It prints as a sentence that names the setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Infer on fewer rows at a time.
    SmallerBatch,
    /// Make the one row of the batch smaller.
    SmallerInputs,
    /// Train on fewer rows at a time, and accumulate the gradients.
    Accumulate,
    /// Do without the accumulated gradients.
    NoAccumulation,
    /// Have products planned with fewer temporaries.
    LowerMemoryProportion,
    /// Have products planned with the fewest temporaries, whatever the time.
    LeastMemory,
    /// Pool in smaller windows, as some are not cut over tiles.
    SmallerWindows,
    /// Keep floats in 16 bits.
    HalfPrecision,
    /// Keep the partial sums of 16-bit products in 16 bits.
    HalfPartials,
    /// Use an optimizer with fewer moments.
    LeanerOptimizer,
    /// Train fewer weights.
    Freeze,
    /// Use all the tiles that the IPU has.
    MoreTiles,
    /// Use an IPU with more memory.
    LargerIpu,
    /// Spread the model over more IPUs.
    MoreIpus,
    /// Have the backward pass compute activations again.
    Recompute,
    /// Keep the optimizer's state off chip.
    OptimizerOffChip,
    /// The weights or the code are too much for one IPU.
    SmallerModel,
}

/// What advice and the report need to know of a program, besides its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Traits {
    trains: bool,
    /// The matmuls and convolutions. A layer has one, or three in training.
    products: usize,
    /// Whether the worst tile peaks in an op that has a product, and whether that sums halves in `f32`.
    peaks_in_product: bool,
    has_wide_partials: bool,
    peaks_in_pool: bool,
    /// Whether any product of halves sums them in `f32`, and whether any does in `f16`.
    pub(super) partials: [bool; 2],
    /// What it was lowered with, if that is known.
    batch_size: Option<usize>,
    memory_proportion: Option<f64>,
}

impl Traits {
    pub(super) fn of(program: &TileProgram, peak_moment: usize) -> Self {
        let trains = program.variables().any(|(_, variable)| variable.storage == Storage::Loss);
        let (mut traits, steps) = (Self { trains, ..Self::default() }, program.moments());
        let Some(peak) = steps.get(peak_moment) else { return traits };
        let is_product = |step: &&&Step| {
            step.flops.is_some_and(|flops| flops > 0) && (step.op.starts_with("conv") || &*step.op == "matmul")
        };
        traits.products = steps.iter().filter(is_product).count();
        for step in &steps {
            let Action::Compute(works) = &step.action else { continue };
            let is_peak = step.label == peak.label && step.op == peak.op;
            for work in works {
                let Work::Blocks(blocks) = work else { continue };
                let primitive = blocks.computation.primitive();
                traits.peaks_in_pool |= is_peak && matches!(primitive, Primitive::Pool(_) | Primitive::PoolGrad(_));
                let Primitive::Contraction(product) = primitive else { continue };
                let is_half = program.variable(blocks.operands[0].variable).ty.dtype == DType::F16;
                traits.partials[usize::from(product.partials == Some(DType::F16))] |= is_half;
                traits.peaks_in_product |= is_peak;
                traits.has_wide_partials |= is_peak && is_half && product.partials.is_none();
            }
        }
        traits
    }
}

impl Profile {
    /// The same, knowing the rows of a batch, so that its advice asks for no fewer than one.
    #[must_use]
    pub fn with_batch_size(mut self, rows: usize) -> Self {
        self.traits.batch_size = Some(rows);
        self
    }

    /// The same, knowing the available memory proportion of the lowering, so that its advice asks only for less.
    #[must_use]
    pub fn with_memory_proportion(mut self, proportion: f64) -> Self {
        self.traits.memory_proportion = Some(proportion);
        self
    }

    /// What to try, with what bears on the most bytes of the worst tile first. Empty if the program fits.
    pub fn advice(&self) -> Vec<Advice> {
        if self.fits() {
            return Vec::new();
        }
        let (memory, traits, target) = (&self.tile_memory[self.worst_tile], self.traits, &self.target);
        let (all, room) = (memory.total(), target.bytes_per_tile as u64);
        let passing = memory[MemoryKind::Temporaries].saturating_add(memory[MemoryKind::Buffers]);
        let waiting = memory[MemoryKind::Temporaries].saturating_add(memory[MemoryKind::Stashes]);
        let by_rows =
            passing.saturating_add(memory[MemoryKind::ResidentData]).saturating_add(memory[MemoryKind::Stashes]);
        let for_training = memory[MemoryKind::OptimizerState].saturating_add(memory[MemoryKind::Accumulators]);
        let wide = self.tensors.iter().filter(|tensor| matches!(tensor.ty.dtype, DType::F32 | DType::F64));
        let wide = wide.map(|tensor| tensor.worst_tile_bytes).fold(0, u64::saturating_add);
        let has_halves = self.tensors.iter().any(|tensor| tensor.ty.dtype.is_half());
        let of_product = memory[MemoryKind::Buffers].max(passing / 4);
        let only = |applies: bool, bytes: u64| if applies { bytes } else { 0 };
        let whole_chip = IpuTarget::new(target.version).tiles_per_ipu;
        let fewer_rows = match traits.batch_size {
            Some(..=1) => Advice::SmallerInputs,
            _ if traits.trains => Advice::Accumulate,
            _ => Advice::SmallerBatch,
        };
        let low = traits.memory_proportion.filter(|&proportion| proportion <= LOW_PROPORTION);
        let may_shrink = low.is_some_and(|low| low > 0.0);
        let fills_with_windows = traits.peaks_in_pool && memory[MemoryKind::Buffers] > room / 2;

        let mut savings = vec![
            (Advice::MoreTiles, only(target.tiles_per_ipu < whole_chip, all)),
            (Advice::LargerIpu, only(target.version == IpuVersion::Ipu1, all / 2)),
            (Advice::SmallerWindows, only(fills_with_windows, by_rows)),
            (fewer_rows, by_rows),
            (Advice::LowerMemoryProportion, only(traits.peaks_in_product && low.is_none(), of_product)),
            (Advice::LeastMemory, only(traits.peaks_in_product && may_shrink, memory[MemoryKind::Buffers])),
            (Advice::HalfPartials, only(traits.has_wide_partials, of_product / 2)),
            (Advice::HalfPrecision, only(!has_halves, wide / 2)),
            (Advice::LeanerOptimizer, memory[MemoryKind::OptimizerState]),
            (Advice::OptimizerOffChip, memory[MemoryKind::OptimizerState]),
            (Advice::Freeze, for_training / 2),
            (Advice::Recompute, only(traits.trains && traits.products > 6, waiting / 3)),
            (Advice::MoreIpus, only(traits.products > target.ipus * if traits.trains { 3 } else { 1 }, all / 3)),
            (
                Advice::NoAccumulation,
                only(memory[MemoryKind::Accumulators] > by_rows, memory[MemoryKind::Accumulators]),
            ),
        ];
        // What bears on little of the tile is worth naming only if it would be enough.
        savings.retain(|&(_, bytes)| bytes > 0 && bytes >= (all / 20).min(all - room));
        savings.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let is_too_large = all.saturating_sub(by_rows).saturating_sub(for_training) > room;
        let last_resort = (savings.is_empty() || is_too_large).then_some(Advice::SmallerModel);
        savings.into_iter().map(|(advice, _)| advice).chain(last_resort).collect()
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SmallerBatch => {
                "a smaller batch or inputs (--batch-size, --shape, or a new export if they are fixed)"
            }
            Self::SmallerInputs => "smaller inputs (--shape, or a new export if their sizes are fixed)",
            Self::Accumulate => "a smaller batch (--batch-size), with gradient accumulation (--accumulate) to make up",
            Self::NoAccumulation => "no gradient accumulation, which keeps a gradient for every weight",
            Self::LowerMemoryProportion => {
                "a lower available memory proportion (--option available_memory_proportion=0=0.2)"
            }
            Self::LeastMemory => "the plans that take the least memory (--option available_memory_proportion=0=0)",
            Self::SmallerWindows => {
                "smaller pooling windows, as the model keeps a window's taps along one axis on one tile"
            }
            Self::HalfPrecision => "the model in f16 (export it after model.half())",
            Self::HalfPartials => return write!(f, "half partials ({HALF_PARTIALS})"),
            Self::LeanerOptimizer => "an optimizer with less state (--optimizer sgd, without momentum)",
            Self::Freeze => "training fewer weights (--freeze)",
            Self::MoreTiles => "more tiles (--tiles)",
            Self::LargerIpu => "an IPU with more memory (--ipu-version ipu2)",
            Self::MoreIpus => "more IPUs (--ipus)",
            Self::Recompute => "recomputation (--option autoRecomputation=RecomputeAll)",
            Self::OptimizerOffChip => "the optimizer's state off chip (--option location_optimizer.onChip=0)",
            Self::SmallerModel => "a smaller model, as its weights and code are too much for these tiles",
        })
    }
}
