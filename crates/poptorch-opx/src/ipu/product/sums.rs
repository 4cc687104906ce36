//! The steps that multiply two factors and add up the partial sums.

use std::ops::Range;

use poptorch_primitive::{Computation, Contraction, Expr, Layout, Product, Reduce, Reduction, Region, View};
use poptorch_program::ipu::{Blocks, Split};
use poptorch_program::{Cut, Operand};
use poptorch_tensor::{DType, Shape, TensorType};

use super::estimate::stages;
use super::placement::Placement;
use super::problem::{Follow, RESULT, Role};
use crate::ipu::{GrowCx, OpxError};

/// One trip of a plan: all of the product, or a slice of it.
pub(super) struct Trip<'a> {
    placement: &'a Placement,
    contraction: &'a Contraction,
    slice: Range<usize>,
    factors: [Operand; 2],
}

impl<'a> Trip<'a> {
    pub(super) fn new(
        placement: &'a Placement,
        contraction: &'a Contraction,
        factors: &[Operand; 2],
        slice: Range<usize>,
    ) -> Self {
        let mut trip = Self { placement, contraction, slice, factors: factors.clone() };
        trip.factors = [0, 1].map(|tensor| trip.part_of(tensor, &factors[tensor]));
        trip
    }

    /// Its part of an operand that has the shape of `tensor`.
    pub(super) fn part_of(&self, tensor: usize, operand: &Operand) -> Operand {
        match self.placement.plan.serial {
            Some((dimension, _)) => self.sliced(tensor, operand, dimension, self.slice.clone()),
            None => operand.clone(),
        }
    }

    /// The number of partial results that its vertices make.
    pub(super) fn partials(&self) -> usize {
        self.placement.sharers(Role::Depth).0
    }

    /// The type in which sums are kept until they are finished.
    pub(super) fn partials_type(&self) -> DType {
        if self.dtype() == DType::F32 { self.placement.problem.types.partials } else { self.dtype() }
    }

    /// A new variable for its sums, on the tiles that finish them.
    pub(super) fn new_sums(&self, cx: &mut GrowCx) -> Operand {
        let grid = self.placement.grid(self.finished_splits());
        cx.scratch("sums", TensorType::new(self.partials_type(), grid.shape()), grid.into())
    }

    /// Which tiles finish which of its sums.
    pub(super) fn finished_splits(&self) -> Vec<Split> {
        self.placement.result_splits(self.slice.len(), usize::MAX)
    }

    /// Emits the steps that leave its sums in `to`.
    pub(super) fn sum_into(&self, cx: &mut GrowCx, to: &Operand) -> Result<(), OpxError> {
        let (placement, identity) = (self.placement, Expr::identity(self.dtype()));
        let (depth, stride) = placement.sharers(Role::Depth);
        if depth == 1 {
            return self.multiply(cx, identity, vec![to.clone()]);
        }
        // The tile offset of each partial result.
        let mut offsets: Vec<_> = (0..depth).map(|partial| partial * stride).collect();
        let mut partials = self.new_partials(cx, &offsets, 0);
        self.multiply(cx, identity.clone(), vec![slab(&partials, 0)])?;
        for (done, stage) in (1..).zip(stages(depth)) {
            let cut = Cut::new(stage.depth, stage.left, 1);
            let groups: Vec<_> = (0..stage.left).map(|at| (cut.part(at), offsets[cut.part(at).start])).collect();
            offsets = groups.iter().map(|&(_, offset)| offset).collect();
            let fewer = if stage.left == 1 { stacked(to) } else { self.new_partials(cx, &offsets, done) };
            let sum = Reduce::new(Reduction::Sum, &[0], identity.clone());
            let sum = Computation::new(sum.into(), vec![self.ty(&partials)])?;
            let groups = Split::listed(stage.depth, groups).expect("a cut's parts lie apart");
            let grid = placement.grid([groups].into_iter().chain(placement.result_splits(self.slice.len(), done)));
            let first = Operand::new(fewer.variable, fewer.layout.restrict(&Region::whole(&sum.outputs()[0].shape)));
            cx.compute([Blocks::new(sum, vec![partials, first], grid)]);
            partials = fewer;
        }
        Ok(())
    }

