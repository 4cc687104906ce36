//! Many micro-batches in one step.

use std::time::Duration;

use poptorch_hostio::{Batching, Interrupt, Returned, Timestamps};
use poptorch_program::VariableId;

use crate::exchange::Shared;
use crate::run::Crew;
use crate::stream::{Flow, Stream};
use crate::{Combined, EngineError, Exchange, Packs, Step, Tally};

/// A [`Step`] that runs once for each micro-batch, and optionally an update that runs after each device iteration.
///
/// Workers are hired once, state is bound once, and an iteration allocates nothing. Chunks are used where they are,
/// unless their buffer is not aligned or they are to be summed. The loss takes no buffer: [`run`](Self::run) gives it.
///
/// Methods that take a pair of variables bind state that both programs may have, the micro-batch's first.
#[derive(Debug)]
#[must_use = "iterations do nothing until they are run"]
pub struct Iterations<'a> {
    step: Step<'a>,
    update: Option<Step<'a>>,
    batching: &'a Batching,
    counter: Option<([Option<VariableId>; 2], [u64; 2])>,
    /// The variable that tells a micro-batch its replica.
    replica: Option<VariableId>,
    /// With what all ranks must have the same.
    exchange: Option<(&'a mut Exchange, u64)>,
    interrupt: Option<Interrupt<'a>>,
}

/// Which of the two programs runs.
const MICRO_BATCH: usize = 0;
const UPDATE: usize = 1;

/// Tells an update's count from a micro-batch's.
const TOP_BIT: u64 = 1 << 63;

impl<'a> Iterations<'a> {
    /// Repeats `step`, and `update` if there is one, as `batching` says. What they have bound stays bound.
    #[inline]
    pub fn new(mut step: Step<'a>, update: Option<Step<'a>>, batching: &'a Batching) -> Self {
        step.workspace().streams.clear();
        step.workspace().shared.clear();
        Self { step, update, batching, counter: None, replica: None, exchange: None, interrupt: None }
    }

    /// The micro-batches that it runs.
    #[inline]
    pub fn batching(&self) -> &Batching {
        self.batching
    }

    /// Lends `buffer` to every micro-batch and update, which only read it.
    #[inline]
    pub fn bind(&mut self, variables: [Option<VariableId>; 2], buffer: &'a [u8]) -> Result<(), EngineError> {
        self.each(variables, |step, variable| step.bind(variable, buffer))
    }

    /// Lends `buffer` to every micro-batch and update, which may write it.
    #[inline]
    pub fn bind_mut(&mut self, variables: [Option<VariableId>; 2], buffer: &'a mut [u8]) -> Result<(), EngineError> {
        // The two programs never run at once, so they can share it.
        let start = buffer.as_mut_ptr();
        self.each(variables, |step, variable| step.point(variable, start, buffer.len()))
    }

    /// As [`bind_mut`](Self::bind_mut), for floats that are `combined` with those of the other ranks before each update.
    pub fn bind_shared(
        &mut self,
        variables: [VariableId; 2],
        buffer: &'a mut [u8],
        combined: Combined,
    ) -> Result<(), EngineError> {
        let start = buffer.as_mut_ptr();
        self.each(variables.map(Some), |step, variable| step.point(variable, start, buffer.len()))?;
        let dtype = self.step.executable.program.variable(variables[MICRO_BATCH]).ty.dtype;
        if !dtype.is_float() {
            return Err(EngineError::NotShareable { variable: self.step.describe(variables[MICRO_BATCH]) });
        }
        self.step.workspace().shared.push(Shared { start, elements: buffer.len() / dtype.size(), dtype, combined });
        Ok(())
    }

    /// Makes each update wait for the other ranks, and the loss a mean over theirs too. `settings` is a hash of what
    /// they must all have the same.
    pub fn exchange_through(&mut self, exchange: &'a mut Exchange, settings: u64) {
        self.exchange = Some((exchange, settings));
    }

    /// Makes an `i64` that is only read hold the number of each micro-batch's replica, among those of all ranks.
    pub fn bind_replica_number(&mut self, variable: VariableId) -> Result<(), EngineError> {
        self.step.check_read_only(variable)?;
        self.replica = Some(variable);
        Ok(())
    }

    /// Gives each replica state of its own: replica 0 has `first`, and the rest have one chunk of `others` each.
    pub fn bind_replicas(
        &mut self,
        variable: VariableId,
        first: &'a mut [u8],
        others: &'a mut [u8],
    ) -> Result<(), EngineError> {
        let start = first.as_mut_ptr();
        self.step.point(variable, start, first.len())?;
        self.add(variable, Flow::Replicas { first: start }, others, self.batching.replicas() - 1)
    }

