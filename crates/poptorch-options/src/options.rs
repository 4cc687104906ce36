use crate::{Key, OptionError};

/// How a session compiles and runs its model.
///
/// The `with_` methods take any value; [`check`](Self::check), which a session calls, refuses those out of range.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub(crate) threads: Option<usize>,
    pub(crate) instruction_set: Option<InstructionSet>,
    pub(crate) max_cached_programs: usize,
    pub(crate) fusion: Fusion,
}

/// The vector instructions that kernels may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Only what every CPU of this architecture has.
    Portable,
    /// Portable code with the lanes and tiles of AVX2, so that any CPU can test them.
    Portable8,
    /// Portable code with the lanes and tiles of AVX-512, so that any CPU can test them.
    Portable16,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512.
    Avx512,
}

/// Whether neighbouring ops are merged into one pass over their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fusion {
    /// They are, which is faster.
    Enabled,
    /// Each runs alone, and so has its own line in a profile.
    Disabled,
}

impl Default for Options {
    fn default() -> Self {
        Self { threads: None, instruction_set: None, max_cached_programs: 16, fusion: Fusion::Enabled }
    }
}

impl Options {
    /// Sets the option `key` from text. After an error nothing has changed.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), OptionError> {
        Key::find(key)?.write(self, value)
    }

    /// The value of the option `key`, as text that [`set`](Self::set) accepts.
    pub fn get(&self, key: &str) -> Result<String, OptionError> {
        Ok(Key::find(key)?.read(self))
    }

    /// Refuses the first option that is out of its range.
    pub fn check(&self) -> Result<(), OptionError> {
        let mut copy = self.clone();
        Key::all().try_for_each(|key| key.write(&mut copy, &key.read(self)))
    }

    /// The number of threads that share a step, or `None` for the cores that this process may use.
    pub fn threads(&self) -> Option<usize> {
        self.threads
    }

    /// Sets the number of threads that share a step, the caller's included.
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The instructions that kernels use, or `None` for the best that this CPU has.
    pub fn instruction_set(&self) -> Option<InstructionSet> {
        self.instruction_set
    }

    /// Sets the instructions that kernels use. A session refuses a set that this CPU lacks.
    #[must_use]
    pub fn with_instruction_set(self, instruction_set: InstructionSet) -> Self {
        Self { instruction_set: Some(instruction_set), ..self }
    }

    /// The number of compiled programs that a session keeps.
    pub fn max_cached_programs(&self) -> usize {
        self.max_cached_programs
    }

    /// Sets the number of compiled programs that a session keeps. Each mode and set of input shapes has one.
    #[must_use]
    pub fn with_max_cached_programs(self, max_cached_programs: usize) -> Self {
        Self { max_cached_programs, ..self }
    }

    /// Whether ops are fused.
    pub fn fusion(&self) -> Fusion {
        self.fusion
    }

    /// Sets whether ops are fused.
    #[must_use]
    pub fn with_fusion(self, fusion: Fusion) -> Self {
        Self { fusion, ..self }
    }
}
