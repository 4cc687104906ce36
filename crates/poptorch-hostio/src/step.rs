use poptorch_tensor::TensorView;

/// The number of inputs that are held without allocating.
const INLINE: usize = 8;

type Named<'a> = (&'a str, TensorView<'a>);

/// The inputs of a step, by name. It borrows them, and the step reads them where they are.
///
/// Making one with up to eight inputs allocates nothing, and neither does replacing an input.
#[derive(Clone, Debug, Default)]
pub struct StepIo<'a> {
    // Not a `SmallVec`, which would make the lifetime invariant.
    first: [Option<Named<'a>>; INLINE],
    rest: Vec<Named<'a>>,
}

impl<'a> StepIo<'a> {
    /// No inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// These inputs and one more, as by [`set`](Self::set).
    #[must_use]
    #[inline]
    pub fn input(mut self, name: &'a str, tensor: impl Into<TensorView<'a>>) -> Self {
        self.set(name, tensor);
        self
    }

    /// Gives the input `name`, in place of any that was given under that name before.
    pub fn set(&mut self, name: &'a str, tensor: impl Into<TensorView<'a>>) {
        let named = (name, tensor.into());
        if let Some(slot) = self.first.iter_mut().find(|slot| slot.is_none_or(|(known, _)| known == name)) {
            *slot = Some(named);
        } else if let Some(slot) = self.rest.iter_mut().find(|(known, _)| *known == name) {
            *slot = named;
        } else {
            self.rest.push(named);
        }
    }

    /// The input called `name`.
    #[inline]
    pub fn get(&self, name: &str) -> Option<TensorView<'a>> {
        self.inputs().find(|(known, _)| *known == name).map(|(_, tensor)| tensor)
    }

    /// The inputs, in the order in which they were first given.
    #[inline]
    pub fn inputs(&self) -> impl Iterator<Item = (&'a str, TensorView<'a>)> + '_ {
        self.first.iter().map_while(|slot| *slot).chain(self.rest.iter().copied())
    }
}

impl<'a, T: Into<TensorView<'a>>> FromIterator<(&'a str, T)> for StepIo<'a> {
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
