//! Runs a tile program as an IPU would: on private memories, between which only exchanges move data.
//!
//! It shares no arithmetic with the profile, so each is a check on the other.

mod compute;
mod control;
mod directory;
mod error;
mod kernel;
mod machine;
mod replicas;
mod tile;

use std::sync::Arc;

use poptorch_program::ipu::{Lifetime, TileProgram};
use poptorch_program::{Storage, VariableId};
use poptorch_tensor::{Tensor, TensorView};

use control::{Run, Schedule};
pub use error::SimError;
use machine::Machine;

/// A [`TileProgram`], loaded onto simulated tiles. It runs whether or not the program fits them.
///
/// State stays on the tiles from one [`run`](Self::run) to the next. Reading an element that was never written is an
/// error, and so is writing one twice in a step.
#[derive(Debug)]
pub struct Sim {
    program: Arc<TileProgram>,
    lifetimes: Vec<Lifetime>,
    schedule: Schedule,
    machine: Machine,
    /// By variable: inputs that wait for their `Load`, and outputs that a `Store` has sent.
    host: Vec<Option<Tensor>>,
    /// Present while it runs together with other replicas.
    peers: Option<replicas::Peers>,
    pipeline_steps: u64,
}

/// What a [`Sim`] has counted since it was made or reset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The bytes that went from one tile to another.
    pub exchange_bytes: u64,
    /// For each tile, the most that its variables and operand buffers took at once.
    pub data_bytes: Vec<u64>,
    /// The steps of a pipeline in which some stage had a micro-batch.
    pub pipeline_steps: u64,
}

impl Sim {
    /// Gives memory to what is on the tiles all the time, and loads the constants.
    pub fn new(program: Arc<TileProgram>) -> Result<Self, SimError> {
        program.check()?;
        let (lifetimes, mut machine) = (program.lifetimes(), Machine::new(Arc::clone(&program)));
        let mut host = vec![None; lifetimes.len()];
        for ((id, variable), lifetime) in program.variables().zip(&lifetimes) {
            if *lifetime == Lifetime::Always {
                machine.keep(id)?;
            }
            match (&variable.storage, lifetime) {
                (Storage::Constant(value), Lifetime::Always) => machine.fill(id, value.bytes()),
                (Storage::Constant(value), _) => host[id.index()] = Some(value.clone()),
                _ => {}
            }
        }
        Ok(Self {
            schedule: Schedule::new(&program, &lifetimes),
            program,
            lifetimes,
            machine,
            host,
            peers: None,
            pipeline_steps: 0,
        })
    }

    /// The program that it runs.
    pub fn program(&self) -> &Arc<TileProgram> {
        &self.program
    }

    /// Sets an input or state. An input that is streamed waits on the host for each `Load` of it.
    pub fn write<'a>(&mut self, variable: VariableId, value: impl Into<TensorView<'a>>) -> Result<(), SimError> {
        let (is_resident, value) = (self.is_resident(variable)?, value.into());
        let declared = self.program.variable(variable);
        let name = || declared.name.clone();
        if !matches!(declared.storage, Storage::Input(_) | Storage::State(_)) {
            return Err(SimError::NotWritable { variable: name() });
        }
        if value.ty() != declared.ty {
            let (expected, found) = (Box::new(declared.ty.clone()), Box::new(value.ty()));
            return Err(SimError::Type { variable: name(), expected, found });
        }
        if declared.is_off_chip {
            self.machine.evict(variable, value.to_tensor()?);
        } else if is_resident {
            self.machine.fill(variable, value.bytes());
        } else {
            self.host[variable.index()] = Some(value.to_tensor()?);
        }
        Ok(())
    }

    /// Runs the routine of this number. After an error the steps before the one at fault have run, and none after it.
    pub fn run(&mut self, routine: usize) -> Result<(), SimError> {
        let routines = self.program.routines().len();
        if routine >= routines {
            return Err(SimError::NoSuchRoutine { routine, routines });
        }
        Run::new(&self.program, &self.schedule, &mut self.machine, &mut self.host, self.peers.as_ref()).routine(routine)
    }

    /// Takes so many micro-batches through the program's [pipeline](TileProgram::stages), or else its first routine.
    ///
    /// `run` is given the number of a routine and of a micro-batch. It writes that one's inputs, [runs](Self::run) the
    /// routine, and reads its outputs.
    pub fn for_micro_batches<E>(
        &mut self,
        count: usize,
        mut run: impl FnMut(&mut Self, usize, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let stages = self.program.stages().len();
        for step in 0_usize.. {
            let own = |stage| Some((stage, step.checked_sub(stage).filter(|&micro_batch| micro_batch < count)?));
            let busy: Vec<_> = (0..stages.max(1)).filter_map(own).collect();
            if busy.is_empty() {
                break;
            }
            for (stage, micro_batch) in busy {
                self.machine.turn_to(micro_batch);
                run(self, stage, micro_batch)?;
            }
            self.pipeline_steps += u64::from(stages > 0);
        }
        Ok(())
    }

    /// The value of a variable: from the tiles if it stays there, or else as the last `Store` sent it.
    pub fn read(&self, variable: VariableId) -> Result<Tensor, SimError> {
        let is_resident = self.is_resident(variable)?;
        let declared = self.program.variable(variable);
        let value = match &self.host[variable.index()] {
            _ if declared.ty.shape.elements() == 0 => Some(Tensor::zeros(declared.ty.clone())?),
            _ if declared.is_off_chip => self.machine.fetch(variable).cloned(),
            _ if is_resident => self.machine.contents(variable)?,
            value => value.clone(),
        };
        value.ok_or_else(|| SimError::NoValue { variable: declared.name.clone() })
    }

    /// The bytes exchanged and each tile's peak, over every run so far.
    pub fn counts(&self) -> Counts {
        Counts { pipeline_steps: self.pipeline_steps, ..self.machine.counts() }
    }

    /// Starts counting afresh. Each peak falls to what stays on that tile.
    pub fn reset_counts(&mut self) {
        self.machine.reset_counts();
        self.pipeline_steps = 0;
    }

    fn is_resident(&self, variable: VariableId) -> Result<bool, SimError> {
        let lifetime = self.lifetimes.get(variable.index()).ok_or(SimError::ForeignVariable)?;
        Ok(*lifetime == Lifetime::Always)
    }
}
