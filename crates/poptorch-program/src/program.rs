use std::fmt;
use std::ops::{Range, RangeInclusive};

use poptorch_tensor::{Tensor, TensorType};

use crate::{Chain, ComputeSet, Operand, ProgramError};

/// A variable in one [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VariableId(u32);

impl VariableId {
    pub(crate) fn new(index: usize) -> Self {
        Self(index as u32)
    }

    /// The variable's position among [`Program::variables`], for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Who provides a variable's memory.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Storage {
    /// Whoever runs the program, and only while the variable is [live](Program::liveness).
    Scratch,
    /// The program. It is only read.
    Constant(Tensor),
    /// The caller, under this name. It is only read.
    Input(String),
    /// The caller, under this name. A step writes all of it, and may read what it wrote.
    Output(String),
    /// As an output, for the loss.
    Loss,
    /// The session, under this name. A step reads it, and may [write](Program::writes) it.
    State(String),
}

/// A flat buffer. One that is not scratch holds a row-major tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Variable {
    /// Who provides its memory.
    pub storage: Storage,
    /// Its element type and size.
    pub ty: TensorType,
}

/// Variables, and the compute sets that a step runs one after another.
///
/// Every program has been checked: operands lie inside their variables, nothing read-only is written, and no block
/// touches what another block of its set writes. It prints one line for each compute set, which starts with `+` if that
/// is chained to the one before.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    variables: Vec<Variable>,
    sets: Vec<ComputeSet>,
    chains: Vec<(Range<usize>, Chain)>,
}

impl Program {
    /// Every variable.
    pub fn variables(&self) -> impl ExactSizeIterator<Item = (VariableId, &Variable)> {
        self.variables.iter().enumerate().map(|(at, variable)| (VariableId(at as u32), variable))
    }

    /// One variable.
    ///
    /// # Panics
    /// May panic if the id is from another program.
    pub fn variable(&self, id: VariableId) -> &Variable {
        &self.variables[id.index()]
    }

    /// The compute sets, in the order in which they run.
    pub fn sets(&self) -> &[ComputeSet] {
        &self.sets
    }

    /// The runs of sets that need no barrier between them, in order.
    pub fn chains(&self) -> impl Iterator<Item = (Range<usize>, &Chain)> {
        self.chains.iter().map(|(sets, chain)| (sets.clone(), chain))
    }

    /// For each variable, the first and last compute sets that use it, if any does.
    pub fn liveness(&self) -> Vec<Option<RangeInclusive<usize>>> {
        let mut spans: Vec<Option<RangeInclusive<usize>>> = vec![None; self.variables.len()];
        for (at, set) in self.sets.iter().enumerate() {
            for operand in set.operands() {
                let span = &mut spans[operand.variable.index()];
                *span = Some(span.as_ref().map_or(at, |span| *span.start())..=at);
            }
        }
        spans
    }

    /// For each variable, whether any compute set writes it.
    pub fn writes(&self) -> Vec<bool> {
        let mut written = vec![false; self.variables.len()];
        self.sets.iter().flat_map(ComputeSet::outputs).for_each(|output| written[output.variable.index()] = true);
        written
    }

    fn describe(&self, operands: &[Operand]) -> String {
        let describe = |Operand { variable, layout }: &Operand| {
            let name = match &self.variable(*variable).storage {
                Storage::Input(name) | Storage::Output(name) | Storage::State(name) => name.clone(),
                Storage::Loss => "loss".into(),
                Storage::Constant(_) => format!("c{}", variable.0),
                Storage::Scratch => format!("v{}", variable.0),
            };
            let axes = layout.shape().iter().zip(layout.strides());
            let axes: Vec<_> =
                axes.map(|(&size, stride)| if size == 1 { "1".into() } else { format!("{size}:{stride}") }).collect();
            let offset = if layout.offset() == 0 { String::new() } else { format!("+{}", layout.offset()) };
            format!("{name}{offset}[{}]", axes.join(","))
        };
        operands.iter().map(describe).collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sets.iter().enumerate().try_for_each(|(at, set)| {
            let chain = self.chains.get(self.chains.partition_point(|(sets, _)| sets.end <= at));
            let link = if chain.is_some_and(|(sets, _)| sets.start < at) { "+ " } else { "" };
            let parts: Vec<_> = set.partition().cuts().iter().map(|cut| cut.parts().to_string()).collect();
            let cuts = match set.blocks() {
                blocks if set.overlapping_blocks().is_some() => format!(" in {blocks} that overlap"),
                1 => String::new(),
                _ => format!(" in {}", parts.join("x")),
            };
            let (outputs, inputs) = (self.describe(set.outputs()), self.describe(set.inputs()));
            writeln!(f, "{link}{outputs} = {} {inputs}{cuts}", set.computation().primitive().name())
        })
    }
}

/// A [`Program`] in the making.
#[derive(Debug, Default)]
pub struct ProgramBuilder {
    variables: Vec<Variable>,
    sets: Vec<ComputeSet>,
    chains: Vec<Range<usize>>,
}

impl ProgramBuilder {
    /// Declares a variable.
    pub fn variable(&mut self, storage: Storage, ty: TensorType) -> VariableId {
        self.variables.push(Variable { storage, ty });
        VariableId(self.variables.len() as u32 - 1)
    }

    /// Whether `variable`, which it has declared, is scratch.
    pub fn is_scratch(&self, variable: VariableId) -> bool {
        self.variables.get(variable.index()).is_some_and(|variable| variable.storage == Storage::Scratch)
    }

    /// Appends a compute set.
    pub fn push(&mut self, set: ComputeSet) {
        self.sets.push(set);
    }

    /// Appends compute sets that make a [`Chain`]. If one faults, later ones may have run on some blocks.
    pub fn push_chain(&mut self, sets: impl IntoIterator<Item = ComputeSet>) {
        let first = self.sets.len();
        self.sets.extend(sets);
        self.chains.extend(Some(first..self.sets.len()).filter(|sets| sets.len() > 1));
    }

    /// Checks the program.
    pub fn finish(self) -> Result<Program, ProgramError> {
        crate::verify::verify(&self.variables, &self.sets)?;
        let program = Program { variables: self.variables, sets: self.sets, chains: Vec::new() };
        Ok(Program { chains: crate::verify::chains(&program, self.chains)?, ..program })
    }
}
