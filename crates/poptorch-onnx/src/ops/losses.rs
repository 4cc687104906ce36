//! The class losses.

use poptorch_ir::{Builder, LossSettings, TensorId};

use super::{Built, Outputs, Table, one};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("NegativeLogLikelihoodLoss", 12, |n| loss(n, Builder::nll, Builder::nll_with)),
    ("SoftmaxCrossEntropyLoss", 12, cross_entropy),
];

type Plain = fn(&mut Builder, TensorId, TensorId) -> Built;
type General = fn(&mut Builder, TensorId, TensorId, Option<TensorId>, LossSettings) -> Built;

fn cross_entropy(n: &mut Node) -> Outputs {
    let mut outputs = loss(n, Builder::cross_entropy, Builder::cross_entropy_with)?;
    if n.is_read(1) {
        let scores = n.required(0)?;
        outputs.push(n.log_softmax(scores, 1)?);
    }
    Ok(outputs)
}

fn loss(n: &mut Node, plain: Plain, general: General) -> Outputs {
    let ([scores, labels], weights, usual) = (n.operands()?, n.optional(2), LossSettings::default());
    let settings = match n.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => usual,
        "sum" => usual.summed(),
        _ => usual.unreduced(),
    };
    // The builder's losses leave out this label unasked.
    let ignored = n.int("ignore_index")?.filter(|&label| label != -100);
    let settings = ignored.map_or(settings, |label| settings.ignoring(label));
    one(match weights {
        None if settings == usual => plain(n, scores, labels),
        _ => general(n, scores, labels, weights, settings),
    })
}
