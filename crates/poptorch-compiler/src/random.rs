//! A session's random numbers, and the options on precision.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use poptorch_passes::Precision;

use crate::{Error, Options, Session};

/// All that decides which numbers the random ops, dropout and stochastic rounding of a session draw next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RandomState {
    /// The seed.
    pub seed: u64,
    /// The number of micro-batches that have drawn from it, on all ranks.
    pub step: u64,
}

impl RandomState {
    /// The state after `step` micro-batches have drawn from `seed`.
    pub fn new(seed: u64, step: u64) -> Self {
        Self { seed, step }
    }
}

impl Session {
    /// The seed of its random numbers, which starts as [`Options::random_seed`].
    pub fn random_seed(&self) -> u64 {
        self.randomness.seed
    }

    /// Starts its random numbers afresh, as in a new session with this seed. Nothing is compiled again.
    pub fn set_random_seed(&mut self, seed: u64) {
        self.randomness = Randomness::new(seed);
    }

    /// Where its random numbers stand. With the weights and the optimizer's state, it repeats a run bit for bit.
    ///
    /// Each micro-batch that draws numbers advances it, in any mode. So do those of a step that stops at a fault.
    pub fn random_state(&self) -> Result<RandomState, Error> {
        self.check_random_access()?;
        Ok(self.randomness.state())
    }

    /// Goes back, or on, to `state`. Nothing is compiled again.
    pub fn set_random_state(&mut self, state: RandomState) -> Result<(), Error> {
        self.check_random_access()?;
        self.randomness = state.into();
        Ok(())
    }

    fn check_random_access(&self) -> Result<(), Error> {
        if self.options.rng_state_access() { Ok(()) } else { Err(Error::RandomStateClosed) }
    }
}

/// Gives each micro-batch a number of its own, whichever thread runs it.
#[derive(Debug)]
pub(crate) struct Randomness {
    seed: u64,
    step: AtomicU64,
}

impl Randomness {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, step: 0.into() }
    }

    pub(crate) fn state(&self) -> RandomState {
        RandomState::new(self.seed, self.step.load(Relaxed))
    }

    /// The value of [`RANDOM_STATE`](poptorch_ir::RANDOM_STATE) for the first of so many micro-batches.
    pub(crate) fn take(&self, micro_batches: u64) -> [u64; 2] {
        [self.seed, self.step.fetch_add(micro_batches, Relaxed)]
    }
}

impl From<RandomState> for Randomness {
    fn from(state: RandomState) -> Self {
        Self { seed: state.seed, step: state.step.into() }
    }
}

/// The formulas that `options` ask for. A session applies them itself, but a builder that
/// [specialises](crate::Builder::specialising) has to be [given](crate::Builder::set_formulas) them.
pub fn formulas(options: &Options) -> poptorch_ir::Formulas {
    let mut formulas = poptorch_ir::Formulas::default();
    formulas.unshifted_softmax = options.non_stable_softmax();
    formulas.one_pass_variance = !options.stable_norm();
    formulas.strided_groups = options.strided_channel_grouping();
    formulas.narrow_lstm_partials = options.lstm_partials() == crate::PartialsType::Half;
    formulas.lstm_memory_proportion = options.lstm_memory_proportion();
    formulas
}

pub(crate) fn precision(options: &Options) -> Precision {
    let mut precision = Precision::default().with_formulas(formulas(options));
    if options.narrow_integers() {
        precision = precision.with_narrow_integers();
    }
    if options.matmul_partials() == crate::PartialsType::Half {
        precision = precision.with_narrow_matmul_partials();
    }
    if options.convolution_partials() == crate::PartialsType::Half {
        precision = precision.with_narrow_convolution_partials();
    }
    let precision = if options.stochastic_rounding() { precision.with_stochastic_rounding() } else { precision };
    if options.floating_point_checks() { precision.with_float_checks() } else { precision }
}
