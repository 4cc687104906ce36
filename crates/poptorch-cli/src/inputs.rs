//! Reading the files of `--input` and `--labels`, and matching what they hold to the model's inputs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use poptorch_data::{Contents, Dataset, read_tensors};
use poptorch_ir::Input;
use poptorch_tensor::{DType, Scalar, Tensor};

use crate::args::wrong_call;
use crate::model::{Model, position_of};
use crate::report::harmless;

/// A tensor from a user's file.
#[derive(Clone)]
pub(crate) struct Array {
    pub(crate) tensor: Tensor,
    path: PathBuf,
    /// Its name within an `.npz` file.
    key: Option<String>,
}

impl Array {
    /// Where it is from, for messages.
    pub(crate) fn origin(&self) -> String {
        let key = self.key.as_ref().map_or_else(String::new, |key| format!("array `{key}` of "));
        format!("{key}`{}`", self.path.display())
    }
}

/// The data that the flags name.
pub(crate) struct Given {
    /// By the name of the input that each feeds, in its element type. Their numbers of rows are not checked.
    pub(crate) inputs: Vec<(String, Array)>,
    pub(crate) labels: Option<Array>,
    /// Every file that was read.
    pub(crate) paths: Vec<PathBuf>,
}

impl Given {
    pub(crate) fn read(model: &Model, flags: &[String], labels: Option<&str>) -> Result<Self> {
        let (stored, model) = (model.file.initialised_inputs().collect::<Vec<_>>(), &model.inputs[..]);
        let sources = flags.iter().map(|flag| split(model, flag)).collect::<Result<Vec<_>>>()?;
        let files = sources.iter().map(|(_, path)| read(path)).collect::<Result<Vec<_>>>()?;
        let labels = labels.map(|source| find_labels(source, &files)).transpose()?;
        let mut paths: Vec<_> = sources.iter().map(|(_, path)| path.into()).collect();
        paths.extend(labels.iter().map(|labels| labels.path.clone()));
        let mut given = Self { inputs: Vec::new(), labels, paths };
        for ((input, path), mut arrays) in sources.into_iter().zip(files) {
            let is_labels = |array: &Array| given.labels.as_ref().is_some_and(|l| l.path == path && l.key == array.key);
            // An autoencoder's labels are its input.
            if arrays.len() > 1 {
                arrays.retain(|array| !is_labels(array) || model.iter().any(|input| is_for(array, input)));
            }
            let is_stored =
                |array: &mut Array| input.is_none() && stored.iter().any(|&name| array.key.as_deref() == Some(name));
            for array in arrays.extract_if(.., is_stored) {
                tracing::warn!(
                    "{} is not used, as the model stores a value for that input; to replace a weight, \
                     use --weights with --partial-weights",
                    harmless(&array.origin())
                );
            }
            let candidates = input.map_or(model, std::slice::from_ref);
            for (input, array) in assign(candidates, path, arrays)? {
                given.feed(input, array)?;
            }
        }
        Ok(given)
    }

    pub(crate) fn feed(&mut self, input: &Input, mut array: Array) -> Result<()> {
        if self.get(&input.name).is_some() {
            return Err(wrong_call(format!("input `{}` is given twice; keep one --input for it", input.name)));
        }
        array.tensor = conform(&array.tensor, input).with_context(|| {
            format!("{} is {}, but input `{}` takes {input}", array.origin(), array.tensor.ty(), input.name)
        })?;
        self.inputs.push((input.name.clone(), array));
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Tensor> {
        self.inputs.iter().find(|(known, _)| known == name).map(|(_, array)| &array.tensor)
    }

    pub(crate) fn missing<'a>(&self, model: &'a [Input]) -> Vec<&'a Input> {
        model.iter().filter(|input| self.get(&input.name).is_none()).collect()
    }

    pub(crate) fn require_all(&self, model: &[Input]) -> Result<()> {
        let missing = self.missing(model);
        let Some(first) = missing.first() else { return Ok(()) };
        let all: Vec<_> = missing.iter().map(|input| format!("`{}` {input}", input.name)).collect();
        let message = format!("the model needs data for {}; add --input {}=FILE", all.join(" and "), first.name);
        Err(if self.inputs.is_empty() { wrong_call(message) } else { anyhow::anyhow!(message) })
    }

    pub(crate) fn tensors(&self) -> Vec<(String, Tensor)> {
        self.inputs.iter().map(|(name, array)| (name.clone(), array.tensor.clone())).collect()
    }

    pub(crate) fn dataset(&self) -> Result<Dataset> {
        Dataset::new(self.tensors()).with_context(|| format!("in {}", self.origins()))
    }

    /// Where the inputs are from, for messages.
    pub(crate) fn origins(&self) -> String {
        self.inputs.iter().map(|(_, array)| array.origin()).collect::<Vec<_>>().join(" and ")
    }
}

/// Tells `NAME=FILE` from `FILE`, in either of which there may be more equals signs.
fn split<'a>(model: &'a [Input], flag: &'a str) -> Result<(Option<&'a Input>, &'a Path)> {
    let named = model.iter().find_map(|input| Some((input, flag.strip_prefix(&input.name)?.strip_prefix('=')?)));
    match (named, flag.split_once('=')) {
        (Some((input, path)), _) => Ok((Some(input), Path::new(path))),
        (None, Some((name, path))) if !Path::new(flag).exists() && Path::new(path).exists() => {
            Ok((Some(&model[position_of(model, name)?]), Path::new(path)))
        }
        _ => Ok((None, Path::new(flag))),
    }
}