    /// Makes a `u64[2]` that is only read hold `value`, with the second element one more after each micro-batch of
    /// any rank.
    ///
    /// An update sees the count of the last rank's last micro-batch with the top bit flipped, so that all ranks' updates
    /// see the same, and no micro-batch does.
    pub fn bind_counter(&mut self, variables: [Option<VariableId>; 2], value: [u64; 2]) -> Result<(), EngineError> {
        self.each(variables, |step, variable| step.check_read_only(variable))?;
        self.counter = Some((variables, value));
        Ok(())
    }

    /// Streams an input from `buffer`, which holds all of its chunks and need not be aligned.
    #[inline]
    pub fn feed(&mut self, variable: VariableId, buffer: &'a [u8]) -> Result<(), EngineError> {
        self.step.check_read_only(variable)?;
        self.add(variable, Flow::In, std::ptr::from_ref(buffer).cast_mut(), self.batching.input_chunks())
    }

    /// Streams an output into `buffer`, which holds the chunks that are `returned` and need not be aligned.
    #[inline]
    pub fn drain(&mut self, variable: VariableId, buffer: &'a mut [u8], returned: Returned) -> Result<(), EngineError> {
        self.step.port(variable)?;
        let chunks = self.batching.output_chunks(Stream::name(&self.step, variable), returned);
        self.add(variable, Flow::Out(returned), buffer, chunks.map_err(Box::new)?)
    }

    /// As [`Step::use_packs`], for every micro-batch.
    #[inline]
    pub fn use_packs(&mut self, packs: &'a Packs) {
        self.step.use_packs(packs);
    }

    /// Lets `interrupt` end the step between two device iterations.
    #[inline]
    pub fn set_interrupt(&mut self, interrupt: Option<Interrupt<'a>>) {
        self.interrupt = interrupt;
    }

    /// Leaves out the update, so that what the micro-batches accumulate waits for a later one.
    pub fn without_update(mut self) -> Self {
        self.update = None;
        self.counter = self.counter.map(|([in_step, _], value)| ([in_step, None], value));
        self
    }

    /// Runs every micro-batch, and returns the mean of their losses if the program has one.
    ///
    /// A fault ends the step. The micro-batches and updates before it have run.
    #[inline]
    pub fn run(mut self, timestamps: Option<&Timestamps>) -> Result<Option<f64>, EngineError> {
        self.repeat(timestamps, |_, step, crew| step.run_with(crew, None))
    }

    /// Runs only the update, on what earlier steps have accumulated, which comes to `tally`. The counter must be that of
    /// the last micro-batch. Returns the mean loss over all ranks, or `None`, with nothing changed, if nothing counts.
    pub fn run_update(mut self, tally: Tally) -> Result<Option<f64>, EngineError> {
        let (variables, [seed, count]) = self.counter.unwrap_or_default();
        let mut counter = [seed, count ^ TOP_BIT];
        let counter = &raw mut counter;
        self.each(variables, |step, variable| step.point(variable, counter.cast(), size_of::<[u64; 2]>()))?;
        let tally = self.combine(tally)?;
        let Some(update) = self.update.as_mut().filter(|_| tally.weight > 0.0) else { return Ok(None) };
        update.check_bound()?;
        let executable = update.executable;
        update.run_with(&mut Crew::new(executable.team.as_deref()), None)?;
        Ok(Some(tally.loss / tally.weight))
    }

    /// Runs every micro-batch, and returns the total time of each compute set, the update's last.
    pub fn run_timed(mut self, timestamps: Option<&Timestamps>) -> Result<Vec<Duration>, EngineError> {
        let mut totals: [Vec<Duration>; 2] = Default::default();
        self.repeat(timestamps, |program, step, crew| {
            let times = step.time_with(crew)?;
            totals[program].resize(times.len(), Duration::ZERO);
            totals[program].iter_mut().zip(times).for_each(|(total, time)| *total += time);
            Ok(())
        })?;
        Ok(totals.concat())
    }

