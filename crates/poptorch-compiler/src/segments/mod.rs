//! Steps whose shapes depend on their data.
//!
//! Such a step follows a *path*: segments that each end at a value, and then a last program. A step goes along the
//! cached paths for as long as its values are theirs. If it leaves them all, the model is specialised again, and only
//! the segments that no path has yet are compiled. A path is one entry in the cache, however long it is.

mod part;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use poptorch_hostio::Batching;
use poptorch_ir::{Role, Segment};

use self::part::{Data, Outline, Part, Stop, Walk};
use crate::cache::Cache;
use crate::calls::Loader;
use crate::compiled::Compiled;
use crate::random::{RandomState, Randomness};
use crate::state::Store;
use crate::task::Task;
use crate::{Device, Error, Graph, Mode, Options, StepIo, Tensor, TensorType};

/// A program, with what the segments before it have left for it.
pub(crate) struct Ready {
    pub(crate) program: Arc<Compiled>,
    pub(crate) carried: Vec<(String, Tensor)>,
    /// Present if those segments have drawn random numbers, which the program must then draw again.
    pub(crate) randomness: Option<Randomness>,
    /// The most memory that one of them uses.
    pub(crate) peak_bytes: usize,
    /// How long they took, if there are any.
    pub(crate) time: Option<Duration>,
}

impl From<Arc<Compiled>> for Ready {
    #[inline]
    fn from(program: Arc<Compiled>) -> Self {
        Self { program, carried: Vec::new(), randomness: None, peak_bytes: 0, time: None }
    }
}

/// What runs for one mode, one set of input types and one list of pinned values.
#[derive(Debug)]
pub(crate) struct Path {
    stops: Vec<(Arc<Stop>, Tensor)>,
    /// The inputs of the last program that earlier segments give, each with its value's name.
    takes: Vec<(String, String)>,
    outline: Outline,
    last: Arc<Compiled>,
}

impl Path {
    pub(crate) fn is_for(&self, mode: Mode, types: &[TensorType]) -> bool {
        self.last.mode == mode && self.last.input_types == types
    }
}

/// What finding a step's path needs of the session.
pub(crate) struct Finder<'a> {
    pub(crate) task: &'a Task,
    pub(crate) paths: &'a Cache<Path>,
    pub(crate) device: &'a Device,
    pub(crate) options: &'a Options,
    pub(crate) randomness: &'a Randomness,
    /// How the inputs are cut into micro-batches.
    pub(crate) batching: &'a Batching,
}

/// A step whose earlier segments have run.
pub(crate) struct Found {
    stops: Vec<(Arc<Stop>, Tensor)>,
    ending: Ending,
    carried: Vec<(String, Tensor)>,
    drawn: Option<[u64; 2]>,
    time: Duration,
}

enum Ending {
    Known(Arc<Path>),
    New { graph: Box<Graph>, takes: Vec<(String, String)> },
}

