//! Weights as people keep them: in one safetensors file or several, and under the names that wrappers gave them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use poptorch_tensor::Tensor;
use serde_json::Value;

use crate::format::Format;
use crate::safetensors::{self, Notes};
use crate::source::Source;
use crate::{DataError, FileProblem};

/// What Hugging Face calls the weights in a model's folder.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// What `DataParallel`, `DistributedDataParallel` and `torch.compile` put in front of every name.
const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];
const NOT_WEIGHTS: FileProblem =
    FileProblem::NotSafetensors { cure: "save the weights with `safetensors.torch.save_file`" };

type Tensors = Vec<(String, Tensor)>;

/// Reads every tensor of a `.safetensors` file, in the order in which they are stored.
///
/// `path` may also be the JSON index of several shards, or a folder that has either under Hugging Face's name for it.
pub fn read_safetensors(path: impl AsRef<Path>) -> Result<Tensors, DataError> {
    Ok(read_all(path.as_ref())?.0)
}

/// As [`read_safetensors`], for a model that has the names for which `is_wanted` holds.
///
/// If none matches, prefixes such as `module.` are taken off. A tied tensor that `safetensors.torch.save_model` stored
/// once comes under each of its names that is wanted.
pub fn read_weights(path: impl AsRef<Path>, is_wanted: impl Fn(&str) -> bool) -> Result<Tensors, DataError> {
    let (mut tensors, notes) = read_all(path.as_ref())?;
    let stored: BTreeMap<_, _> = tensors.iter().cloned().collect();
    let aliases = notes.into_iter().filter(|(alias, name)| !stored.contains_key(alias) && stored.contains_key(name));
    let (aliases, mut cut): (Vec<_>, _) = (aliases.collect(), 0);
    let names = || stored.keys().chain(aliases.iter().map(|(alias, _)| alias));
    while !stored.is_empty() && !names().any(|name| is_wanted(&name[cut..])) {
        let Some(wrapper) = WRAPPERS.iter().find(|&&it| names().all(|name| name[cut..].starts_with(it))) else { break };
        cut += wrapper.len();
    }
    for (alias, name) in aliases.iter().filter(|(alias, _)| is_wanted(&alias[cut..])) {
        tensors.retain(|(other, _)| other != name || is_wanted(&name[cut..]));
        tensors.push((alias.clone(), stored[name].clone()));
    }
    Ok(tensors.into_iter().map(|(name, tensor)| (name[cut..].into(), tensor)).collect())
}

fn read_all(path: &Path) -> Result<(Tensors, Notes), DataError> {
    let usual = USUAL_NAMES.iter().map(|name| path.join(name)).find(|file| file.is_file());
    let path = usual.as_deref().unwrap_or(path);
    let places = match open(path)? {
        (source, Format::Text) => read_index(&source).map_err(|problem| source.blame(problem))?,
        (source, format) => return read_shard(&source, format),
    };
    let (mut tensors, mut notes) = (Vec::new(), Notes::new());
    for shard in places.values().collect::<BTreeSet<_>>() {
        let (source, format) = open(&path.with_file_name(shard))?;
        let (own, own_notes) = read_shard(&source, format)?;
        let held: HashSet<_> = own.iter().map(|(name, _)| name).collect();
        let absent = places.iter().find(|&(name, place)| place == shard && !held.contains(name)).map(|(name, _)| name);
        if let Some(name) = absent.or_else(|| held.into_iter().find(|&name| places.get(name) != Some(shard))) {
            return Err(source.blame(FileProblem::OtherIndex { name: name.clone(), index: path.into() }));
        }
        tensors.extend(own);
        notes.extend(own_notes);
    }
    Ok((tensors, notes))
}

fn open(path: &Path) -> Result<(Source, Format), DataError> {
    let problem = |problem| if matches!(problem, FileProblem::Foreign) { NOT_WEIGHTS } else { problem };
    Source::open(path).map_err(|found| DataError::reading(path, problem(found)))
}

fn read_shard(source: &Source, format: Format) -> Result<(Tensors, Notes), DataError> {
    let read = if format == Format::Safetensors { safetensors::read(source, usize::MAX) } else { Err(NOT_WEIGHTS) };
    let (arrays, notes) = read.map_err(|problem| source.blame(problem))?;
    Ok((arrays.into_iter().map(|(name, rows)| Ok((name, rows.read()?))).collect::<Result<_, DataError>>()?, notes))
}

/// Each tensor's shard.
fn read_index(source: &Source) -> Result<BTreeMap<String, PathBuf>, FileProblem> {
    let index: Value = serde_json::from_reader(source.reader()).map_err(|_| NOT_WEIGHTS)?;
    let places = index.get("weight_map").and_then(Value::as_object).ok_or(NOT_WEIGHTS)?;
    let place = |(name, shard): (&String, &Value)| {
        let shard = shard.as_str().map(Path::new).filter(|shard| shard.file_name() == Some(shard.as_os_str()));
        let shard = shard.ok_or_else(|| FileProblem::damaged(format!("the shard of `{name}` is not beside it")))?;
        Ok((name.clone(), shard.into()))
    };
    places.iter().map(place).collect()
}
