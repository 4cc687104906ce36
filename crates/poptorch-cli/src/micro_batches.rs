//! The option `micro_batch_size`, by which saved options give their plan again whatever `--batch-size` says.

use anyhow::Result;
use poptorch_compiler::Options;
use poptorch_ir::Dim;

use crate::args::{TrainingArgs, wrong_call};
use crate::model::Model;

/// Gives `model` the option's batch size, and returns `options` with as many batches as hold the rows that the flags
/// ask for in a step. `training` is absent in inference.
pub(crate) fn cut(model: &mut Model, options: Options, training: Option<&TrainingArgs>) -> Result<Options> {
    let Some(size) = options.micro_batch_size() else { return Ok(options) };
    let count = training.and_then(|training| training.accumulate).map(|count| count.get());
    let asked = match count {
        None => model.asked_batch_size.filter(|&rows| rows != size),
        Some(count) => {
            let unclear = "--accumulate needs --batch-size beside option `micro_batch_size`; add it, or leave both out";
            Some(model.batch_size().ok_or_else(|| wrong_call(unclear))?.saturating_mul(count))
        }
    };
    if let Some(old) = model.asked_batch_size.replace(size) {
        let rows = model.inputs.iter_mut().map(|input| &mut input.dims[0]);
        rows.filter(|dim| dim.size() == Some(old)).for_each(|dim| *dim = Dim::from(size));
    }
    let Some(rows) = asked else { return Ok(options) };
    if !rows.is_multiple_of(size) {
        return Err(wrong_call(format!(
            "the flags ask for {rows} rows in a step, which option `micro_batch_size` = {size} does not divide; \
             give a multiple, or leave out --batch-size"
        )));
    }
    let planned = if training.is_some() { options.gradient_accumulation() } else { options.device_iterations() };
    if count.is_none() && planned > 1 && planned != rows / size {
        tracing::warn!(
            "the options are for {planned} batches of {size}, but --batch-size makes {} of them",
            rows / size
        );
    }
    Ok(match training {
        Some(_) => options.with_gradient_accumulation(rows / size),
        None => options.with_device_iterations(rows / size),
    })
}
