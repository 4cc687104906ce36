//! Products and convolutions with the transposes, scales and activations that ONNX Runtime folds into them.

use poptorch_ir::{Composer, TensorId};

use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs, layers};
use crate::proto::AttributeKind;

pub(super) fn matmul(n: &mut Node) -> Outputs {
    let (operands, alpha) = (n.operands()?, n.float("alpha")?.unwrap_or(1.0));
    let [of_a, of_b] =
        [[n.flag("transBatchA")?, n.is_nonzero("transA")?], [n.flag("transBatchB")?, n.is_nonzero("transB")?]];
    n.later(operands, [], 1, move |g, [a, b], []| {
        let (dtype, a, b) = (g.dtype(a), g.widened(a)?, g.widened(b)?);
        let (a, b) = (transposed(g, a, of_a)?, transposed(g, b, of_b)?);
        let product = g.matmul(a, b).and_then(|product| g.times(product, alpha))?;
        Ok(vec![g.in_type(product, dtype)?])
    })
}

fn transposed(g: &mut Composer, x: TensorId, [rows_are_first, is_transposed]: [bool; 2]) -> Built {
    let rank = g.dims(x).rank();
    if rank < 2 || !(rows_are_first || is_transposed) {
        return Ok(x);
    }
    let mut order: Vec<_> = (0..rank as i64).collect();
    if rows_are_first {
        order[..rank - 1].rotate_left(1);
    }
    if is_transposed {
        order.swap(rank - 2, rank - 1);
    }
    g.transpose(x, &order)
}

pub(super) fn gemm(n: &mut Node) -> Outputs {
    let product = crate::ops::products::gemm(n)?[0];
    let given = [n.float("activation_alpha")?, n.float("activation_beta")?, n.float("activation_gamma")?];
    activate(n, product, given)
}

pub(super) fn conv(n: &mut Node) -> Outputs {
    let y = layers::conv(n)?[0];
    let y = n.optional(3).map_or(Ok(y), |residual| n.add(y, residual))?;
    let given = n.attribute("activation_params", AttributeKind::Floats)?.map_or(&[][..], |given| &given.floats);
    activate(n, y, [0, 1, 2].map(|at| given.get(at).map(|&value| value.into())))
}

const ACTIVATIONS: &[&str] = &[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
];

fn activate(n: &mut Node, x: TensorId, [alpha, beta, gamma]: [Option<f64>; 3]) -> Outputs {
    let number = |n: &mut Node, value| -> Result<_> { n.scalar(value, x) };
    let y = match n.choice("activation", ACTIVATIONS)? {
        "Clip" => {
            let (low, high) = n.given("activation_params", alpha.zip(beta))?;
            let (low, high) = (number(n, low)?, number(n, high)?);
            n.clip(x, low, high)
        }
        "Elu" => n.elu(x, alpha.unwrap_or(1.0)),
        "HardSigmoid" => n.hard_sigmoid(x, alpha.unwrap_or(0.2), beta.unwrap_or(0.5)),
        "HardSwish" => n.hard_swish(x),
        "LeakyRelu" => n.leaky_relu(x, alpha.unwrap_or(0.01)),
        "Relu" => n.relu(x),
        "Selu" => {
            let gamma = number(n, gamma.unwrap_or(1.050_700_987_355_480_5))?;
            n.elu(x, alpha.unwrap_or(1.673_263_242_354_377_2)).and_then(|y| n.mul(y, gamma))
        }
        "Sigmoid" => n.sigmoid(x),
        "Softplus" => n.softplus(x),
        "Softsign" => {
            let (size, one) = (n.abs(x)?, number(n, 1.0)?);
            n.add(size, one).and_then(|divisor| n.div(x, divisor))
        }
        "Tanh" => n.tanh(x),
        "ThresholdedRelu" => {
            let (threshold, zero) = (number(n, alpha.unwrap_or(1.0))?, number(n, 0.0)?);
            n.less(threshold, x).and_then(|passes| n.select(passes, x, zero))
        }
        _ => Ok(x),
    };
    Ok(vec![y?])
}
