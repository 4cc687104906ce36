//! A product's right factor, laid out once in the order in which tiles read it.

use std::ops::Range;

use poptorch_primitive::{Computation, Layout, Primitive, Product};
use smallvec::SmallVec;

use crate::gemm::{Packed, parts};
use crate::nest::{Level, Nest};
use crate::simd::{Simd, memory, with_simd};
use crate::{Cpu, half};

/// Fewer values are as fast to pack again.
const LEAST_VALUES: usize = 1024;

/// How a kernel wants its second operand, if that stays the same from run to run. Equal packings give equal bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    offset: isize,
    /// The count and the stride of the columns, and of each loop of the depth from the outermost in.
    columns: (usize, isize),
    depth: SmallVec<[(usize, isize); 4]>,
    /// Whether two steps share a word, as `bf16`.
    in_pairs: bool,
    cpu: Cpu,
}

impl Packing {
    /// For a matmul of two matrices or an ungrouped convolution, whose right factor has this `layout`.
    pub(crate) fn new(computation: &Computation, layout: &Layout, in_pairs: bool, cpu: &Cpu) -> Option<Self> {
        let Primitive::Contraction(contraction) = computation.primitive() else { return None };
        let mut axes: SmallVec<[_; 4]> = layout.shape().iter().copied().zip(layout.strides().iter().copied()).collect();
        let columns = match &contraction.product {
            Product::Matmul if axes.len() == 2 => axes.remove(1),
            Product::Conv(conv) if conv.groups == 1 => axes.remove(0),
            _ => return None,
        };
        axes.rotate_left(usize::from(in_pairs));
        let is_worth_it = layout.shape().elements() >= LEAST_VALUES && layout.is_injective();
        is_worth_it.then(|| Self { offset: layout.offset(), columns, depth: axes, in_pairs, cpu: *cpu })
    }

    /// The size of the packed form.
    pub fn bytes(&self) -> usize {
        self.pitch(self.columns.0) * self.spaced_steps() * size_of::<f32>()
    }

    /// Writes the packed form.
    ///
    /// # Safety
    /// `operand` is as [`Kernel::run`](crate::Kernel::run) takes it, and all of it is valid to read. `to` is aligned to
    /// 64 bytes, and holds [`bytes`](Self::bytes) zeros.
    pub unsafe fn fill(&self, operand: *const u8, to: *mut u8) {
        let from = operand.cast::<f32>().wrapping_offset(self.offset);
        // SAFETY: promised by the caller.
        unsafe {
            match self.in_pairs {
                true => self.fill_pairs(from, to.cast()),
                false => with_simd!(&self.cpu, |simd| self.fill_with(simd, from, to.cast())),
            }
        }
    }

    unsafe fn fill_pairs(&self, from: *const f32, to: *mut u16) {
        let (depth, tile, stride) = (self.steps(), self.cpu.tile().1, self.columns.1);
        for panel in parts(0..self.columns.0, tile) {
            for step in 0..depth.count() {
                let from = from.wrapping_offset(panel.start as isize * stride + depth.offsets(step)[0]);
                let to = to.wrapping_add(
                    2 * (panel.start * self.spaced_steps() + step / 2 * self.pitch(panel.len())) + step % 2,
                );
                for column in 0..panel.len() {
                    // SAFETY: promised to `fill`.
                    unsafe { *to.add(2 * column) = half::to_normal_bf16(*from.offset(column as isize * stride)) };
                }
            }
        }
    }

    fn steps(&self) -> Nest<1> {
        self.depth.iter().map(|&(size, stride)| Level::new(size, [stride])).collect()
    }

    unsafe fn fill_with<S: Simd>(&self, simd: S, from: *const f32, to: *mut f32) {
        let mut depth = self.steps();
        let (run, tile, stride) = (depth.pop(), self.cpu.tile().1, self.columns.1);
        for panel in parts(0..self.columns.0, tile) {
            let (width, pitch) = (panel.len(), self.pitch(panel.len()));
            for turn in 0..depth.count() {
                let from = from.wrapping_offset(panel.start as isize * stride + depth.offsets(turn)[0]);
                let to = to.wrapping_add(panel.start * self.spaced_steps() + turn * run.size * pitch);
                simd.compile(
                    #[inline(always)]
                    // SAFETY: promised to `fill`.
                    move || unsafe {
                        if run.strides == [1] {
                            return memory::transpose(simd, (from, stride), (run.size, width), (to, pitch));
                        }
                        for step in 0..run.size {
                            let from = from.wrapping_offset(step as isize * run.strides[0]);
                            memory::gather(simd, from, stride, width, to.add(step * pitch));
                        }
                    },
                );
            }
        }
    }

    /// The packed form at `start`, from a step of the depth on, if the `columns` are whole panels.
    pub(crate) fn from(&self, start: *const u8, columns: &Range<usize>, step: usize) -> Option<Packed> {
        let (tile, steps) = (self.cpu.tile().1, self.spaced_steps());
        let are_whole =
            columns.start.is_multiple_of(tile) && (columns.end.is_multiple_of(tile) || columns.end == self.columns.0);
        let start = start.cast::<f32>().wrapping_add(columns.start * steps);
        are_whole.then_some(Packed { start, panel_step: tile * steps, first_step: step })
    }

    /// So many `columns`, padded to whole vectors.
    fn pitch(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.cpu.instruction_set().lanes())
    }

    /// An odd number of steps, so that panels start in different sets of the cache.
    fn spaced_steps(&self) -> usize {
        let steps: usize = self.depth.iter().map(|&(size, _)| size).product();
        steps.div_ceil(1 + usize::from(self.in_pairs)) | 1
    }
}
