use std::fmt;

use crate::table::Table;
use crate::{Buffer, Timestamps};

/// The number of inputs that are held without allocating.
const INLINE: usize = 8;

/// The inputs of a step, by name. It borrows them, and the step reads them where they are.
///
/// Making one with up to eight inputs allocates nothing, and neither does replacing an input.
#[derive(Clone, Debug, Default)]
pub struct StepIo<'a> {
    inputs: Table<'a, Buffer<'a>, INLINE>,
    timestamps: Option<&'a Timestamps>,
    interrupt: Option<Interrupt<'a>>,
}

/// Says whether a step is to stop early.
#[derive(Clone, Copy)]
pub struct Interrupt<'a>(pub &'a (dyn Fn() -> bool + Sync));

impl fmt::Debug for Interrupt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Interrupt")
    }
}

impl<'a> StepIo<'a> {
    /// No inputs yet.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// These inputs and one more, as by [`set`](Self::set).
    #[must_use]
    #[inline]
    pub fn input(mut self, name: &'a str, tensor: impl Into<Buffer<'a>>) -> Self {
        self.set(name, tensor);
        self
    }

    /// Has the step record its transfers in `timestamps`, in place of what that holds.
    #[must_use]
    pub fn timed(self, timestamps: &'a Timestamps) -> Self {
        Self { timestamps: Some(timestamps), ..self }
    }

    /// Has the step ask `should_stop` between its device iterations, on the caller's thread, and end in an error if so.
    /// The iterations that have run stand.
    #[must_use]
    pub fn interrupted_by(self, should_stop: &'a (dyn Fn() -> bool + Sync)) -> Self {
        Self { interrupt: Some(Interrupt(should_stop)), ..self }
    }

    /// Gives the input `name`, in place of any that was given under that name before.
    #[inline]
    pub fn set(&mut self, name: &'a str, tensor: impl Into<Buffer<'a>>) {
        self.inputs.set(name, tensor.into());
    }

    /// The input called `name`.
    #[inline]
    pub fn get(&self, name: &str) -> Option<Buffer<'a>> {
        self.inputs.get(name).copied()
    }

    /// The inputs, in the order in which they were first given.
    #[inline]
    pub fn inputs(&self) -> impl Iterator<Item = (&'a str, Buffer<'a>)> + '_ {
        self.inputs.iter().map(|(name, buffer)| (name, *buffer))
    }

    /// Where the step records its transfers, if it is [timed](Self::timed).
    pub fn timestamps(&self) -> Option<&'a Timestamps> {
        self.timestamps
    }

    /// What [may stop](Self::interrupted_by) the step.
    pub fn interrupt(&self) -> Option<Interrupt<'a>> {
        self.interrupt
    }
}

impl<'a, T: Into<Buffer<'a>>> FromIterator<(&'a str, T)> for StepIo<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, T)>>(inputs: I) -> Self {
        let mut io = Self::new();
        inputs.into_iter().for_each(|(name, tensor)| io.set(name, tensor));
        io
    }
}

#[cfg(test)]
mod tests {
    use poptorch_tensor::{DType, Tensor};

    use super::*;

    #[test]
    fn inputs_keep_their_order_and_the_last_of_a_name_wins() {
        let names: Vec<_> = (0..INLINE + 3).map(|at| format!("x{at}")).collect();
        let (old, new) = (Tensor::scalar(DType::F32, 0.0), Tensor::scalar(DType::I64, 1.0));
        let io: StepIo = names.iter().map(|name| (name.as_str(), &old)).collect();
        let io = io.input("x1", &new).input("x9", &new);
        assert!(io.inputs().map(|(name, _)| name).eq(names.iter().map(String::as_str)));
        let replaced: Vec<_> =
            io.inputs().filter(|(_, view)| view.dtype() == DType::I64).map(|input| input.0).collect();
        assert_eq!(replaced, ["x1", "x9"]);
        assert!(io.get("x10").is_some() && io.get("x11").is_none());
    }
}
