//! Gathers, scatters and plain copies, for any element type. A run of elements that share an index moves as one.

use poptorch_primitive::{Combine, Fault, Layout, Primitive, Region};
use poptorch_tensor::{DType, Scalar, Shape, bf16, f16};

use crate::call::Call;
use crate::nest::{Level, Nest};
use crate::words::{CHUNK, Line, to_scalar};

/// Calls the generic `$function` with an integer type of `$size` bytes.
macro_rules! by_size {
    ($size:expr, $kernel:ident.$function:ident($($argument:expr),*)) => {
        match $size {
            1 => $kernel.$function::<u8>($($argument),*),
            2 => $kernel.$function::<u16>($($argument),*),
            4 => $kernel.$function::<u32>($($argument),*),
            _ => $kernel.$function::<u64>($($argument),*),
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Copy,
    Gather,
    /// Updates to the first operand.
    Scatter(Combine),
    /// Additions to zeros.
    ScatterAdd,
}

#[derive(Debug)]
pub(crate) struct IndexedKernel {
    work: Work,
    axis: usize,
    order: Shape,
}

impl IndexedKernel {
    pub(crate) fn new(primitive: &Primitive, layouts: &[Layout]) -> Option<Self> {
        let (work, axis) = match primitive {
            Primitive::BitCast(cast) if cast.to != DType::Bool => (Work::Copy, 0),
            Primitive::Map(map) if map.expr.is_identity() => (Work::Copy, 0),
            Primitive::Gather(gather) => (Work::Gather, gather.axis),
            Primitive::GatherElements(gather) => (Work::Gather, gather.axis),
            Primitive::Scatter(scatter) => (Work::Scatter(scatter.combine), scatter.axis),
            Primitive::ScatterAdd(scatter) => (Work::ScatterAdd, scatter.axis),
            _ => return None,
        };
        Some(Self { work, axis, order: layouts.last()?.order() })
    }

    pub(crate) fn run(&self, call: Call) -> Result<(), Fault> {
        let (call, size) = (&call, call.types[0].dtype.size());
        match self.work {
            Work::Copy => by_size!(size, self.fill(call)),
            Work::Gather => by_size!(size, self.gather(call))?,
            Work::Scatter(combine) => {
                by_size!(size, self.fill(call));
                self.scatter(call, 2, combine)?;
            }
            Work::ScatterAdd => {
                by_size!(size, self.fill(call));
                self.scatter(call, 0, Combine::Add)?;
            }
        }
        Ok(())
    }

    /// Gives the output's block the first operand's values, or zeros.
    fn fill<T: Copy + Default>(&self, call: &Call) {
        let (output, zero, copies) = (call.types.len() - 1, T::default(), self.work != Work::ScatterAdd);
        let strides = |axis: usize| [if copies { call.strides(0)[axis] } else { 0 }, call.strides(output)[axis]];
        let mut nest: Nest<2> = self.order.iter().map(|&at| Level::new(call.block[at].len(), strides(at))).collect();
        let from = if copies { call.corner::<T>(0, call.block).cast_const() } else { &raw const zero };
        let (run, to) = (nest.pop(), call.corner::<T>(output, call.block));
        for [read, written] in (0..nest.count()).map(|turn| nest.offsets(turn)) {
            // SAFETY: the nest and the run visit the block, which is the region of both.
            unsafe { update(to.wrapping_offset(written), from.wrapping_offset(read), &run, |_, new| new) };
        }
    }

    fn gather<T: Copy>(&self, call: &Call) -> Result<(), Fault> {
        self.for_each_run(call, call.block, [0, 2], |table: *mut T, listed, run| {
            // SAFETY: the runs lie in the regions of the data and of the output.
            unsafe { update(listed, table, run, |_, new| new) };
        })
    }

    fn scatter(&self, call: &Call, updates: usize, combine: Combine) -> Result<(), Fault> {
        /// Every other type and combination goes by way of scalars.
        macro_rules! each {
            ($($T:ty: $Type:ident $Variant:ident $wide:ty, $narrow:expr;)*) => {
                match call.types[0].dtype {
                    $(DType::$Type => self.combine(call, updates, |old: $T, new: $T| {
                        $narrow(combine.apply(Scalar::$Variant(<$wide>::from(old)), Scalar::$Variant(new.into())))
                    }),)*
                    other => unreachable!("there is no scatter for {other}"),
                }
            };
        }
        match (combine, call.types[0].dtype) {
            (Combine::Replace, dtype) => by_size!(dtype.size(), self.replace(call, updates)),
            (Combine::Add, DType::F32) => self.combine(call, updates, |old: f32, new| old + new),
            _ => each! {
                u8: Bool Int i128, |x: Scalar| u8::from(x.is_true());
                u8: U8 Int i128, |x: Scalar| x.to_i128() as u8;
                i8: I8 Int i128, |x: Scalar| x.to_i128() as i8;
                u16: U16 Int i128, |x: Scalar| x.to_i128() as u16;
                i16: I16 Int i128, |x: Scalar| x.to_i128() as i16;
                u32: U32 Int i128, |x: Scalar| x.to_i128() as u32;
                i32: I32 Int i128, |x: Scalar| x.to_i128() as i32;
                u64: U64 Int i128, |x: Scalar| x.to_i128() as u64;
                i64: I64 Int i128, |x: Scalar| x.to_i128() as i64;
                f16: F16 Float f64, |x: Scalar| f16::from_f64(x.to_f64());
                bf16: BF16 Float f64, |x: Scalar| bf16::from_f64(x.to_f64());
                f32: F32 Float f64, |x: Scalar| x.to_f64() as f32;
                f64: F64 Float f64, Scalar::to_f64;
            },
        }
    }

    fn replace<T: Copy>(&self, call: &Call, updates: usize) -> Result<(), Fault> {
        self.combine(call, updates, |_, new: T| new)
    }

    fn combine<T: Copy>(&self, call: &Call, updates: usize, combine: impl Fn(T, T) -> T) -> Result<(), Fault> {
        let mut region = call.block.clone();
        region[self.axis] = 0..call.types[updates].shape[self.axis];
        self.for_each_run(call, &region, [call.types.len() - 1, updates], |table: *mut T, listed, run| {
            let run = Level { size: run.size, strides: [run.strides[1], run.strides[0]] };
            // SAFETY: the runs lie in the regions of the output and of the updates.
            unsafe { update(table, listed, &run, &combine) };
        })
    }

    /// Visits each run of `region` of the operand `listed`, with the run of the `table` that its index names. Indices
    /// are met in order along the axis.
    #[inline(always)]
    fn for_each_run<T>(
        &self,
        call: &Call,
        region: &Region,
        [table, listed]: [usize; 2],
        visit: impl Fn(*mut T, *mut T, &Level<2>),
    ) -> Result<(), Fault> {
        if region.elements() == 0 {
            return Ok(());
        }
        let (axis, dtype, is_vector) = (self.axis, call.types[1].dtype, call.strides(1).len() < region.len());
        let strides = |at: usize| {
            let of_indices = if is_vector { call.strides(1)[0] * isize::from(at == axis) } else { call.strides(1)[at] };
            [call.strides(table)[at] * isize::from(at != axis), call.strides(listed)[at], of_indices]
        };
        let mut nest: Nest<3> = self.order.iter().map(|&at| Level::new(region[at].len(), strides(at))).collect();
        let is_shared = nest.levels().last().is_some_and(|level| level.strides[2] == 0);
        let run = if is_shared { nest.pop() } else { Level::new(1, []) };
        let (run, along) = (Level::new(run.size, run.strides), nest.pop());

        let starts = region.iter().enumerate().map(|(at, range)| if at == axis { 0 } else { range.start });
        let (size, pitch) = (call.types[table].shape[axis], call.strides(table)[axis]);
        let (table, listed) = (call.address::<T>(table, starts), call.corner::<T>(listed, region));
        let indices = call.corner(1, if is_vector { &region[axis..=axis] } else { region });
        let (indices, mut words) = (Line::new(indices, dtype, along.strides[2]), [0; CHUNK]);
        for offsets in (0..nest.count()).map(|turn| nest.offsets(turn)) {
            for first in (0..along.size).step_by(CHUNK) {
                let words = &mut words[..CHUNK.min(along.size - first)];
                // SAFETY: the loops visit the indices' region.
                unsafe { indices.moved(offsets[2]).skip(first).load(words) };
                for (at, &index) in (first as isize..).zip(&*words) {
                    let position = if index < 0 && dtype != DType::U64 { index + size as i64 } else { index };
                    if position as u64 >= size as u64 {
                        return Err(Fault::Index { index: to_scalar(dtype, index).to_i128(), size });
                    }
                    if self.work == Work::ScatterAdd && !call.block[axis].contains(&(position as usize)) {
                        continue;
                    }
                    let row = table.wrapping_offset(offsets[0] + at * along.strides[0] + position as isize * pitch);
                    visit(row, listed.wrapping_offset(offsets[1] + at * along.strides[1]), &run);
                }
            }
        }
        Ok(())
    }
}

/// Combines each element of a run `to` with that of a run `from`, whose stride comes first.
///
/// # Safety
/// Both runs are valid, and they overlap only if they are the same.
#[inline(always)]
unsafe fn update<T: Copy>(to: *mut T, from: *const T, run: &Level<2>, combine: impl Fn(T, T) -> T) {
    // SAFETY: promised by the caller. Loops of their own for neighbouring elements let the compiler vectorise them.
    unsafe {
        let one = |to: *mut T, new: T| *to = combine(*to, new);
        match run.strides {
            _ if run.size == 1 => one(to, *from),
            [1, 1] => (0..run.size).for_each(|at| one(to.add(at), *from.add(at))),
            [0, 1] => (0..run.size).for_each(|at| one(to.add(at), *from)),
            [read, written] => {
                (0..run.size as isize).for_each(|at| one(to.offset(at * written), *from.offset(at * read)))
            }
        }
    }
}