impl Finder<'_> {
    /// Runs all but the last program of a step on `io`. `types` are those of a whole step's inputs.
    pub(crate) fn find(&self, store: &Store, io: &StepIo, types: &[TensorType]) -> Result<Found, Error> {
        let (task, randomness, chunks) = (self.task, self.randomness, self.task.chunk_types(types)?);
        let (start, batching) = (Instant::now(), self.batching);
        let data = Data { task, io, chunks: &chunks, store, batching, randomness, drawn: OnceCell::new() };
        let mut turns = batching.turns();
        let (mut walk, mut stops) = (Walk::new(&data, turns.next().expect("a step has a micro-batch")), Vec::new());
        let mut paths = self.paths.entries();
        paths.retain(|path| path.is_for(task.mode, types));
        while let Some((stop, _)) = paths.last().and_then(|path| path.stops.get(stops.len())).cloned() {
            let value = walk.pass(&stop)?;
            paths.retain(|path| path.stops.get(stops.len()).is_some_and(|(_, pinned)| *pinned == value));
            stops.push((stop, value));
        }
        let ending = match paths.pop() {
            Some(path) => Ending::Known(path),
            None => self.specialise(&chunks, &mut walk, &mut stops)?,
        };
        for (number, turn) in (1..).zip(turns) {
            let mut walk = Walk::new(&data, turn);
            for (stop, first) in &stops {
                let own = walk.pass(stop)?;
                if own != *first {
                    return Err(Error::SizesDiffer { first: show(first), other: show(&own), micro_batch: number });
                }
            }
        }
        let takes = match &ending {
            Ending::Known(path) => &path.takes,
            Ending::New { takes, .. } => takes,
        };
        let carried = takes.iter().map(|(input, value)| Ok((input.clone(), walk.value(value)?)));
        let carried = carried.collect::<Result<_, Error>>()?;
        Ok(Found { stops, ending, carried, drawn: data.drawn.get().copied(), time: start.elapsed() })
    }

    /// The last program of `found`, which `compile` makes of its specialised graph unless a cached path has it.
    pub(crate) fn finish(
        &self,
        found: Found,
        types: &[TensorType],
        compile: impl FnOnce(&Graph) -> Result<Compiled, Error>,
    ) -> Result<Ready, Error> {
        let Found { stops, ending, carried, drawn, time } = found;
        let peak_bytes = parts(&stops).map(|part| part.peak_bytes()).max().unwrap_or(0);
        let program = match ending {
            Ending::Known(path) => {
                self.paths.get(|known| std::ptr::eq(known, &*path));
                Arc::clone(&path.last)
            }
            Ending::New { graph, takes } => {
                let (outline, paths) = (graph.outline(), self.paths.entries());
                let last = match paths.iter().find(|path| path.is_for(self.task.mode, types) && path.outline == outline)
                {
                    Some(path) => Arc::clone(&path.last),
                    None => Arc::new(compile(&graph)?),
                };
                self.paths.insert(Path { stops, takes, outline, last: Arc::clone(&last) }, |_| false);
                last
            }
        };
        let randomness = drawn.map(|[seed, step]| RandomState::new(seed, step).into());
        Ok(Ready { program, carried, randomness, peak_bytes, time: Some(time) })
    }

    /// Goes on from the `stops` that have been passed, and adds the others.
    fn specialise(
        &self,
        chunks: &[(&str, TensorType)],
        walk: &mut Walk,
        stops: &mut Vec<(Arc<Stop>, Tensor)>,
    ) -> Result<Ending, Error> {
        let _span = tracing::info_span!("segments", mode = ?self.task.mode, passed = stops.len()).entered();
        let (model, paths) = (self.task.pipeline.forward(&self.task.graph)?, self.paths.entries());
        let mut known = Parts::new();
        parts_of(&paths).for_each(|part| remember(&mut known, part));
        let inputs = chunks.iter().filter(|(name, _)| model.inputs().any(|(_, input)| input.name == *name));
        let mut asked = 0..;
        let segmented = model.specialise_in_segments(&inputs.cloned().collect::<Vec<_>>(), |segment, wanted| {
            if let Some((_, value)) = asked.next().and_then(|at| stops.get(at)) {
                return Ok(value.clone());
            }
            let part = (!segment.gives.is_empty()).then(|| self.part(&segment, &mut known)).transpose()?;
            part.iter().try_for_each(|part| self.check_training(part, &model))?;
            let stop = Arc::new(Stop::new(part, segment, wanted));
            let value = walk.pass(&stop)?;
            stops.push((stop, value.clone()));
            Ok::<_, Error>(value)
        })?;
        // Gradients need the whole forward pass, and the engine streams only the caller's inputs to micro-batches.
        if self.task.mode.changes_state() || self.task.batching.micro_batches() > 1 || self.task.is_synthetic() {
            return Ok(Ending::New { graph: segmented.whole.into(), takes: Vec::new() });
        }
        let Segment { graph, takes, .. } = segmented.last;
        let takes = graph.inputs().map(|(_, input)| input.name.clone()).zip(takes);
        Ok(Ending::New { takes: takes.filter(|(input, value)| input != value).collect(), graph: graph.into() })
    }

    fn part(&self, segment: &Segment, known: &mut Parts) -> Result<Arc<Part>, Error> {
        let outline = segment.graph.outline();
        if let Some(part) = known.get(&outline.0).into_iter().flatten().find(|part| part.outline.1 == outline.1) {
            return Ok(Arc::clone(part));
        }
        let loader =
            Loader { device: self.device, registry: self.task.graph.registry(), pipeline: &self.task.pipeline };
        let part = Arc::new(Part::new(&segment.graph, outline, &loader)?);
        remember(known, &part);
        Ok(part)
    }

    /// Refuses to find a training step's sizes beforehand if the step itself might come to others.
    fn check_training(&self, part: &Part, model: &Graph) -> Result<(), Error> {
        if !self.task.mode.changes_state() {
            return Ok(());
        }
        if self.options.stochastic_rounding() {
            return Err(Error::SizesWithStochasticRounding);
        }
        let (iterations, micro_batches) = (self.task.batching.iterations(), self.task.batching.micro_batches());
        let changing = model.states().filter(|(id, state)| match state.role {
            Role::Weight => iterations > 1,
            _ => micro_batches > 1 && model.updates().any(|(updated, _)| updated == *id),
        });
        match changing.map(|(_, state)| &state.name).find(|name| part.states().any(|read| read == *name)) {
            Some(name) => Err(Error::SizesFromChangingState { name: name.clone() }),
            None => Ok(()),
        }
    }
}

/// By their graphs' text.
type Parts = HashMap<String, Vec<Arc<Part>>>;

fn remember(known: &mut Parts, part: &Arc<Part>) {
    match known.get_mut(&part.outline.0) {
        Some(parts) if parts.iter().any(|other| Arc::ptr_eq(other, part)) => {}
        Some(parts) => parts.push(Arc::clone(part)),
        None => _ = known.insert(part.outline.0.clone(), vec![Arc::clone(part)]),
    }
}

fn parts(stops: &[(Arc<Stop>, Tensor)]) -> impl Iterator<Item = &Arc<Part>> {
    stops.iter().filter_map(|(stop, _)| stop.part.as_ref())
}

fn parts_of(paths: &[Arc<Path>]) -> impl Iterator<Item = &Arc<Part>> {
    paths.iter().flat_map(|path| parts(&path.stops))
}

fn show(value: &Tensor) -> String {
    const SHOWN: usize = 8;
    let more = (value.shape().elements() > SHOWN).then(|| "…".into());
    let shown: Vec<_> = value.scalars().take(SHOWN).map(|value| value.to_string()).chain(more).collect();
    format!("[{}]", shown.join(","))
}