    /// Emits the product's vertices. `rest` are the other inputs of `epilogue`, then its outputs: of several partial
    /// results, the first.
    pub(super) fn multiply(&self, cx: &mut GrowCx, epilogue: Expr, rest: Vec<Operand>) -> Result<(), OpxError> {
        let (placement, length) = (self.placement, self.slice.len());
        let shape = rest[0].layout.shape();
        let mut contraction = self.contraction.clone().with_epilogue(epilogue);
        if let Product::ConvInputGrad(_, input) = &mut contraction.product {
            *input = shape.clone();
        }
        let hidden = placement.problem.hidden_depth();
        let summed = placement.problem.with_role(Role::Depth).filter(|_| hidden.is_none());
        let splits = placement.result_splits(length, 0).into_iter().chain(summed.map(|at| placement.split(at, length)));
        let grid = placement.grid(splits);
        let blocks = |factors: [Operand; 2], rest: &[Operand], offset: usize| {
            let others = contraction.epilogue.args()[1..].iter().map(|&dtype| TensorType::new(dtype, shape));
            let inputs = factors.iter().map(|factor| self.ty(factor)).chain(others).collect();
            let computation = Computation::new(contraction.clone().into(), inputs)?;
            let blocks = Blocks::new(computation, [&factors, rest].concat(), grid.clone().rotated(offset));
            Ok::<_, OpxError>(blocks.with_method(placement.plan.method))
        };
        let Some(hidden) = hidden.filter(|_| self.partials() > 1) else {
            cx.compute([blocks(self.factors.clone(), &rest, 0)?]);
            return Ok(());
        };

        let all = Operand::new(rest[0].variable, Layout::row_major(&[&[self.partials()], &shape[..]].concat()));
        let split = placement.split(hidden, length);
        let work = split.parts().enumerate().map(|(partial, (channels, offset))| {
            let factors = [0, 1].map(|tensor| self.sliced(tensor, &self.factors[tensor], hidden, channels.clone()));
            blocks(factors, &[slab(&all, partial)], offset)
        });
        cx.compute(work.collect::<Result<Vec<_>, _>>()?);
        Ok(())
    }

    /// A partial result for each of `offsets`, cut as it is after this many stages.
    fn new_partials(&self, cx: &mut GrowCx, offsets: &[usize], stages: usize) -> Operand {
        let slabs = Split::listed(offsets.len(), offsets.iter().enumerate().map(|(at, &offset)| (at..at + 1, offset)));
        let grid = self.placement.grid(slabs.into_iter().chain(self.placement.result_splits(self.slice.len(), stages)));
        cx.scratch("partials", TensorType::new(self.partials_type(), grid.shape()), grid.into())
    }

    fn sliced(&self, tensor: usize, operand: &Operand, dimension: usize, positions: Range<usize>) -> Operand {
        let problem = &self.placement.problem;
        let mut region = Region::whole(operand.layout.shape());
        for (axis, &follow) in problem.axes[tensor].iter().enumerate() {
            // A matmul's factor has every batch axis, even one along which it is broadcast.
            let is_broadcast_batch = follow == Follow::Nothing && problem.conv().is_none() && tensor != RESULT;
            if follow.dimension() == Some(dimension) || (is_broadcast_batch && axis == dimension) {
                region[axis] = positions.clone();
            }
        }
        Operand::new(operand.variable, operand.layout.restrict(&region))
    }

    /// The type that the computation gives its factors and its sums.
    pub(super) fn dtype(&self) -> DType {
        self.contraction.epilogue.args()[0]
    }

    fn ty(&self, operand: &Operand) -> TensorType {
        TensorType::new(self.dtype(), operand.layout.shape())
    }
}

/// One position along the first axis, without that axis.
fn slab(stack: &Operand, number: usize) -> Operand {
    let mut region = Region::whole(stack.layout.shape());
    region[0] = number..number + 1;
    reshaped(stack, &stack.layout.restrict(&region), stack.layout.shape()[1..].into())
}

/// The same elements, with a first axis of size 1.
fn stacked(operand: &Operand) -> Operand {
    reshaped(operand, &operand.layout, [1].into_iter().chain(operand.layout.shape().iter().copied()).collect())
}

fn reshaped(operand: &Operand, layout: &Layout, shape: Shape) -> Operand {
    let layout = View::Reshape(shape).apply(layout).expect("axes of size 1 come and go freely");
    Operand::new(operand.variable, layout)
}
