//! `poptorch export`.

use std::num::NonZeroUsize;

use anyhow::{Error, Result, anyhow};
use poptorch_ir::{Dim, Graph, Input, NodeKind, Rewriter};
use poptorch_onnx::{Export, ModelProblem, OnnxError, OnnxModel};
use poptorch_train::fixed_batch_size;

use crate::args::{ExportArgs, wrong_call};
use crate::data::Preprocessing;
use crate::destinations;
use crate::model::Model;
use crate::report::Report;
use crate::weights::{is_safetensors, warn_of_absent};

pub(crate) fn export(args: &ExportArgs) -> Result<Report> {
    if !args.model.inputs.is_empty() {
        return Err(wrong_call("export reads no data; leave out --input, and fix sizes with --shape"));
    }
    if let Some(flag) = args.model.data.any_given() {
        return Err(wrong_call(format!("export reads no data; leave out {flag}")));
    }
    let keeps_nodes = args.keep_nodes || is_safetensors(&args.output);
    if keeps_nodes && (args.model.batch_size.is_some() || !args.model.shapes.is_empty()) {
        return Err(wrong_call(
            "with --keep-nodes or a .safetensors output, no size can be fixed; leave those flags out",
        ));
    }
    let model = Model::open(&args.model, OnnxModel::graph_for_training)?;
    let sources = [args.model.path.as_path()].into_iter().filter(|_| is_safetensors(&args.output));
    let weights = args.model.weights.as_deref().filter(|_| !is_safetensors(&args.output));
    destinations::check("--output", &args.output, model.file.data_files().chain(sources).chain(weights))?;

    let mut report = Report::default();
    if is_safetensors(&args.output) {
        let (dict, states) = (model.file.state_dict(), model.graph.states());
        warn_of_absent(&dict);
        dict.save(&args.output, states.filter_map(|(_, state)| Some((state.name.as_str(), state.initial.as_ref()?))))?;
    } else if args.keep_nodes {
        model.file.save(&args.output, [])?;
    } else {
        let graph = with_shapes(&model, args.model.batch_size)?;
        let saved = model.file.metadata(Preprocessing::KEY).into_iter();
        let export = saved.fold(Export::new(&graph), |export, text| export.metadata(Preprocessing::KEY, text));
        export.save(&args.output).map_err(advise)?;
        report.key("opset", export.opset()).row("opset", export.opset());
    }
    report.key("saved", args.output.display().to_string()).row("saved", args.output.display());
    Ok(report)
}

/// The graph with the sizes that the flags fix, also where other inputs name them. Other dimensions stay open.
fn with_shapes(model: &Model, batch_size: Option<NonZeroUsize>) -> Result<Graph> {
    let mut inputs = model.inputs.clone();
    if let Some(rows) = batch_size.map(NonZeroUsize::get) {
        if let Some(fixed) = fixed_batch_size(&model.graph).filter(|&fixed| fixed != rows) {
            return Err(wrong_call(format!("--batch-size is {rows} but the model declares {fixed}; leave it out")));
        }
        let firsts = inputs.iter_mut().filter(|input| input.has_rank()).filter_map(|input| input.dims.first_mut());
        firsts.filter(|dim| dim.size().is_none()).for_each(|dim| *dim = rows.into());
    }
    let dims = model.graph.inputs().zip(&inputs).flat_map(|((_, old), new)| old.dims.iter().zip(&new.dims));
    let fixed: Vec<_> = dims.filter(|(old, new)| matches!((old, new), (Dim::Open(_), Dim::Fixed(_)))).collect();
    let size_of = |dim: &Dim| fixed.iter().find(|(old, _)| *old == dim).map_or(dim, |(_, new)| new).clone();

    let (mut rewriter, mut inputs) = (Rewriter::new(&model.graph), inputs.iter());
    for (id, node) in model.graph.nodes() {
        match matches!(node.kind(), NodeKind::Input(_)).then(|| inputs.next()).flatten() {
            Some(Input { name, dtype, dims, .. }) => {
                let narrowed = rewriter.builder_for(id).input(name, *dtype, dims.iter().map(size_of))?;
                rewriter.replace(id, &[narrowed]);
            }
            None => rewriter.copy(id),
        }
    }
    Ok(rewriter.finish()?)
}

/// Adds the flags that cure an error.
fn advise(error: OnnxError) -> Error {
    let OnnxError::Save { problem, .. } = &error else { return error.into() };
    match **problem {
        ModelProblem::NeedsFixedShapes { .. } | ModelProblem::NoSampleSizes { .. } => {
            anyhow!("{error}, with a --shape for each input, or write the file's own nodes with --keep-nodes")
        }
        ModelProblem::Inexpressible { .. } => anyhow!("{error}, or write the file's own nodes with --keep-nodes"),
        _ => error.into(),
    }
}
