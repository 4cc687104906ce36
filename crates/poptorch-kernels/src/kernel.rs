use poptorch_primitive::{Computation, Fault, Layout, Region};
use poptorch_tensor::{DType, Shape, Tensor, TensorError, TensorType};

use crate::call::Call;
use crate::code::Code;
use crate::plain::RawElements;
use crate::simd::with_simd;
use crate::small::SmallKernel;
use crate::{Cpu, InstructionSet, Packing, Scratch};

/// Why a kernel cannot be made or run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum KernelError {
    #[error("this processor lacks the instruction set `{wanted}`; choose `{fastest}`, or leave the choice open")]
    Unavailable { wanted: InstructionSet, fastest: InstructionSet },
    #[error("the computation has {expected} operands but {found} were given")]
    OperandCount { expected: usize, found: usize },
    #[error("operand {operand} {problem}")]
    Operand { operand: usize, problem: &'static str },
    #[error("the block must lie in the iteration space, be no larger than announced, and cut no whole axis")]
    Block,
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

/// A computation on operands of known layouts, bound to code for this processor.
#[derive(Debug)]
pub struct Kernel {
    computation: Computation,
    layouts: Vec<Layout>,
    largest_block: Shape,
    cpu: Cpu,
    code: Option<Code>,
    /// Runs in place of `code` when the block is the whole computation.
    small: Option<SmallKernel>,
    scratch_bytes: usize,
    packing: Option<Packing>,
}

impl Kernel {
    /// Prepares to run blocks of at most the shape `largest_block`. `layouts` are the inputs', then the outputs'.
    pub fn new(
        computation: &Computation,
        layouts: &[Layout],
        largest_block: &[usize],
        cpu: &Cpu,
    ) -> Result<Self, KernelError> {
        check_count(computation.operands().len(), layouts.len())?;
        if let Some(operand) = layouts.iter().zip(computation.operands()).position(|(of, ty)| *of.shape() != ty.shape) {
            return Err(KernelError::Operand { operand, problem: "has a layout of another shape" });
        }
        if largest_block.len() != computation.space().len() {
            return Err(KernelError::Block);
        }
        let code = Code::choose(computation, layouts, largest_block, cpu);
        let is_whole = code.is_some() && computation.whole().shape()[..] == *largest_block;
        let small = is_whole.then(|| SmallKernel::new(computation, layouts, cpu)).flatten();
        let scratch_bytes = code.as_ref().map_or(0, |code| code.scratch_bytes(computation, largest_block));
        let scratch_bytes = scratch_bytes.max(small.as_ref().map_or(0, SmallKernel::scratch_bytes));
        let gemm = code.as_ref().filter(|_| small.is_none()).and_then(Code::gains_by_packing);
        let packing = gemm.and_then(|gemm| Packing::new(computation, &layouts[1], gemm.is_in_pairs(), cpu));
        let (computation, layouts, largest_block) = (computation.clone(), layouts.to_vec(), largest_block.into());
        Ok(Self { computation, layouts, largest_block, cpu: *cpu, code, small, scratch_bytes, packing })
    }

    /// Whether it runs vectorised code, and not the primitive's plain loops.
    pub fn is_tuned(&self) -> bool {
        self.code.is_some()
    }

    /// The working memory that one block needs.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// The form of its second operand with which [`run_packed`](Self::run_packed) is faster, if there is one.
    pub fn packing(&self) -> Option<&Packing> {
        self.packing.as_ref()
    }

    /// Runs one block, allocating nothing. Element `index` of an operand lies `layout.position(index)` elements from
    /// its pointer, which need not itself point into a buffer.
    ///
    /// # Safety
    /// - The computation admits `block`, which is no larger than announced, and there is a pointer for each operand.
    /// - The block's [region](Computation::region) of each input is valid to read, and of each output to write.
    ///   Elements are aligned, and no other thread writes those regions, or reads the outputs'.
    ///   If the block is the whole computation, the same holds of any gaps between an input's elements.
    /// - An output overlaps no other operand, except an input that is [read element by
    ///   element](Computation::is_elementwise_in) from the very same places.
    /// - `scratch` is aligned to 64 bytes, and this call alone uses its [`scratch_bytes`](Self::scratch_bytes), which
    ///   are initialised and may hold anything.
    pub unsafe fn run(&self, block: &Region, operands: &[*mut u8], scratch: *mut u8) -> Result<(), Fault> {
        // SAFETY: promised by the caller.
        unsafe { self.run_packed(block, operands, scratch, None) }
    }

    /// As [`run`](Self::run), with the same bits.
    ///
    /// # Safety
    /// As for that. Whatever is `packed` was [filled](Packing::fill) by this kernel's packing, and is valid to read.
    pub unsafe fn run_packed(
        &self,
        block: &Region,
        operands: &[*mut u8],
        scratch: *mut u8,
        packed: Option<*const u8>,
    ) -> Result<(), Fault> {
        let (types, scratch) = (self.computation.operands(), Scratch::new(scratch, self.scratch_bytes));
        let call = Call {
            block,
            types,
            layouts: &self.layouts,
            pointers: operands,
            scratch,
            packed: self.packing.as_ref().zip(packed),
        };
        if let Some(small) = &self.small
            && block.iter().zip(self.largest_block.iter()).all(|(range, &size)| range.len() == size)
        {
            with_simd!(&self.cpu, |simd| small.run(simd, &call));
            return Ok(());
        }
        match &self.code {
            Some(code) => with_simd!(&self.cpu, |simd| code.run(simd, call)),
            None => self.computation.evaluate_block(block, &mut RawElements::new(&call)),
        }
    }

    /// Checks and runs one block. Each tensor serves as the flat buffer that its operand's layout describes, and need
    /// hold no more than the block's region.
    pub fn run_on(&self, block: &Region, inputs: &[Tensor], outputs: &mut [Tensor]) -> Result<(), KernelError> {
        check_count(self.computation.inputs().len(), inputs.len())?;
        check_count(self.computation.outputs().len(), outputs.len())?;
        let fits = block.iter().zip(self.largest_block.iter()).all(|(range, &largest)| range.len() <= largest);
        if !fits || !self.computation.admits(block) {
            return Err(KernelError::Block);
        }
        for (operand, buffer) in inputs.iter().chain(&*outputs).enumerate() {
            let used = self.layouts[operand].restrict(&self.computation.region(operand, block));
            let check = |holds: bool, problem| holds.then_some(()).ok_or(KernelError::Operand { operand, problem });
            check(buffer.dtype() == self.computation.operands()[operand].dtype, "has the wrong element type")?;
            let is_inside = used.extent().start >= 0 && used.extent().end as usize <= buffer.shape().elements();
            check(is_inside, "reaches outside its buffer")?;
            check(operand < inputs.len() || used.is_injective(), "puts two elements in one place")?;
        }
        let mut scratch = Tensor::zeros(TensorType::new(DType::U8, [self.scratch_bytes()]))?;
        // All ones are NaN, so a kernel that relied on what scratch holds would show it.
        scratch.bytes_mut().fill(0xff);
        let read = inputs.iter().map(|input| input.bytes().as_ptr().cast_mut());
        let pointers: Vec<_> = read.chain(outputs.iter_mut().map(|output| output.bytes_mut().as_mut_ptr())).collect();
        // SAFETY: the block and the regions were checked above. Tensors are aligned to 64 bytes, and `bytes_mut` gave
        // each output a buffer of its own.
        Ok(unsafe { self.run(block, &pointers, scratch.bytes_mut().as_mut_ptr()) }?)
    }
}

fn check_count(expected: usize, found: usize) -> Result<(), KernelError> {
    if expected == found { Ok(()) } else { Err(KernelError::OperandCount { expected, found }) }
}
