//! Which input a file, or an array in it, is for.

use std::path::Path;

use anyhow::{Result, bail};
use poptorch_ir::Input;

use super::{Array, keys, listed};
use crate::args::wrong_call;
use crate::model::position_of;

/// Tells `NAME=FILE` from `FILE`, in either of which there may be more equals signs.
pub(super) fn split<'a>(model: &'a [Input], flag: &'a str) -> Result<(Option<&'a Input>, &'a Path)> {
    let named = model.iter().find_map(|input| Some((input, flag.strip_prefix(&input.name)?.strip_prefix('=')?)));
    match (named, flag.split_once('=')) {
        (Some((input, path)), _) => Ok((Some(input), Path::new(path))),
        (None, Some((name, path))) if !Path::new(flag).exists() && file_and_key(Path::new(path)).0.exists() => {
            Ok((Some(&model[position_of(model, name)?]), Path::new(path)))
        }
        _ => Ok((None, Path::new(flag))),
    }
}

/// Tells `FILE:NAME`, which is one of a file's arrays, from a file that has a colon in its name.
pub(super) fn file_and_key(given: &Path) -> (&Path, Option<&str>) {
    let parts = given.to_str().and_then(|text| text.rsplit_once(':'));
    let parts = parts.filter(|(file, _)| !given.exists() && Path::new(file).is_file());
    parts.map_or((given, None), |(file, key)| (Path::new(file), Some(key)))
}

/// Pairs a file's arrays with the inputs that it may feed: by name, or else if there is one of each.
pub(super) fn assign<'a>(inputs: &'a [Input], path: &Path, arrays: Vec<Array>) -> Result<Vec<(&'a Input, Array)>> {
    let by_name = |input| Some((input, arrays.iter().find(|array| is_for(array, input))?.clone()));
    let pairs: Vec<_> = inputs.iter().filter_map(by_name).collect();
    let (names, shown) = (listed(inputs.iter().map(|input| &input.name)), path.display());
    match &arrays[..] {
        _ if !pairs.is_empty() => Ok(pairs),
        [array] => Ok(vec![(only(inputs, path)?, array.clone())]),
        [] => bail!("`{shown}` holds no arrays; save the data again"),
        _ if inputs.is_empty() => only(inputs, path).map(|_| Vec::new()),
        _ => bail!(
            "`{shown}` holds {} but the model needs {names}; save the arrays under the inputs' names, or choose \
             one with --input {shown}:NAME",
            keys(&arrays)
        ),
    }
}

/// The input that a file with no names in it is for.
pub(super) fn only<'a>(inputs: &'a [Input], path: &Path) -> Result<&'a Input> {
    let (names, path) = (listed(inputs.iter().map(|input| &input.name)), path.display());
    match inputs {
        [input] => Ok(input),
        [] => Err(wrong_call("the model has no inputs; leave out --input")),
        _ => Err(wrong_call(format!("the model has the inputs {names}; say which with --input NAME={path}"))),
    }
}

pub(super) fn is_for(array: &Array, input: &Input) -> bool {
    array.key.as_ref() == Some(&input.name)
}
