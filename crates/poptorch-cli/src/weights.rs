//! Weights from and to safetensors files.

use std::path::Path;

use anyhow::Result;
use poptorch_onnx::{Coverage, OnnxModel, StateDict};

use crate::args::ModelArgs;
use crate::report::harmless;

/// `file`, with the weights that `--weights` names.
pub(crate) fn load(mut file: OnnxModel, args: &ModelArgs) -> Result<OnnxModel> {
    let Some(path) = &args.weights else { return Ok(file) };
    let coverage = if args.partial_weights { Coverage::Partial } else { Coverage::All };
    file.load_weights(path, coverage)?.iter().for_each(|warning| tracing::warn!("{}", lines(warning)));
    Ok(file)
}

fn lines(text: &str) -> String {
    text.lines().map(harmless).collect::<Vec<_>>().join("\n")
}

pub(crate) fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
}

pub(crate) fn warn_of_absent(dict: &StateDict) {
    let names: String = dict.absent().map(|name| format!("\n  `{}`", harmless(name))).collect();
    if !names.is_empty() {
        tracing::warn!(
            "the saved weights will lack the following, which the model's file does not hold; \
             if the module uses them, export it with `optimize=False`:{names}"
        );
    }
    let names: String = dict.altered().map(|name| format!("\n  `{}`", harmless(name))).collect();
    if !names.is_empty() {
        tracing::warn!(
            "the exporter folded batch norms into the following, so their saved values do not suit the module; \
             export it with `optimize=False`:{names}"
        );
    }
}
