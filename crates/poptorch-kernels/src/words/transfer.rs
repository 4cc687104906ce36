//! Between an operand's memory and words.

use poptorch_tensor::{DType, bf16, f16};

/// An integer or a boolean, extended by its sign if it has one, or the bits of an `f64`.
pub(crate) type Word = i64;

#[inline(always)]
pub(super) fn float(word: Word) -> f64 {
    f64::from_bits(word as u64)
}

#[inline(always)]
pub(super) fn word(float: f64) -> Word {
    float.to_bits() as Word
}

/// Evenly spaced elements of any type.
#[derive(Clone, Copy)]
pub(crate) struct Line {
    start: *mut u8,
    dtype: DType,
    stride: isize,
}

impl Line {
    #[inline(always)]
    pub(crate) fn new(start: *mut u8, dtype: DType, stride: isize) -> Self {
        Self { start, dtype, stride }
    }

    /// The line that starts so many elements further on in memory.
    #[inline(always)]
    pub(crate) fn moved(self, elements: isize) -> Self {
        Self { start: self.start.wrapping_offset(elements * self.dtype.size() as isize), ..self }
    }

    /// The line from the same start with another `stride`.
    #[inline(always)]
    pub(crate) fn turned(self, stride: isize) -> Self {
        Self { stride, ..self }
    }

    /// The line without its first `count` elements.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        self.moved(count as isize * self.stride)
    }

    /// # Safety
    /// An element for each word is valid to read.
    #[inline]
    pub(crate) unsafe fn load(self, words: &mut [Word]) {
        // SAFETY: promised by the caller.
        unsafe {
            match self.dtype {
                DType::Bool => self.widen(words, |x: u8| (x != 0).into()),
                DType::U8 => self.widen::<u8>(words, Word::from),
                DType::I8 => self.widen::<i8>(words, Word::from),
                DType::U16 => self.widen::<u16>(words, Word::from),
                DType::I16 => self.widen::<i16>(words, Word::from),
                DType::U32 => self.widen::<u32>(words, Word::from),
                DType::I32 => self.widen::<i32>(words, Word::from),
                DType::F16 => self.widen(words, |x: f16| word(x.into())),
                DType::BF16 => self.widen(words, |x: bf16| word(x.into())),
                DType::F32 => self.widen(words, |x: f32| word(x.into())),
                DType::U64 | DType::I64 | DType::F64 => self.widen(words, |x: Word| x),
                other => unreachable!("no word holds {other}"),
            }
        }
    }

    /// Rounds floats and wraps integers as it stores them.
    ///
    /// # Safety
    /// An element for each word is valid to write.
    #[inline]
    pub(crate) unsafe fn store(self, words: &[Word]) {
        // SAFETY: promised by the caller.
        unsafe {
            match (self.dtype, self.dtype.size()) {
                (DType::Bool, _) => self.narrow(words, |x| u8::from(x != 0)),
                (DType::F16, _) => self.narrow(words, |x| f16::from_f64(float(x))),
                (DType::BF16, _) => self.narrow(words, |x| bf16::from_f64(float(x))),
                (DType::F32, _) => self.narrow(words, |x| float(x) as f32),
                (_, 1) => self.narrow(words, |x| x as u8),
                (_, 2) => self.narrow(words, |x| x as u16),
                (_, 4) => self.narrow(words, |x| x as u32),
                _ => self.narrow(words, |x| x),
            }
        }
    }

    /// A loop of its own for neighbouring elements lets the compiler vectorise it.
    #[inline(always)]
    unsafe fn widen<T: Copy>(self, words: &mut [Word], convert: impl Fn(T) -> Word) {
        let from = self.start.cast::<T>();
        // SAFETY: promised to `load`.
        unsafe {
            match self.stride {
                0 if !words.is_empty() => words.fill(convert(*from)),
                1 => words.iter_mut().enumerate().for_each(|(at, word)| *word = convert(*from.add(at))),
                stride => (0..).zip(words).for_each(|(at, word)| *word = convert(*from.offset(at * stride))),
            }
        }
    }

    #[inline(always)]
    unsafe fn narrow<T>(self, words: &[Word], convert: impl Fn(Word) -> T) {
        let to = self.start.cast::<T>();
        // SAFETY: promised to `store`.
        unsafe {
            match self.stride {
                1 => words.iter().enumerate().for_each(|(at, &word)| to.add(at).write(convert(word))),
                stride => (0..).zip(words).for_each(|(at, &word)| to.offset(at * stride).write(convert(word))),
            }
        }
    }
}
