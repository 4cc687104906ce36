//! One floating-point mode for every thread of a step.
//!
//! Subnormals, which decaying optimizer state is full of, cost up to a hundred cycles each, so they count as zero. If
//! threads differed in that, or in how they round, a result would depend on which of them ran a block.

use std::marker::PhantomData;

/// Runs `work` in the floating-point mode of a step, so that kernels give the bits that they give in the engine.
pub fn in_step_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let _mode = FloatMode::enter();
    work()
}

/// Keeps this thread rounding to nearest and flushing subnormals, until it is dropped.
pub(crate) struct FloatMode {
    previous: control::Word,
    this_thread: PhantomData<*const ()>,
}

impl FloatMode {
    pub(crate) fn enter() -> Self {
        let previous = control::read();
        control::write(control::STEP);
        Self { previous, this_thread: PhantomData }
    }

    /// Runs `work` in the mode that the thread had before.
    pub(crate) fn outside<T>(&self, work: impl FnOnce() -> T) -> T {
        control::write(self.previous);
        let result = work();
        control::write(control::STEP);
        result
    }
}

impl Drop for FloatMode {
    fn drop(&mut self) {
        control::write(self.previous);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u32;

    /// MXCSR with flush-to-zero, every exception masked, and denormals-are-zero.
    pub(super) const STEP: Word = 0x8000 | 0x1f80 | 0x0040;

    pub(super) fn read() -> Word {
        let mut word = 0;
        // SAFETY: it stores four bytes into `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    pub(super) fn write(word: Word) {
        // SAFETY: `word` is `STEP` or was read from the register, so no reserved bit is set. No kernel's addressing
        // depends on how floats round.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u64;

    /// FPCR with flush-to-zero, which covers operands and results.
    pub(super) const STEP: Word = 1 << 24;

    pub(super) fn read() -> Word {
        let word;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    pub(super) fn write(word: Word) {
        // SAFETY: `word` is `STEP` or was read from the register, so no reserved bit is set. No kernel's addressing
        // depends on how floats round.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}

/// Elsewhere every thread keeps the default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) type Word = u8;

    pub(super) const STEP: Word = 0;

    pub(super) fn read() -> Word {
        STEP
    }

    pub(super) fn write(_: Word) {}
}
