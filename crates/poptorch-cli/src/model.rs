//! The model that a command works on, with the shapes that the flags give its inputs.

use std::num::NonZeroUsize;

use anyhow::Result;
use poptorch_ir::{Dim, Graph, GraphError, Input, Role};
use poptorch_onnx::{OnnxError, OnnxModel};
use poptorch_train::{fix_batch, fixed_batch_size};
use wildmatch::WildMatch;

use crate::args::{ModelArgs, wrong_call};
use crate::data::Given;
use crate::report::harmless;

pub(crate) struct Model {
    pub(crate) file: OnnxModel,
    pub(crate) graph: Graph,
    /// The inputs, narrowed by `--shape`.
    pub(crate) inputs: Vec<Input>,
    /// From `--batch-size` or `--shape`.
    pub(crate) asked_batch_size: Option<usize>,
}

impl Model {
    pub(crate) fn open(args: &ModelArgs, import: fn(&OnnxModel) -> Result<Graph, OnnxError>) -> Result<Self> {
        let file = crate::weights::load(OnnxModel::open(&args.path)?, args)?;
        let graph = import(&file)?;
        Self::new(file, graph, args)
    }

    pub(crate) fn new(file: OnnxModel, mut graph: Graph, args: &ModelArgs) -> Result<Self> {
        if let Some(rows) = args.exported_batch.map(NonZeroUsize::get) {
            if let Some(fixed) = fixed_batch_size(&graph).filter(|&fixed| fixed != rows) {
                return Err(wrong_call(format!(
                    "--exported-batch is {rows} but the model declares {fixed}; leave it out"
                )));
            }
            graph = fix_batch(&graph, rows)?;
        }
        let mut inputs: Vec<_> = graph.inputs().map(|(_, input)| input.clone()).collect();
        for (name, sizes) in &args.shapes {
            let at = position_of(&inputs, name)?;
            narrow(&mut inputs[at], sizes)?;
        }
        let batch_size = args.batch_size.map(NonZeroUsize::get);
        if let Some((rows, (name, sizes))) =
            batch_size.and_then(|rows| Some((rows, args.shapes.iter().find(|(_, sizes)| sizes[0] != rows)?)))
        {
            let shaped = sizes[0];
            return Err(wrong_call(format!(
                "--batch-size is {rows} but --shape gives `{name}` {shaped} rows; keep one"
            )));
        }
        let asked_batch_size = batch_size.or(args.shapes.first().map(|(_, sizes)| sizes[0]));
        Ok(Self { file, graph, inputs, asked_batch_size })
    }

    /// The batch size that was asked for, or else the model's own.
    pub(crate) fn batch_size(&self) -> Option<usize> {
        self.asked_batch_size.or_else(|| fixed_batch_size(&self.graph))
    }

    /// Whether each input that is `given` has the number of rows that the model and the flags want of it.
    pub(crate) fn takes_at_once(&self, given: &Given) -> bool {
        self.inputs.iter().all(|input| {
            let Some(&rows) = given.get(&input.name).and_then(|tensor| tensor.shape().first()) else { return true };
            [input.dims[0].size(), self.asked_batch_size].into_iter().flatten().all(|wanted| wanted == rows)
        })
    }

    /// Shows why training this file may not be what its owner expects.
    pub(crate) fn warn_of_training(&self) {
        self.file.training_warnings().for_each(|warning| tracing::warn!("{}", harmless(warning)));
    }

    /// Stops the weights that match any of `patterns` from being trained. Each pattern has to match one.
    pub(crate) fn freeze(&mut self, patterns: &[String]) -> Result<()> {
        let names = self.weights_matching("--freeze", patterns)?;
        self.graph.freeze(|name| names.iter().any(|known| known == name));
        Ok(())
    }

    /// The trainable weights that match any of the `patterns` of `flag`. Each pattern has to match one.
    pub(crate) fn weights_matching(&self, flag: &str, patterns: &[String]) -> Result<Vec<String>> {
        let patterns: Vec<_> = patterns.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let weights = || self.graph.states().filter(|(_, state)| state.role == Role::Weight);
        let names = || weights().map(|(_, state)| state.name.as_str());
        if let Some(idle) = patterns.iter().find(|pattern| !names().any(|name| pattern.matches(name))) {
            let unknown = GraphError::unknown_name("weight", &idle.to_string(), names());
            return Err(wrong_call(format!("{flag} matches nothing: {unknown}")));
        }
        Ok(names().filter(|name| patterns.iter().any(|pattern| pattern.matches(name))).map(String::from).collect())
    }
}

/// Adds the flag to the cure of a reshape that does not fit, which knows of no flags.
pub(crate) fn with_batch_advice(message: String) -> String {
    match message.contains("if the shape holds a batch size") {
        true => message + ", or name that size with --exported-batch N",
        false => message,
    }
}

/// Where the input that a flag names is among `inputs`.
pub(crate) fn position_of(inputs: &[Input], name: &str) -> Result<usize> {
    let names = || inputs.iter().map(|input| input.name.as_str());
    names().position(|known| known == name).ok_or_else(|| GraphError::unknown_name("input", name, names()).into())
}

fn narrow(input: &mut Input, sizes: &[usize]) -> Result<()> {
    let agrees = |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
    anyhow::ensure!(
        !input.has_rank() || (input.dims.len() == sizes.len() && input.dims.iter().zip(sizes).all(agrees)),
        "--shape gives `{}` the shape {sizes:?}, but the model takes {input}; give every axis, and keep fixed ones",
        input.name
    );
    input.dims = sizes.iter().map(|&size| size.into()).collect();
    Ok(())
}
