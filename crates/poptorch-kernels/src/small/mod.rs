//! Maps, sums and matrix products of a few hundred elements.
//!
//! At this size, working out loops and strides costs more than the arithmetic, so all of that is done once, here. The
//! elements are dealt into vectors such that each operand's share of a vector is one load and one permutation.

mod plan;

use poptorch_primitive::{Computation, Expr, Layout, Primitive, Product, Reduction};
use poptorch_tensor::DType;

use crate::call::Call;
use crate::lanes::{CHUNK, Machine, Routine, Slots};
use crate::simd::{MAX_LANES, Simd, memory};
use crate::{Cpu, Scratch};
use plan::{Plan, Window};

/// Beyond this many vector multiply-adds, tiles are faster.
const MAX_STEPS: usize = 512;
/// A sum takes its values in one at a time.
const MAX_REDUCED: usize = 64;

#[derive(Debug)]
pub(crate) struct SmallKernel {
    routine: Routine,
    plan: Plan,
    factors: Option<Factors>,
    /// For a sum, the position in the output that each value goes to.
    totals: Option<Vec<isize>>,
}

#[derive(Debug)]
struct Factors {
    depth: usize,
    /// How far each moves with one step of the depth.
    strides: [isize; 2],
    /// The right factor's columns and the distance between them, if it is first transposed into scratch.
    transposed: Option<(usize, isize)>,
}

impl SmallKernel {
    /// A kernel for the whole of `computation` as one block, if it is small enough.
    pub(crate) fn new(computation: &Computation, layouts: &[Layout], cpu: &Cpu) -> Option<Self> {
        let (lanes, inputs) = (cpu.instruction_set().lanes(), computation.inputs().len());
        let sizes = computation.space().iter().map(|axis| axis.size);
        let positions = sizes.fold(1, usize::saturating_mul);
        if !(1..=MAX_STEPS * lanes).contains(&positions)
            || computation.outputs().iter().any(|ty| ty.dtype != DType::F32)
        {
            return None;
        }
        let new = |expr: &Expr, plan| Some(Self { routine: Routine::new(expr)?, plan, factors: None, totals: None });
        match computation.primitive() {
            Primitive::Map(map) if positions <= CHUNK => {
                let indices = plan::indices(&map.shape, &layouts.last()?.order());
                new(&map.expr, Plan::new(&plan::positions(&indices, layouts), inputs, lanes)?)
            }
            Primitive::Reduce(reduce) if positions <= MAX_REDUCED && matches!(reduce.reduction, Reduction::Sum) => {
                let mut indices = plan::indices(layouts[0].shape(), &layouts[0].order());
                let plan = Plan::new(&plan::positions(&indices, &layouts[..inputs]), inputs, lanes)?;
                indices.iter_mut().for_each(|index| reduce.axes.iter().for_each(|&axis| index[axis] = 0));
                let targets = plan::positions(&indices, &layouts[inputs..]).pop()?;
                Some(Self { totals: Some(targets), ..new(&reduce.expr, plan)? })
            }
            Primitive::Contraction(product)
                if product.product == Product::Matmul
                    && product.partials.is_none()
                    && computation.inputs()[0].dtype == DType::F32 =>
            {
                let (factors, plan) = Factors::plan(layouts, inputs, lanes)?;
                Some(Self { factors: Some(factors), ..new(&product.epilogue, plan)? })
            }
            _ => None,
        }
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        Machine::scratch_bytes(&self.routine)
            + Scratch::bytes_of::<f32>(self.factors.as_ref().map_or(0, Factors::staged_values))
    }

