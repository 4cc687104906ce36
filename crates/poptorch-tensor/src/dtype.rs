use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::{Scalar, TensorError};

/// A Rust type that a tensor can be borrowed as. Booleans are stored as bytes; see [`crate::Tensor::from_bools`].
pub trait Element: bytemuck::Pod + sealed::Sealed {
    /// The element type of tensors that hold `Self`.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! element_types {
    (integers: $($int:ident $Int:ident),*; floats: $($float:ident $Float:ident $narrow:expr),*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            /// One byte, 0 or 1.
            Bool,
            $(#[doc = concat!("The integer `", stringify!($int), "`.")] $Int,)*
            $(#[doc = concat!("The float `", stringify!($float), "`.")] $Float,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[Self::Bool, $(Self::$Int,)* $(Self::$Float),*];

            /// The name used in messages and text forms, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self {
                    Self::Bool => "bool",
                    $(Self::$Int => stringify!($int),)*
                    $(Self::$Float => stringify!($float),)*
                }
            }

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self {
                    Self::Bool => 1,
                    $(Self::$Int => size_of::<$int>(),)*
                    $(Self::$Float => size_of::<$float>(),)*
                }
            }

            /// Whether this is a floating-point type.
            pub const fn is_float(self) -> bool {
                matches!(self, $(Self::$Float)|*)
            }

            /// Whether this is one of the 16-bit floating-point types.
            pub const fn is_half(self) -> bool {
                matches!(self, Self::F16 | Self::BF16)
            }

            /// Whether this is a signed or unsigned integer type.
            pub const fn is_integer(self) -> bool {
                matches!(self, $(Self::$Int)|*)
            }

            /// The least and the greatest value, which for floats are the infinities.
            pub fn range(self) -> (Scalar, Scalar) {
                match self {
                    Self::Bool => (false.into(), true.into()),
                    $(Self::$Int => (Scalar::Int($int::MIN.into()), Scalar::Int($int::MAX.into())),)*
                    $(Self::$Float)|* => (f64::NEG_INFINITY.into(), f64::INFINITY.into()),
                }
            }

            /// Decodes one element.
            ///
            /// # Panics
            /// If `bytes` is not [`size`](Self::size) long.
            #[inline]
            pub fn read(self, bytes: &[u8]) -> Scalar {
                match self {
                    Self::Bool => (bytes[0] != 0).into(),
                    $(Self::$Int => Scalar::Int(bytemuck::pod_read_unaligned::<$int>(bytes).into()),)*
                    $(Self::$Float => Scalar::Float(bytemuck::pod_read_unaligned::<$float>(bytes).into()),)*
                }
            }

            /// Encodes `value`, converted as by [`cast`](Self::cast).
            ///
            /// # Panics
            /// If `bytes` is not [`size`](Self::size) long.
            #[inline]
            pub fn write(self, value: Scalar, bytes: &mut [u8]) {
                match self {
                    Self::Bool => bytes[0] = value.is_true().into(),
                    $(Self::$Int => bytes.copy_from_slice(&(value.to_i128() as $int).to_ne_bytes()),)*
                    $(Self::$Float => bytes.copy_from_slice(&$narrow(value.to_f64()).to_ne_bytes()),)*
                }
            }

            /// `value` as this type holds it: floats round to nearest, integers lose their fraction and then wrap.
            #[inline]
            pub fn cast(self, value: Scalar) -> Scalar {
                match self {
                    Self::Bool => value.is_true().into(),
                    $(Self::$Int => Scalar::Int((value.to_i128() as $int).into()),)*
                    $(Self::$Float => Scalar::Float($narrow(value.to_f64()).into()),)*
                }
            }
        }

        $(impl sealed::Sealed for $int {} impl Element for $int { const DTYPE: DType = DType::$Int; })*
        $(impl sealed::Sealed for $float {} impl Element for $float { const DTYPE: DType = DType::$Float; })*
    };
}

element_types! {
    integers: u8 U8, i8 I8, u16 U16, i16 I16, u32 U32, i32 I32, u64 U64, i64 I64;
    floats: f16 F16 f16::from_f64, bf16 BF16 bf16::from_f64, f32 F32 |x| x as f32, f64 F64 f64::from
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = TensorError;

    fn from_str(text: &str) -> Result<Self, TensorError> {
        let found = Self::ALL.iter().find(|dtype| dtype.name() == text);
        found.copied().ok_or_else(|| TensorError::Parse { text: text.into(), expected: "an element type such as f32" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn casts_round_truncate_and_wrap() {
        for (dtype, value, expected) in [
            (DType::F16, Scalar::Float(2049.0), Scalar::Float(2048.0)),
            (DType::F16, Scalar::Float(1e5), Scalar::Float(f64::INFINITY)),
            (DType::BF16, Scalar::Int(259), Scalar::Float(260.0)),
            (DType::I32, Scalar::Float(-2.9), Scalar::Int(-2)),
            (DType::U8, Scalar::Int(-1), Scalar::Int(255)),
            (DType::U64, Scalar::Int(u64::MAX.into()), Scalar::Int(u64::MAX.into())),
            (DType::Bool, Scalar::Float(0.25), Scalar::Int(1)),
        ] {
            assert_eq!(dtype.cast(value), expected, "{value} as {dtype}");
            let mut bytes = vec![0; dtype.size()];
            dtype.write(value, &mut bytes);
            assert_eq!(dtype.read(&bytes), expected, "{value} stored as {dtype}");
        }
    }
}
