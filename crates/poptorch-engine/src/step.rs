use std::marker::PhantomData;
use std::time::Duration;

use poptorch_program::{Storage, VariableId};

use crate::executable::Port;
use crate::run::{Crew, run_sets};
use crate::workspace::Workspace;
use crate::{EngineError, Executable, Packs};

const HELD: &str = "a step holds its workspace until it is dropped";

/// One run of an [`Executable`]. Bind a buffer to each input, output, loss and state, then [`run`](Self::run).
///
/// A buffer holds its variable's elements in row-major order. It is used where it is, never copied.
#[derive(Debug)]
#[must_use = "a step does nothing until it is run"]
pub struct Step<'a> {
    pub(crate) executable: &'a Executable,
    workspace: Option<Box<Workspace>>,
    /// The number of ports that have no buffer yet.
    unbound: usize,
    packs: Option<&'a Packs>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Step<'a> {
    #[inline]
    pub(crate) fn new(executable: &'a Executable, mut workspace: Box<Workspace>) -> Self {
        workspace.is_bound.fill(false);
        Self {
            executable,
            workspace: Some(workspace),
            unbound: executable.port_count,
            packs: None,
            buffers: PhantomData,
        }
    }

    /// Lends `buffer` to a variable that the program only reads.
    #[inline]
    pub fn bind(&mut self, variable: VariableId, buffer: &'a [u8]) -> Result<(), EngineError> {
        self.check_read_only(variable)?;
        self.point(variable, buffer.as_ptr().cast_mut(), buffer.len())
    }

    /// Lends `buffer` to a variable that the program may write.
    #[inline]
    pub fn bind_mut(&mut self, variable: VariableId, buffer: &'a mut [u8]) -> Result<(), EngineError> {
        self.point(variable, buffer.as_mut_ptr(), buffer.len())
    }

    /// Lets products read the state from `packs`, which have been cleared since it last changed.
    #[inline]
    pub fn use_packs(&mut self, packs: &'a Packs) {
        self.packs = Some(packs);
    }

    /// Runs the program, with the engine's workers unless another step has them. Subnormal floats count as zero.
    pub fn run(mut self) -> Result<(), EngineError> {
        self.run_with(&mut Crew::new(self.executable.team.as_deref()), None)
    }

    /// Runs the program, and returns the time that each compute set took.
    pub fn run_timed(mut self) -> Result<Vec<Duration>, EngineError> {
        self.time_with(&mut Crew::new(self.executable.team.as_deref()))
    }

    pub(crate) fn time_with(&mut self, crew: &mut Crew) -> Result<Vec<Duration>, EngineError> {
        let mut times = vec![Duration::ZERO; self.executable.sets.len()];
        self.run_with(crew, Some(&mut times)).map(|()| times)
    }

    #[inline]
    pub(crate) fn run_with(&mut self, crew: &mut Crew, times: Option<&mut [Duration]>) -> Result<(), EngineError> {
        self.check_bound()?;
        // SAFETY: the workspace is this executable's, and every port was bound during this step to a buffer that it
        // still borrows, of the right size and alignment, and mutably if it is written. It borrows the packs too.
        unsafe {
            let (executable, packs, workspace) = (self.executable, self.packs, self.workspace());
            let is_packed = packs.is_some_and(|packs| packs.serve(executable, workspace));
            run_sets(executable, (workspace, is_packed), crew, times)
        }
    }

    #[inline]
    pub(crate) fn workspace(&mut self) -> &mut Workspace {
        self.workspace.as_mut().expect(HELD)
    }

    #[inline]
    pub(crate) fn port(&self, variable: VariableId) -> Result<&'a Port, EngineError> {
        match self.executable.ports.get(variable.index()) {
            Some(Some(port)) => Ok(port),
            _ => Err(EngineError::NotExternal { index: variable.index() }),
        }
    }

    #[inline]
    pub(crate) fn check_read_only(&self, variable: VariableId) -> Result<(), EngineError> {
        match self.port(variable)?.is_written {
            true => Err(EngineError::ReadOnlyBuffer { variable: self.describe(variable) }),
            false => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn check_bound(&self) -> Result<(), EngineError> {
        if self.unbound == 0 { Ok(()) } else { Err(self.first_unbound()) }
    }

    /// Points a port at `found` bytes from `start`, which must stay valid, and unshared if the port is written, for as
    /// long as the step runs with them.
    #[inline]
    pub(crate) fn point(&mut self, variable: VariableId, start: *mut u8, found: usize) -> Result<(), EngineError> {
        let port = self.port(variable)?;
        if found != port.bytes {
            return Err(EngineError::BufferSize { variable: self.describe(variable), expected: port.bytes, found });
        }
        // An empty slice of bytes may be anywhere, but a kernel may make an empty slice of elements from it.
        let start = if found == 0 { std::ptr::without_provenance_mut(port.alignment) } else { start };
        if start.addr() & (port.alignment - 1) != 0 {
            return Err(EngineError::BufferAlignment { variable: self.describe(variable), alignment: port.alignment });
        }
        let workspace = self.workspace();
        port.uses.iter().for_each(|&entry| workspace.operands[entry] = start);
        let was_bound = std::mem::replace(&mut workspace.is_bound[variable.index()], true);
        self.unbound -= usize::from(!was_bound);
        Ok(())
    }

    #[cold]
    fn first_unbound(&self) -> EngineError {
        let is_bound = &self.workspace.as_ref().expect(HELD).is_bound;
        let mut variables = self.executable.program.variables().map(|(id, _)| id);
        let id = variables.find(|&id| self.port(id).is_ok() && !is_bound[id.index()]);
        EngineError::Unbound { variable: self.describe(id.expect("the count of unbound ports is not zero")) }
    }

    #[cold]
    pub(crate) fn describe(&self, id: VariableId) -> String {
        let variable = self.executable.program.variable(id);
        match &variable.storage {
            Storage::Input(name) | Storage::Output(name) | Storage::State(name) => format!("`{name}` {}", variable.ty),
            _ => format!("the loss {}", variable.ty),
        }
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if let Some(workspace) = self.workspace.take() {
            self.executable.give_back(workspace);
        }
    }
}
