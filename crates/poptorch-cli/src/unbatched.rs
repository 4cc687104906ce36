//! Inputs that are no batch, such as a scalar or a list of sizes, when the others are cut into batches.

use anyhow::Result;
use poptorch_ir::{Dim, Input, NodeKind, Rewriter};

use crate::data::Given;
use crate::model::Model;

/// Makes each such input a constant of the model, so that every batch sees all of it.
pub(crate) fn build_in(model: &mut Model, given: &mut Given) -> Result<()> {
    let rows = |input: &Input| given.get(&input.name)?.shape().first().copied();
    // The batch is the first input that may have any number of rows, or else is not given the number that it takes.
    let candidates = || model.graph.inputs().map(|(_, input)| input).filter(|input| rows(input).is_some());
    let has_other_rows = |input: &&Input| input.dims.first().and_then(Dim::size) != rows(input);
    let Some(batch) = candidates().find(has_other_rows).or_else(|| candidates().next()) else { return Ok(()) };
    let is_whole = |input: &Input| match (input.dims.first(), rows(input)) {
        (_, None) => true,
        (first, _) if first == batch.dims.first() => false,
        (Some(Dim::Fixed(size)), Some(own)) => *size == own,
        (Some(Dim::Open(_)), own) => own != rows(batch),
        _ => false,
    };
    let (mut rewriter, mut whole) = (Rewriter::new(&model.graph), Vec::new());
    for (id, node) in model.graph.nodes() {
        let input = if let NodeKind::Input(input) = node.kind() { Some(input) } else { None };
        match input.filter(|input| is_whole(input)).and_then(|input| Some((input, given.get(&input.name)?))) {
            Some((input, value)) => {
                let constant = rewriter.builder_for(id).constant(value.read()?);
                rewriter.replace(id, &[constant]);
                whole.push(input.name.clone());
            }
            None if whole.is_empty() => rewriter.copy(id),
            None => rewriter.reapply(id)?,
        }
    }
    model.graph = rewriter.finish()?;
    model.inputs.retain(|input| !whole.contains(&input.name));
    given.inputs.retain(|(name, _)| !whole.contains(name));
    Ok(())
}
