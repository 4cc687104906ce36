//! Turns a computation on placed operands into compute sets.

use std::borrow::Cow;

use poptorch_primitive::{
    Assemble, Computation, Contraction, Expr, Layout, Map, Primitive, PrimitiveError, Reduce, Term,
};
use poptorch_program::{ComputeSet, CpuTarget, Operand, Partition, Program, ProgramBuilder, ProgramError, Storage};
use poptorch_tensor::{DType, Scalar, Shape, TensorType};

use crate::{chains, layout, partition};

type Emitted = Result<(), PrimitiveError>;

pub(crate) struct Emitter<'a> {
    program: ProgramBuilder,
    cpu: &'a CpuTarget,
    /// Each with whether it may join a chain.
    sets: Vec<(ComputeSet, bool)>,
    /// Whether the sets that are emitted next come after every check that they would repeat.
    pub(crate) is_past_faults: bool,
    /// The label of the sets that are emitted next.
    pub(crate) label: Cow<'a, str>,
}

impl<'a> Emitter<'a> {
    pub(crate) fn new(cpu: &'a CpuTarget) -> Self {
        Self { program: ProgramBuilder::default(), cpu, sets: Vec::new(), is_past_faults: false, label: "".into() }
    }

    pub(crate) fn finish(mut self) -> Result<Program, ProgramError> {
        chains::push_all(&mut self.program, self.sets, self.cpu);
        self.program.finish()
    }

    pub(crate) fn external(&mut self, storage: Storage, ty: &TensorType) -> Operand {
        Operand::new(self.program.variable(storage, ty.clone()), Layout::row_major(&ty.shape))
    }

    /// A new variable that a dense `layout` fills.
    pub(crate) fn scratch(&mut self, dtype: DType, layout: Layout) -> Operand {
        Operand::new(self.program.variable(Storage::Scratch, TensorType::new(dtype, layout.shape())), layout)
    }

    pub(crate) fn copy(&mut self, dtype: DType, from: Operand, to: Operand) -> Emitted {
        self.map(Expr::identity(dtype), vec![from], vec![to])
    }

    pub(crate) fn compute(&mut self, computation: Computation, inputs: Vec<Operand>, outputs: Vec<Operand>) -> Emitted {
        if computation.outputs().iter().all(|output| output.shape.contains(&0)) && !computation.primitive().can_fault()
        {
            return Ok(());
        }
        if let Primitive::Assemble(assemble) = computation.primitive() {
            return self.assemble(assemble, computation.outputs()[0].dtype, inputs, &outputs[0]);
        }
        let parts = partition::reduction_parts(&computation, &inputs);
        match computation.primitive() {
            _ if parts == 1 => {
                self.push(computation, inputs, outputs, 1);
                Ok(())
            }
            Primitive::Contraction(contraction) if !contraction.epilogue.is_identity() => {
                self.split_before_epilogue(contraction, computation.inputs(), inputs, outputs)
            }
            _ => self.split(computation, inputs, outputs, parts),
        }
    }

    pub(crate) fn call(&mut self, computation: Computation, operands: Vec<Operand>) {
        self.sets.push((ComputeSet::new(&*self.label, computation, operands, Partition::new([])), false));
    }

    fn push(&mut self, computation: Computation, inputs: Vec<Operand>, outputs: Vec<Operand>, reduction_parts: usize) {
        let operands = [inputs, outputs].concat();
        let partition = partition::choose(&computation, &operands, reduction_parts, self.cpu);
        // A fault must end the step before the next set has changed any state.
        let may_chain = reduction_parts == 1 && (self.is_past_faults || !computation.primitive().can_fault());
        self.sets.push((ComputeSet::new(&*self.label, computation, operands, partition), may_chain));
    }

    fn map(&mut self, expr: Expr, inputs: Vec<Operand>, outputs: Vec<Operand>) -> Emitted {
        let shape = outputs[0].layout.shape().clone();
        let types = expr.args().iter().map(|&dtype| TensorType::new(dtype, &shape)).collect();
        self.compute(Computation::new(Map::new(shape, expr).into(), types)?, inputs, outputs)
    }

    fn assemble(&mut self, assemble: &Assemble, dtype: DType, parts: Vec<Operand>, output: &Operand) -> Emitted {
        if !is_covered(assemble) {
            self.map(Expr::new(&[], &[Term::constant(dtype, Scalar::Int(0))])?, vec![], vec![output.clone()])?;
        }
        parts.into_iter().zip(&assemble.places).try_for_each(|(part, place)| {
            self.copy(dtype, part, Operand::new(output.variable, output.layout.slice(place)))
        })
    }

    /// Partial results, then a reduction over them.
    fn split(
        &mut self,
        computation: Computation,
        inputs: Vec<Operand>,
        outputs: Vec<Operand>,
        parts: usize,
    ) -> Emitted {
        let (ty, one) = (computation.outputs()[0].clone(), layout::of_partials(&computation, &inputs));
        let reduction = computation.partial_reduction().expect("only reductions are split");
        let stacked = |count: usize| std::iter::once(count).chain(ty.shape.iter().copied()).collect::<Shape>();
        let shape = stacked(partition::partials(&computation, &inputs, parts));
        let order: Shape = std::iter::once(0).chain(one.order().iter().map(|axis| axis + 1)).collect();
        let partials = self.scratch(ty.dtype, Layout::dense(&shape, &order));
        self.push(computation, inputs, vec![Operand::new(partials.variable, one)], parts);

        let combine = Reduce::new(reduction, &[0], Expr::identity(ty.dtype));
        let combine = Computation::new(combine.into(), vec![TensorType::new(ty.dtype, shape)])?;
        let total = poptorch_primitive::View::Broadcast(stacked(1)).apply(&outputs[0].layout);
        let total = Operand::new(outputs[0].variable, total.expect("a broadcast is always a layout"));
        self.push(combine, vec![partials], vec![total], 1);
        Ok(())
    }

    fn split_before_epilogue(
        &mut self,
        contraction: &Contraction,
        types: &[TensorType],
        mut inputs: Vec<Operand>,
        outputs: Vec<Operand>,
    ) -> Emitted {
        let bare = contraction.clone().with_epilogue(Expr::identity(types[0].dtype));
        let (bare, others) = (Computation::new(bare.into(), types[..2].to_vec())?, inputs.split_off(2));
        let sums = self.scratch(types[0].dtype, layout::of_partials(&bare, &inputs));
        self.compute(bare, inputs, vec![sums.clone()])?;
        self.map(contraction.epilogue.clone(), [vec![sums], others].concat(), outputs)
    }
}

/// Whether the parts are a concatenation, which leaves no zeros.
fn is_covered(Assemble { shape, places, .. }: &Assemble) -> bool {
    (0..shape.rank()).any(|axis| {
        let end = places.iter().try_fold(0, |next, place| {
            let is_slab = place.iter().enumerate().all(|(other, span)| other == axis || span.count == shape[other]);
            (is_slab && place[axis].start == next && place[axis].step == 1).then_some(next + place[axis].count)
        });
        end == Some(shape[axis])
    })
}
