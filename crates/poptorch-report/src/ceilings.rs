//! How fast this machine computes and moves data.

use std::time::{Duration, Instant};

use poptorch_compiler::{Builder, Compiler, DType, Error, OpProfile, Options, Outputs, StepIo, Tensor, TensorId};

/// The depth and the columns of the timed product: enough to run near the peak, in a few milliseconds.
const PRODUCT_SIZE: usize = 1024;
const ROWS_PER_THREAD: usize = 384;
/// The elements of the timed passes, from what first-level caches hold to what no cache does.
const PASS_ELEMENTS: [usize; 7] = [1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24];
/// Weights are packed on the fourth step, and the clock rate has to rise.
const FEWEST_RUNS: usize = 8;
const PRODUCT_TIME: Duration = Duration::from_millis(150);
const PASS_TIME: Duration = Duration::from_millis(15);

/// The best rates that the engine reaches on this machine, from which each op's floor follows.
#[derive(Clone, Debug, PartialEq)]
pub struct Ceilings {
    pub(crate) flops_per_second: f64,
    /// The bytes that a pass reads and writes, and the most a second that a pass of at least so many does.
    pub(crate) bandwidths: Vec<(u64, f64)>,
}

impl Ceilings {
    /// Times a large product, and elementwise passes of several sizes, with the threads and the precision of products
    /// in `options`. It takes about half a second, and 200 MB.
    pub fn measure(options: &Options) -> Result<Self, Error> {
        let plain = Options::default().with_product_precision(options.product_precision());
        let options = options.threads().into_iter().fold(plain, Options::with_threads);
        let threads = options.threads().or(std::thread::available_parallelism().ok().map(usize::from)).unwrap_or(1);
        let rows = ROWS_PER_THREAD * threads.min(64);
        let product = |g: &mut Builder, x| Ok(g.linear("product", x, PRODUCT_SIZE, PRODUCT_SIZE)?);
        let seconds = fastest(&options, [rows, PRODUCT_SIZE], PRODUCT_TIME, product)?;
        let flops_per_second = (2 * PRODUCT_SIZE * PRODUCT_SIZE) as f64 * rows as f64 / seconds;

        let (mut bandwidths, mut best) = (Vec::new(), 0.0_f64);
        for elements in PASS_ELEMENTS.into_iter().rev() {
            let bytes = 2 * size_of::<f32>() * elements;
            // A short pass is mostly the cost of a step, which says nothing of the cache.
            best = best.max(bytes as f64 / fastest(&options, [1, elements], PASS_TIME, |g, x| Ok(g.relu(x)?))?);
            bandwidths.insert(0, (bytes as u64, best));
        }
        Ok(Self { flops_per_second, bandwidths })
    }

    /// The seconds that the arithmetic of `op` takes at the least, and those that its data does.
    pub(crate) fn floors(&self, op: &OpProfile) -> [f64; 2] {
        let each = op.bytes / op.runs.max(1) as u64;
        let pass = self.bandwidths.iter().rfind(|&&(bytes, _)| bytes <= each).unwrap_or(&self.bandwidths[0]);
        [op.flops as f64 / self.flops_per_second, op.bytes as f64 / pass.1]
    }
}

/// The seconds of the fastest run of `op` on an input of this `shape`.
fn fastest(
    options: &Options,
    shape: [usize; 2],
    patience: Duration,
    op: impl FnOnce(&mut Builder, TensorId) -> Result<TensorId, Error>,
) -> Result<f64, Error> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, shape)?;
    let y = op(&mut g, x)?;
    g.output("y", y)?;
    let session = Compiler::new(g.finish()).options(options.clone()).build()?;
    // Zeros would be skipped by products, and would all be one page of memory.
    let x = Tensor::new(shape, &vec![0.5_f32; shape[0] * shape[1]])?;
    let (io, mut outputs) = (StepIo::new().input("x", &x), Outputs::new());
    let (begun, mut best, mut runs) = (Instant::now(), Duration::MAX, 0);
    while runs < FEWEST_RUNS || begun.elapsed() < patience {
        let start = Instant::now();
        session.infer_into(&io, &mut outputs)?;
        (best, runs) = (best.min(start.elapsed()), runs + 1);
    }
    Ok(best.max(Duration::from_nanos(1)).as_secs_f64())
}