    pub(crate) fn run<S: Simd>(&self, simd: S, call: &Call) {
        simd.compile(
            #[inline(always)]
            // SAFETY: the block is the whole computation, and the plan's windows lie in the operands' extents.
            || unsafe {
                let mut scratch = call.scratch;
                let mut slots = Slots::new::<S>(&self.routine, &mut scratch);
                for (argument, slot) in slots.arguments() {
                    match &self.factors {
                        Some(factors) if argument == 0 => factors.multiply(simd, &self.plan, call, slot, scratch),
                        // Two factors stand where the routine has one argument, their product.
                        Some(_) => self.load(simd, call, argument + 1, slot),
                        None => self.load(simd, call, argument, slot),
                    }
                }
                slots.compute(simd, self.plan.vectors());
                let inputs = call.pointers.len() - slots.results().len();
                for (output, values) in (inputs..).zip(slots.results()) {
                    let to = call.pointers[output].cast::<f32>();
                    if let Some(targets) = &self.totals {
                        targets.iter().for_each(|&target| *to.wrapping_offset(target) = 0.0);
                        let lanes = self
                            .plan
                            .counts
                            .iter()
                            .enumerate()
                            .flat_map(|(vector, &count)| (0..count).map(move |lane| vector * values.step + lane));
                        lanes
                            .zip(targets)
                            .for_each(|(lane, &target)| *to.wrapping_offset(target) += *values.start.add(lane));
                        continue;
                    }
                    for (vector, window) in self.plan.windows(output).iter().enumerate() {
                        let value = simd.load(values.start.add(vector * values.step));
                        memory::store(simd, to.wrapping_offset(window.start), 1, window.length, value);
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, call: &Call, operand: usize, slot: *mut f32) {
        let (dtype, from) = (call.types[operand].dtype, call.pointers[operand]);
        for (vector, window) in self.plan.windows(operand).iter().enumerate() {
            // SAFETY: as in `run`.
            unsafe {
                let value = if dtype == DType::F32 {
                    window.load(simd, from.cast())
                } else {
                    simd.permute(simd.load(converted(dtype, from, window).as_ptr()), &window.lanes)
                };
                simd.store(slot.add(vector * S::LANES), value);
            }
        }
    }
}

/// # Safety
/// The window is valid to read.
#[inline(never)]
unsafe fn converted(dtype: DType, from: *const u8, window: &Window) -> [f32; MAX_LANES] {
    let (mut values, size) = ([0.0; MAX_LANES], dtype.size());
    // SAFETY: promised by the caller.
    let bytes =
        unsafe { std::slice::from_raw_parts(from.wrapping_offset(window.start * size as isize), window.length * size) };
    for (value, element) in values.iter_mut().zip(bytes.chunks(size)) {
        *value = DType::F32.cast(dtype.read(element)).to_f64() as f32;
    }
    values
}

impl Factors {
    fn plan(layouts: &[Layout], inputs: usize, lanes: usize) -> Option<(Self, Plan)> {
        let (&[rows, depth], &[_, columns]) = (&layouts[0].shape()[..], &layouts[1].shape()[..]) else { return None };
        let is_transposed =
            layouts[1].strides()[0] == 1 && layouts[1].strides()[1].abs() > 1 && columns > 1 && depth > 1;
        let staged = Layout::row_major(&[depth, columns.next_multiple_of(MAX_LANES)]);
        let right = if is_transposed { &staged } else { &layouts[1] };
        if rows * columns > CHUNK {
            return None;
        }
        let indices = plan::indices(&[rows, columns], &layouts.last()?.order());
        let of_left = indices.iter().map(|index| layouts[0].position(&[index[0], 0])).collect();
        let of_right = indices.iter().map(|index| right.position(&[0, index[1]])).collect();
        let plan =
            Plan::new(&[vec![of_left, of_right], plan::positions(&indices, &layouts[2..])].concat(), inputs, lanes)?;
        let transposed = is_transposed.then_some((columns, layouts[1].strides()[1]));
        let factors = Self { depth, strides: [layouts[0].strides()[1], right.strides()[0]], transposed };
        (plan.vectors() * depth <= MAX_STEPS).then_some((factors, plan))
    }

    fn staged_values(&self) -> usize {
        self.transposed.map_or(0, |_| self.depth * self.strides[1] as usize)
    }

    /// Sums in the order of the depth, so that the bits are those of the tiled product.
    #[inline(always)]
    unsafe fn multiply<S: Simd>(&self, simd: S, plan: &Plan, call: &Call, sums: *mut f32, mut scratch: Scratch) {
        let (left, mut right) = (call.pointers[0].cast::<f32>(), call.pointers[1].cast::<f32>());
        // SAFETY: as in `SmallKernel::run`; the staged factor is padded to whole vectors.
        unsafe {
            if let Some((columns, stride)) = self.transposed {
                let from = right.wrapping_offset(call.layouts[1].offset());
                right = scratch.take(self.staged_values());
                memory::transpose(simd, (from, stride), (self.depth, columns), (right, self.strides[1] as usize));
            }
            for (vector, (of_left, of_right)) in plan.windows(0).iter().zip(plan.windows(1)).enumerate() {
                let mut sum = simd.splat(0.0);
                for step in 0..self.depth as isize {
                    let a = of_left.load(simd, left.wrapping_offset(step * self.strides[0]));
                    sum = simd.mul_add(a, of_right.load(simd, right.wrapping_offset(step * self.strides[1])), sum);
                }
                simd.store(sums.add(vector * S::LANES), sum);
            }
        }
    }
}