    /// The loss and the counters are bound to memory that ends with this call, so the steps must not run after it.
    fn repeat(
        &mut self,
        timestamps: Option<&Timestamps>,
        mut run: impl FnMut(usize, &mut Step<'a>, &mut Crew) -> Result<(), EngineError>,
    ) -> Result<Option<f64>, EngineError> {
        let (executable, batching) = (self.step.executable, self.batching);
        let (mut loss, mut counter) = (0_u64, self.counter.map_or([0; 2], |(_, value)| value));
        let mut replica = 0_i64;
        let (first, loss, counter, replica) = (counter[1], &raw mut loss, &raw mut counter, &raw mut replica);
        if let Some(variable) = self.replica {
            self.step.point(variable, replica.cast(), size_of::<i64>())?;
        }
        let loss_type = executable.loss.map(|variable| (variable, executable.program.variable(variable).ty.dtype));
        if let Some((variable, dtype)) = loss_type {
            self.step.point(variable, loss.cast(), dtype.size().min(size_of::<u64>()))?;
        }
        if let Some((variables, _)) = self.counter {
            self.each(variables, |step, variable| step.point(variable, counter.cast(), size_of::<[u64; 2]>()))?;
        }
        self.update.as_ref().map_or(Ok(()), Step::check_bound)?;
        timestamps.inspect(|timestamps| timestamps.clear());

        let update_team = self.update.as_ref().and_then(|update| update.executable.team.as_deref());
        let mut crew = Crew::new(executable.team.as_deref().or(update_team));
        let streams = self.step.workspace().streams.len();
        let (mut latest, mut total) = (Tally::default(), Tally::default());
        let mut is_between_iterations = false;
        for turn in batching.turns() {
            if is_between_iterations && self.interrupt.is_some_and(|Interrupt(should_stop)| should_stop()) {
                return Err(EngineError::Interrupted);
            }
            is_between_iterations = turn.ends_iteration;
            for at in 0..streams {
                // SAFETY: `add` made the stream for this step and batching, from a buffer that `self` still borrows.
                unsafe { self.step.workspace().streams[at].begin(&mut self.step, batching, turn, timestamps)? };
            }
            let (count, number) =
                (first.wrapping_add(batching.global_micro_batch(turn)), batching.global_replica(turn.replica));
            // SAFETY: they point to locals, and no program is running.
            unsafe { ((*counter)[1], *replica) = (count, number as i64) };
            run(MICRO_BATCH, &mut self.step, &mut crew)?;
            for at in 0..streams {
                // SAFETY: as above.
                unsafe { self.step.workspace().streams[at].end(&self.step, batching, turn, timestamps) };
            }
            if let Some((_, dtype)) = loss_type {
                // SAFETY: it points to a local, and no program is running.
                latest.add(dtype.read(&unsafe { *loss }.to_ne_bytes()[..dtype.size()]).to_f64(), 1.0);
            }
            if turn.ends_iteration && self.update.is_some() {
                let all = self.combine(std::mem::take(&mut latest))?;
                (total.weight, total.loss) = (total.weight + all.weight, total.loss + all.loss);
                let later_replicas = batching.global_replicas().wrapping_sub(number + 1) as u64;
                // SAFETY: as for the loss.
                unsafe { (*counter)[1] = count.wrapping_add(later_replicas) ^ TOP_BIT };
                self.update.as_mut().map_or(Ok(()), |update| run(UPDATE, update, &mut crew))?;
            }
        }
        Ok(loss_type.map(|_| (total.loss + latest.loss) / (total.weight + latest.weight)))
    }

    /// Combines the shared state with that of any other ranks, and returns the sum of all their tallies.
    fn combine(&mut self, own: Tally) -> Result<Tally, EngineError> {
        let Some((exchange, settings)) = &mut self.exchange else { return Ok(own) };
        // SAFETY: `bind_shared` has checked each buffer, which `self` still borrows mutably. No program is running.
        Ok(unsafe { exchange.run(&self.step.workspace().shared, own, *settings) }?)
    }

    #[inline]
    fn each(
        &mut self,
        [in_step, in_update]: [Option<VariableId>; 2],
        mut bind: impl FnMut(&mut Step<'a>, VariableId) -> Result<(), EngineError>,
    ) -> Result<(), EngineError> {
        in_step.map_or(Ok(()), |variable| bind(&mut self.step, variable))?;
        match (in_update, &mut self.update) {
            (None, _) => Ok(()),
            (Some(variable), Some(update)) => bind(update, variable),
            (Some(variable), None) => Err(EngineError::NotExternal { index: variable.index() }),
        }
    }

    #[inline]
    fn add(&mut self, variable: VariableId, flow: Flow, buffer: *mut [u8], chunks: usize) -> Result<(), EngineError> {
        let stream = Stream::new(&mut self.step, variable, flow, buffer, chunks)?;
        self.step.workspace().streams.push(stream);
        Ok(())
    }
}
