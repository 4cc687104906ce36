use std::marker::PhantomData;
use std::time::{Duration, Instant};

use poptorch_program::{Storage, VariableId};

use crate::run::run_sets;
use crate::workspace::Workspace;
use crate::{EngineError, Executable};

const HELD: &str = "a step holds its workspace until it is dropped";

/// One run of an [`Executable`]. Bind a buffer to each input, output, loss and state, then [`run`](Self::run).
///
/// A buffer holds its variable's elements in row-major order. It is used where it is, never copied.
#[derive(Debug)]
#[must_use = "a step does nothing until it is run"]
pub struct Step<'a> {
    executable: &'a Executable,
    workspace: Option<Workspace>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Step<'a> {
    pub(crate) fn new(executable: &'a Executable, mut workspace: Workspace) -> Self {
        workspace.is_bound.fill(false);
        Self { executable, workspace: Some(workspace), buffers: PhantomData }
    }

    /// Lends `buffer` to a variable that the program only reads.
    pub fn bind(&mut self, variable: VariableId, buffer: &'a [u8]) -> Result<(), EngineError> {
        if self.executable.ports.get(variable.index()).and_then(Option::as_ref).is_some_and(|port| port.is_written) {
            return Err(EngineError::ReadOnlyBuffer { variable: self.describe(variable) });
        }
        self.point(variable, buffer.as_ptr().cast_mut(), buffer.len())
    }

    /// Lends `buffer` to a variable that the program may write.
    pub fn bind_mut(&mut self, variable: VariableId, buffer: &'a mut [u8]) -> Result<(), EngineError> {
        self.point(variable, buffer.as_mut_ptr(), buffer.len())
    }

    /// Runs the program, with the engine's workers unless another step has them. Subnormal floats count as zero.
    pub fn run(self) -> Result<(), EngineError> {
        self.run_with(|| {})
    }

    /// Runs the program, and returns the time that each compute set took.
    pub fn run_timed(self) -> Result<Vec<Duration>, EngineError> {
        let mut marks = Vec::with_capacity(self.executable.sets.len() + 1);
        self.run_with(|| marks.push(Instant::now()))?;
        Ok(marks.windows(2).map(|pair| pair[1] - pair[0]).collect())
    }

    fn run_with(mut self, mark: impl FnMut()) -> Result<(), EngineError> {
        let (executable, is_bound) = (self.executable, &self.workspace.as_ref().expect(HELD).is_bound);
        let mut variables = executable.program.variables().map(|(id, _)| id);
        if let Some(id) = variables.find(|id| executable.ports[id.index()].is_some() && !is_bound[id.index()]) {
            return Err(EngineError::Unbound { variable: self.describe(id) });
        }
        // SAFETY: the workspace is this executable's, and every port was bound during this step to a buffer that it
        // still borrows, of the right size and alignment, and mutably if it is written.
        unsafe { run_sets(executable, self.workspace.as_mut().expect(HELD), mark) }
    }

    fn point(&mut self, variable: VariableId, start: *mut u8, found: usize) -> Result<(), EngineError> {
        let index = variable.index();
        let Some(Some(port)) = self.executable.ports.get(index) else { return Err(EngineError::NotExternal { index }) };
        if found != port.bytes {
            return Err(EngineError::BufferSize { variable: self.describe(variable), expected: port.bytes, found });
        }
        // An empty slice of bytes may be anywhere, but a kernel may make an empty slice of elements from it.
        let start = if found == 0 { std::ptr::without_provenance_mut(port.alignment) } else { start };
        if start.addr() & (port.alignment - 1) != 0 {
            return Err(EngineError::BufferAlignment { variable: self.describe(variable), alignment: port.alignment });
        }
        let workspace = self.workspace.as_mut().expect(HELD);
        port.uses.iter().for_each(|&entry| workspace.operands[entry] = start);
        workspace.is_bound[index] = true;
        Ok(())
    }

    #[cold]
    fn describe(&self, id: VariableId) -> String {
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
