//! Ops on each element. They broadcast, and their operands must be of one type.

use poptorch_ir::Builder;

use super::{Applied, Call, one};

pub(super) fn apply(g: &mut Builder, call: &Call) -> Applied {
    let x = |at| call.operand(at);
    macro_rules! by_arity {
        ($($unary:ident)*; $($binary:ident)*; $($ternary:ident)*) => {
            match call.name {
                $(stringify!($unary) => return one(g.$unary(x(0)?)),)*
                $(stringify!($binary) => return one(g.$binary(x(0)?, x(1)?)),)*
                $(stringify!($ternary) => return one(g.$ternary(x(0)?, x(1)?, x(2)?)),)*
                _ => {}
            }
        };
    }
    by_arity! {
        abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh detach erf exp expm1 floor fork gelu gelu_tanh
        hard_swish log log1p neg not reciprocal relu round sigmoid sign sin sinh softplus sqrt tan tanh;
        add and bitwise_and bitwise_or bitwise_xor div equal less less_equal max min modulo mul or pow prelu_broadcast
        remainder shift_left shift_right sub;
        clip select
    }
    one(match call.name {
        "bit_cast" => g.bit_cast(x(0)?, call.dtype()?),
        "cast" => g.cast(x(0)?, call.dtype()?),
        "elu" => g.elu(x(0)?, call.get("alpha")?),
        "leaky_relu" => g.leaky_relu(x(0)?, call.get("slope")?),
        _ => return Ok(None),
    })
}
