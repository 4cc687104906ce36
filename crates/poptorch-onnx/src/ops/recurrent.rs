//! RNN, GRU and LSTM.

use poptorch_ir::{Activation, Recurrent, RecurrentOperands as Operands, TensorId};

use super::{Outputs, Table};
use crate::error::Result;
use crate::node::Node;
use crate::proto::AttributeKind;

pub(super) const OPS: Table = &[("GRU", 7, gru), ("LSTM", 7, lstm), ("RNN", 7, |n| layer(n, Recurrent::plain(), 1))];

fn gru(n: &mut Node) -> Outputs {
    let cell = if n.is_nonzero("linear_before_reset")? { Recurrent::gru() } else { Recurrent::gru_resetting_first() };
    layer(n, cell, 2)
}

fn lstm(n: &mut Node) -> Outputs {
    let cell = if n.flag("input_forget")? { Recurrent::coupled_lstm() } else { Recurrent::lstm() };
    layer(n, cell, 3)
}

/// A layer whose cell has so many activation `functions`.
fn layer(n: &mut Node, mut layer: Recurrent, functions: usize) -> Outputs {
    let [x, input_weights, hidden_weights] = n.operands()?;
    let mut operands = Operands::new(input_weights, hidden_weights);
    let setters: [fn(Operands, TensorId) -> Operands; 5] =
        [Operands::bias, Operands::lengths, Operands::hidden_state, Operands::cell_state, Operands::peepholes];
    for (at, set) in (3..).zip(setters).take(if n.proto.op_type() == "LSTM" { 5 } else { 3 }) {
        operands = n.optional(at).map_or(operands, |operand| set(operands, operand));
    }
    let directions;
    (layer, directions) = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => (layer, 1),
        "reverse" => (layer.backward(), 1),
        _ => (layer.bidirectional(), 2),
    };
    match if n.opset >= 14 { n.int("layout")? } else { None } {
        None | Some(0) => {}
        Some(1) => layer = layer.batch_first(),
        Some(other) => n.refuse(format!("layout={other}")),
    }
    if let Some(size) = n.int("hidden_size")? {
        layer = layer.hidden_size(usize::try_from(size).map_err(|_| n.invalid("has a negative `hidden_size`"))?);
    }
    if let Some(limit) = n.float("clip")? {
        layer = layer.clip(limit);
    }
    let mut activations = activations(n)?;
    // An RNN's default names two, whatever its direction.
    if functions == 1 && activations.len() == 2 {
        activations.truncate(directions);
    }
    if ![0, functions * directions].contains(&activations.len()) {
        return Err(n.invalid(format!("needs {} activations, not {}", functions * directions, activations.len())));
    }
    Ok(n.recurrent(x, operands, layer.activations(&activations))?)
}

/// Each takes the next alpha and the next beta, if it has such a parameter.
fn activations(n: &mut Node) -> Result<Vec<Activation>> {
    let mut numbers = |name| -> Result<_> {
        Ok(n.attribute(name, AttributeKind::Floats)?.into_iter().flat_map(|list| &list.floats).map(|&x| f64::from(x)))
    };
    let (mut alphas, mut betas) = (numbers("activation_alpha")?, numbers("activation_beta")?);
    let mut activations = Vec::new();
    for name in n.attribute("activations", AttributeKind::Strings)?.into_iter().flat_map(|list| &list.strings) {
        let name = String::from_utf8_lossy(name);
        activations.push(match &name.to_lowercase()[..] {
            "relu" => Activation::Relu,
            "tanh" => Activation::Tanh,
            "sigmoid" => Activation::Sigmoid,
            "softsign" => Activation::Softsign,
            "softplus" => Activation::Softplus,
            "leakyrelu" => Activation::LeakyRelu(alphas.next().unwrap_or(0.01)),
            "thresholdedrelu" => Activation::ThresholdedRelu(alphas.next().unwrap_or(1.0)),
            "elu" => Activation::Elu(alphas.next().unwrap_or(1.0)),
            "hardsigmoid" => Activation::HardSigmoid(alphas.next().unwrap_or(0.2), betas.next().unwrap_or(0.5)),
            "affine" => Activation::Affine(alphas.next().unwrap_or(1.0), betas.next().unwrap_or(0.0)),
            "scaledtanh" => Activation::ScaledTanh(
                n.given("activation_alpha", alphas.next())?,
                n.given("activation_beta", betas.next())?,
            ),
            _ => {
                n.refuse(format!("the activation {name}"));
                Activation::Tanh
            }
        });
    }
    Ok(activations)
}