fn read(path: &Path) -> Result<Vec<Array>> {
    let is_table =
        path.extension().is_some_and(|end| end.eq_ignore_ascii_case("csv") || end.eq_ignore_ascii_case("tsv"));
    let contents = match read_tensors(path) {
        Err(error) if is_table && path.is_file() => bail!("tables are not yet available as data: {error}"),
        contents => contents?,
    };
    let array = |key, tensor| Array { tensor, path: path.into(), key };
    match contents {
        Contents::Single(tensor) => Ok(vec![array(None, tensor)]),
        Contents::Named(tensors) => Ok(tensors.into_iter().map(|(key, tensor)| array(Some(key), tensor)).collect()),
        _ => bail!("`{}` holds no arrays; save the data with `numpy.save` or `numpy.savez`", path.display()),
    }
}

fn find_labels(source: &str, files: &[Vec<Array>]) -> Result<Array> {
    let mut named = files.iter().flatten().filter(|array| array.key.as_deref() == Some(source));
    if let Some(array) = named.next() {
        if let Some(other) = named.find(|other| other.path != array.path) {
            bail!("--labels could be {} or {}; save the labels in a file of their own", array.origin(), other.origin());
        }
        return Ok(array.clone());
    }
    let known = keys(files.iter().flatten());
    ensure!(
        Path::new(source).exists() || known.is_empty(),
        "--labels `{source}` is neither a file nor an array of the input files, which hold {known}; check the name"
    );
    let mut arrays = read(Path::new(source))?;
    let known = keys(&arrays);
    if arrays.len() > 1 {
        arrays.retain(|array| array.key.as_deref() == Some("labels"));
    }
    arrays.pop().with_context(|| {
        format!("`{source}` has no lone array for --labels; give it to --input, and --labels one of its names: {known}")
    })
}

/// Pairs a file's arrays with the inputs that it may feed: by name, or else if there is one of each.
fn assign<'a>(inputs: &'a [Input], path: &Path, arrays: Vec<Array>) -> Result<Vec<(&'a Input, Array)>> {
    let by_name = |input| Some((input, arrays.iter().find(|array| is_for(array, input))?.clone()));
    let pairs: Vec<_> = inputs.iter().filter_map(by_name).collect();
    let names = inputs.iter().map(|input| format!("`{}`", input.name)).collect::<Vec<_>>().join(", ");
    let path = path.display();
    match (inputs, &arrays[..]) {
        _ if !pairs.is_empty() => Ok(pairs),
        ([input], [array]) => Ok(vec![(input, array.clone())]),
        ([], _) => Err(wrong_call("the model has no inputs; leave out --input")),
        (_, [_]) => Err(wrong_call(format!("the model has the inputs {names}; say which with --input NAME={path}"))),
        (_, []) => bail!("`{path}` holds no arrays; save the data again"),
        _ => bail!(
            "`{path}` holds {} but the model needs {names}; save the arrays under the inputs' names",
            keys(&arrays)
        ),
    }
}

fn is_for(array: &Array, input: &Input) -> bool {
    array.key.as_ref() == Some(&input.name)
}

fn keys<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> String {
    let keys = arrays.into_iter().filter_map(|array| array.key.as_ref());
    keys.map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", ")
}

/// `tensor` in the input's element type. Only the width may change: integers given for floats are most often pixels
/// that nobody has scaled.
fn conform(tensor: &Tensor, input: &Input) -> Result<Tensor> {
    let (shape, from, to) = (tensor.shape(), tensor.dtype(), input.dtype);
    let agrees = input.dims.iter().zip(shape.iter()).skip(1).all(|(dim, &size)| dim.size().is_none_or(|n| n == size));
    if input.has_rank() && (shape.rank() != input.dims.len() || !agrees) {
        bail!("reshape or transpose it to that shape, with a row for each example on the first axis");
    }
    if from == to {
        return Ok(tensor.clone());
    }
    ensure!(
        from.is_float() == to.is_float(),
        "convert it with `.astype(\"{}\")`{}",
        numpy_name(to),
        if to.is_float() { ", and scale it as the model expects" } else { "" }
    );
    let converted = tensor.cast(to)?;
    let is_lost = |(old, new): &(Scalar, Scalar)| match to.is_float() {
        true => old.to_f64().is_finite() && !new.to_f64().is_finite(),
        false => old != new,
    };
    if let Some((at, (value, _))) =
        tensor.scalars().zip(converted.scalars()).enumerate().find(|(_, pair)| is_lost(pair))
    {
        let row = at / (shape.elements() / shape.first().unwrap_or(&1));
        bail!("row {row} holds {value}, which {to} cannot; bring the values into its range");
    }
    Ok(converted)
}

fn numpy_name(dtype: DType) -> String {
    match dtype.name().split_at(1) {
        ("f", bits) => format!("float{bits}"),
        ("i", bits) => format!("int{bits}"),
        ("u", bits) => format!("uint{bits}"),
        _ if dtype.is_float() => "float32".into(),
        _ => dtype.name().into(),
    }
}
