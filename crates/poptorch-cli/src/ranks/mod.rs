//! Running as one of several ranks that a launcher has started.

#[cfg(feature = "mpi")]
mod world;

use std::env;
use std::sync::Arc;

use anyhow::Result;
use poptorch_compiler::Collectives;

use crate::args::wrong_call;

/// In which launchers give the number of ranks. `SLURM_NTASKS` is not one, as a batch script's lone process has it too.
const SIZES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
/// PMIx gives no size.
const PMIX_RANK: &str = "PMIX_RANK";

/// This process's place among the ranks.
#[derive(Default)]
pub(crate) struct Ranks {
    /// Absent if it is alone.
    pub(crate) collectives: Option<Arc<dyn Collectives>>,
    /// Takes leave of the others. A rank that has failed must not, as that would wait for them.
    leave: Option<Box<dyn FnOnce()>>,
}

/// What the environment shows of several ranks.
struct Launch {
    variable: &'static str,
    value: usize,
    /// The fewest that there can be.
    ranks: usize,
}

impl Ranks {
    /// Connects to the other ranks of a command that `trains`. Any other would do its work once for each.
    pub(crate) fn start(trains: bool) -> Result<Self> {
        let Some(Launch { variable, value, ranks }) = Launch::find() else { return Ok(Self::default()) };
        let refusal = |reason: &str| {
            wrong_call(format!(
                "this is one of several ranks ({variable} is {value}), but {reason}, or start one process"
            ))
        };
        match connect(trains) {
            Some(Ok(own)) if own.count() >= ranks => Ok(own),
            Some(Ok(_)) => Err(refusal("MPI finds fewer; use the launcher of the MPI that poptorch was built with")),
            Some(Err(error)) => Err(error),
            None if ranks == 1 => Ok(Self::default()),
            None if trains => Err(refusal(
                "poptorch was built without MPI, so each would train a model of its own; build it with `--features mpi`",
            )),
            None => Err(refusal("only `poptorch train` shares its work between ranks; use that")),
        }
    }

    /// Its number, from 0, if there are several.
    pub(crate) fn rank(&self) -> Option<usize> {
        self.collectives.as_ref().map(|all| all.rank())
    }

    pub(crate) fn count(&self) -> usize {
        self.collectives.as_ref().map_or(1, |all| all.ranks())
    }

    /// Whether it is the one that prints, logs and saves.
    pub(crate) fn is_first(&self) -> bool {
        self.rank().is_none_or(|rank| rank == 0)
    }

    /// Ends a run that has succeeded.
    pub(crate) fn finish(self) {
        self.leave.into_iter().for_each(|leave| leave());
    }
}

impl Launch {
    fn find() -> Option<Self> {
        let read = |variable| Some((variable, env::var(variable).ok()?.trim().parse::<usize>().ok()?));
        match SIZES.into_iter().find_map(read) {
            Some((variable, value)) => (value > 1).then_some(Self { variable, value, ranks: value }),
            None => read(PMIX_RANK).map(|(variable, value)| Self { variable, value, ranks: value.saturating_add(1) }),
        }
    }
}

#[cfg(feature = "mpi")]
fn connect(trains: bool) -> Option<Result<Ranks>> {
    trains.then(world::connect)
}

#[cfg(not(feature = "mpi"))]
fn connect(_: bool) -> Option<Result<Ranks>> {
    None
}
