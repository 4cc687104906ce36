//! What a session does besides on a device that has tiles: lower for them, judge the fit, and perhaps simulate.

pub(crate) mod execution;
mod rounds;
mod simulation;
mod tiles;

use poptorch_model::{Counts, Profile};
use poptorch_opx::ipu::{Calls, Settings};
use poptorch_program::Storage;
use poptorch_program::ipu::{IpuTarget, TileProgram};

pub(crate) use simulation::Simulation;

use crate::calls::schedule_body;
use crate::diagnostics::warn;
use crate::task::{StepGraphs, Task};
use crate::{Device, DeviceKind, Error, Layer, Mode, Options, Session, SyntheticData, TensorType};

/// How one session's steps are lowered for its IPUs.
#[derive(Debug)]
pub(crate) struct IpuLowering {
    target: IpuTarget,
    settings: Settings,
    kind: DeviceKind,
    options: Options,
    /// Whether the session has an optimizer.
    trains: bool,
}

impl IpuLowering {
    /// `None` if `device` has no tiles. `settings` holds the user's own ways to lower ops.
    pub(crate) fn new(device: &Device, options: &Options, settings: Settings, trains: bool) -> Option<Self> {
        let target = device.ipu_target()?.clone();
        let settings = settings
            .with_synthetic_data(options.synthetic_data() != SyntheticData::Off)
            .with_alias_checking(options.opx_alias_checking())
            .with_modify_checking(options.opx_modify_checking());
        Some(Self { target, settings, kind: device.kind(), options: options.clone(), trains })
    }

    /// Refuses a step that does not fit. The simulator's tiles have no limit, so it only warns, and is returned.
    pub(crate) fn admit(&self, task: &Task, graphs: &StepGraphs) -> Result<Option<Simulation>, Error> {
        let program = self.lower(task, graphs)?;
        match (self.profile(task, &program).refusal(), self.kind == DeviceKind::Sim) {
            (Some(reason), false) => Err(Error::DoesNotFit { reason }),
            (None, false) => Ok(None),
            (refusal, true) => {
                refusal.into_iter().for_each(|reason| warn(&self.options, format!("simulating anyway: {reason}")));
                Simulation::new(program, task.mode, &self.options).map(Some)
            }
        }
    }

    fn lower(&self, task: &Task, graphs: &StepGraphs) -> Result<TileProgram, Error> {
        let _span = tracing::info_span!("lower for tiles", target = %self.target).entered();
        execution::check(task, graphs, &self.options, self.trains)?;
        let settings = self.settings.clone().with_execution(task.execution, &self.options);
        let names = if graphs.update.is_some() { ["micro-batch", "update"] } else { ["step", ""] };
        let routines: Vec<_> = names.into_iter().zip(graphs.iter()).collect();
        let calls = Calls::new(task.graph.registry(), |body| schedule_body(&task.pipeline, body));
        poptorch_opx::ipu::lower(&routines, &self.target, &settings, calls)
    }

    /// The accounts of one inference, or of one weight update with the micro-batches that it accumulates.
    fn profile(&self, task: &Task, program: &TileProgram) -> Profile {
        let _span = tracing::info_span!("account").entered();
        let mut runs = vec![1; program.routines().len()];
        if task.mode.trains() || !program.stages().is_empty() {
            runs[0] = execution::round_length(task.mode, &task.batching);
        }
        let profile = Profile::with_runs(program, &runs);
        let rows = task.inputs.iter().find_map(|input| {
            let is_it = |storage: &Storage| matches!(storage, Storage::Input(name) if *name == input.name);
            program.variables().find(|(_, variable)| is_it(&variable.storage))?.1.ty.shape.first().copied()
        });
        let profile = rows.into_iter().fold(profile, Profile::with_batch_size);
        let ipu = profile.worst_tile() / self.target.tiles_per_ipu;
        self.options.memory_proportion(ipu).into_iter().fold(profile, Profile::with_memory_proportion)
    }
}

impl Session {
    /// The memory and cycles, on one replica's IPUs, of one inference or of one weight update with all its
    /// micro-batches. Pipelined inference counts all its device iterations. It is given whether or not the step fits.
    /// Nothing runs, and no data is allocated.
    ///
    /// `inputs` are the types that a whole step would be given. Inputs of fixed shape may be left out. The session's
    /// device must not be the CPU.
    pub fn ipu_profile(&self, mode: Mode, inputs: &[(&str, TensorType)]) -> Result<Profile, Error> {
        let task = self.task_for(mode)?;
        Ok(self.ipu.as_ref().ok_or(Error::NoTiles)?.profile(task, &self.tile_program(mode, inputs)?))
    }

    /// The program of which [`ipu_profile`](Self::ipu_profile) gives the accounts. If gradients are accumulated, its
    /// last routine is the update.
    pub fn tile_program(&self, mode: Mode, inputs: &[(&str, TensorType)]) -> Result<TileProgram, Error> {
        let (task, ipu) = (self.task_for(mode)?, self.ipu.as_ref().ok_or(Error::NoTiles)?);
        self.compilations.with_graphs(task, step_types(task, inputs)?, |_, graphs, _| ipu.lower(task, graphs))
    }

    /// The model's layers, for each of which the option `placement` has an entry. `inputs` are as for
    /// [`ipu_profile`](Self::ipu_profile).
    pub fn layers(&self, mode: Mode, inputs: &[(&str, TensorType)]) -> Result<Vec<Layer>, Error> {
        let task = self.task_for(mode)?;
        Ok(task.pipeline.layers(&task.graph, &task.chunk_types(&step_types(task, inputs)?)?)?)
    }

    /// What the simulator counted during the latest step, over all its micro-batches, or `None` if no step has been
    /// compiled for the simulator. Steps that run at the same time are counted together.
    pub fn sim_counts(&self) -> Option<Counts> {
        Some(self.programs.entries().last()?.simulation.as_ref()?.counts())
    }
}

/// The type of each input that `task` reads: as in `inputs`, or else as the model fixes it.
fn step_types(task: &Task, inputs: &[(&str, TensorType)]) -> Result<Vec<TensorType>, Error> {
    task.check_input_names(inputs.iter().map(|(name, _)| *name))?;
    let types = task.inputs.iter().map(|input| {
        match (inputs.iter().find(|(name, _)| *name == input.name), input.fixed_type()) {
            (Some((_, given)), _) => Ok(given.clone()),
            (None, Some(fixed)) => Ok(task.batching.input_type(&fixed)?),
            (None, None) => Err(input.missing().into()),
        }
    });
    types.collect()
}
