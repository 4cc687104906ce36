use std::array::from_fn;

use super::{MAX_LANES, Simd};

/// Arrays of `N` lanes, for the compiler to vectorise.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const N: usize>;

impl<const N: usize> Portable<N> {
    /// The wider vectors are only for tests. Inlining their operations would take most of the time of a build.
    #[inline(always)]
    fn operation<R>(self, work: impl FnOnce() -> R) -> R {
        if N <= 4 { work() } else { self.compile(work) }
    }
}

macro_rules! lanewise {
    ($($name:ident($($arg:ident),*) -> $Output:ident = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: [f32; N]),*) -> Self::$Output {
            self.operation(#[inline(always)] || {
                let mut result = [Default::default(); N];
                for (lane, result) in result.iter_mut().enumerate() {
                    $(let $arg = $arg[lane];)*
                    *result = $value;
                }
                result
            })
        }
    )*};
}

impl<const N: usize> Simd for Portable<N> {
    type Vector = [f32; N];
    type Mask = [bool; N];
    const LANES: usize = N;

    #[inline(never)]
    fn compile<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> [f32; N] {
        // SAFETY: promised by the caller.
        unsafe { from.cast::<[f32; N]>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: [f32; N]) {
        // SAFETY: promised by the caller.
        unsafe { to.cast::<[f32; N]>().write(value) }
    }

    #[inline]
    unsafe fn load_first(self, from: *const f32, count: usize) -> [f32; N] {
        // SAFETY: promised by the caller.
        self.operation(|| from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 }))
    }

    #[inline]
    unsafe fn store_first(self, to: *mut f32, count: usize, value: [f32; N]) {
        // SAFETY: promised by the caller.
        unsafe { to.copy_from_nonoverlapping(value.as_ptr(), count) }
    }

    lanewise! {
        add(a, b) -> Vector = a + b;
        sub(a, b) -> Vector = a - b;
        mul(a, b) -> Vector = a * b;
        div(a, b) -> Vector = a / b;
        // Where the instruction may be missing, a fused one is a slow library call.
        mul_add(a, b, c) -> Vector = if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c };
        neg_mul_add(a, b, c) -> Vector = if cfg!(target_arch = "aarch64") { (-a).mul_add(b, c) } else { c - a * b };
        sqrt(x) -> Vector = x.sqrt();
        abs(x) -> Vector = x.abs();
        floor(x) -> Vector = x.floor();
        low_bits_as_exponent(x) -> Vector = f32::from_bits(x.to_bits() << 23);
        at_least(x, limit) -> Vector = if limit > x { limit } else { x };
        at_most(x, limit) -> Vector = if limit < x { limit } else { x };
        less(a, b) -> Mask = a < b;
        less_equal(a, b) -> Mask = a <= b;
        equal(a, b) -> Mask = a == b;
    }

    #[inline(always)]
    fn select(self, mask: [bool; N], a: [f32; N], b: [f32; N]) -> [f32; N] {
        self.operation(|| from_fn(|lane| if mask[lane] { a[lane] } else { b[lane] }))
    }

    #[inline(always)]
    fn zero_where(self, mask: [bool; N], x: [f32; N]) -> [f32; N] {
        self.select(mask, [0.0; N], x)
    }

    #[inline(always)]
    fn permute(self, x: [f32; N], lanes: &[u32; MAX_LANES]) -> [f32; N] {
        self.operation(|| from_fn(|lane| x[lanes[lane] as usize % N]))
    }

    #[inline]
    fn transpose(self, square: &mut [[f32; N]; MAX_LANES]) {
        self.operation(|| {
            let rows: [[f32; N]; N] = from_fn(|row| square[row]);
            (0..N).for_each(|column| square[column] = from_fn(|row| rows[row][column]));
        });
    }
}
