//! Reading the files of `--input` and `--labels`, and matching what they hold to the model's inputs.

mod args;
mod conform;
mod images;
mod join;
mod labels;
mod matching;
pub(crate) mod predictions;
mod preprocessing;
mod tables;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use poptorch_data::{Contents, DataFile, Dataset, Rows, TableHints};
use poptorch_ir::Input;
use poptorch_tensor::{DType, Tensor};

pub(crate) use self::args::{DataArgs, advice, first_given};
use self::matching::{assign, file_and_key, is_for, only, split};
pub(crate) use self::preprocessing::Preprocessing;
use self::preprocessing::Recipe;
use crate::args::{ModelArgs, TrainingArgs, wrong_call};
use crate::model::Model;
use crate::report::harmless;

/// The data that the flags name.
pub(crate) struct Given {
    /// By the name of the input that each feeds, in its element type. Their numbers of rows are not checked.
    pub(crate) inputs: Vec<(String, Array)>,
    pub(crate) labels: Option<Array>,
    pub(crate) has_text_labels: bool,
    /// Every file that was read.
    pub(crate) paths: Vec<PathBuf>,
    /// What was done to the data, and the classes of the labels or else of the model.
    pub(crate) preprocessing: Preprocessing,
    /// Each row's file, if an input is images.
    pub(crate) image_files: Vec<String>,
}

/// Rows from a user's file.
#[derive(Clone)]
pub(crate) struct Array {
    pub(crate) rows: Rows,
    kind: Kind,
    path: PathBuf,
    /// Its name within the file.
    key: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Array,
    Table,
    Images,
}

struct File {
    path: PathBuf,
    contents: DataFile,
    /// Those of a table that `--labels` has taken.
    label_columns: Vec<usize>,
    /// The array that was asked for, as `FILE:NAME`.
    chosen: Option<String>,
}

/// What a command wants of labels.
#[derive(Clone, Copy)]
pub(crate) enum Labelling<'a> {
    None,
    /// Those that the flags name, if they name any.
    IfNamed(&'a TrainingArgs),
    /// Those, or else an image folder's classes.
    Needed(&'a TrainingArgs),
}

/// An input, the rows that are to feed it, and how they are to be prepared.
type Feed<'a> = (&'a Input, Array, Recipe);

impl Given {
    pub(crate) fn read(model: &Model, args: &ModelArgs, labelling: Labelling) -> Result<Self> {
        let saved = match args.data.raw {
            true => Preprocessing::of(&model.file).unwrap_or_default().without_recipes(),
            false => Preprocessing::of(&model.file)?,
        };
        let training = match labelling {
            Labelling::None => None,
            Labelling::IfNamed(training) | Labelling::Needed(training) => Some(training),
        };
        let named = training.and_then(|training| training.labels.as_deref()).into_iter().flat_map(|it| it.split(','));
        let hints = args.data.hints(named.chain(saved.inputs.values().flat_map(|it| &it.columns).map(String::as_str)));
        let sources = args.inputs.iter().map(|flag| split(&model.inputs, flag)).collect::<Result<Vec<_>>>()?;
        let mut files = sources.iter().map(|(_, path)| File::open(path, &hints)).collect::<Result<Vec<_>>>()?;
        let are_needed = matches!(labelling, Labelling::Needed(_));
        let labels = training.map(|training| labels::find(training, &mut files, &hints, &saved.classes, are_needed));
        let (labels, classes) = labels.transpose()?.flatten().unzip();

        let paths = files.iter().map(|file| &file.path).chain(labels.iter().map(|it| &it.path)).cloned().collect();
        let mut preprocessing = saved.clone().without_recipes();
        let classes = classes.filter(|classes| !classes.is_empty());
        let has_text_labels = classes.is_some();
        preprocessing.classes = classes.unwrap_or(preprocessing.classes);
        let mut given =
            Self { inputs: Vec::new(), labels, has_text_labels, paths, preprocessing, image_files: Vec::new() };
        let mut feeds = Vec::new();
        for ((input, _), file) in sources.into_iter().zip(&files) {
            feeds.extend(given.feeds_from(file, input, model, &args.data, &saved)?);
        }
        given.check_flags(&args.data, &feeds)?;
        let scaled = scaled_inputs(&args.data, &feeds)?;
        for (input, array, recipe) in feeds {
            let recipe = if scaled.contains(&input.name) { recipe.scaled_by(&args.data) } else { recipe };
            given.feed_by(input, array, recipe)?;
        }
        Ok(given)
    }

    /// What `file` has for the model, or for the one input that it was `named` for.
    fn feeds_from<'a>(
        &mut self,
        file: &File,
        named: Option<&'a Input>,
        model: &'a Model,
        args: &DataArgs,
        saved: &Preprocessing,
    ) -> Result<Vec<Feed<'a>>> {
        let candidates = named.map_or(&model.inputs[..], std::slice::from_ref);
        let recipe_of = |input: &Input| saved.inputs.get(&input.name).cloned().unwrap_or_default();
        let in_file = || format!("in `{}`", file.path.display());
        match &file.contents {
            DataFile::Table(table) => {
                let own = candidates.iter().map(|input| Some((input, table.find(&input.name).ok()??)));
                if let Some(own) = own.collect::<Option<Vec<_>>>().filter(|own| own.len() > 1) {
                    let feed = |(input, column)| {
                        Ok((
                            input,
                            file.array(tables::numbers(table, &[column], input)?, Kind::Table),
                            recipe_of(input),
                        ))
                    };
                    return own.into_iter().map(feed).collect();
                }
                let input = only(candidates, &file.path)?;
                let mut recipe = recipe_of(input);
                let rows = tables::features(table, &file.label_columns, input, args, &mut recipe);
                let rows =
                    rows.map_err(|it| if it.is::<poptorch_data::DataError>() { it } else { it.context(in_file()) })?;
                Ok(vec![(input, file.array(rows, Kind::Table), recipe)])
            }
            DataFile::Images(images) => {
                let input = only(candidates, &file.path)?;
                let mut recipe = recipe_of(input);
                // A model that was trained on bytes as they are has no divisor, and must not get one now.
                let usual = (input.dtype.is_float() && !recipe.of_pixels).then_some(255.0);
                (recipe.crop, recipe.divide_by) = (args.crop.or(recipe.crop), recipe.divide_by.or(usual));
                let rows = images::pixels(images, input, &mut recipe)?;
                self.image_files = images.files().iter().map(|path| path.display().to_string()).collect();
                Ok(vec![(input, file.array(rows, Kind::Images), recipe)])
            }
            _ => {
                let pairs = assign(candidates, &file.path, self.usable_arrays(file, named.is_some(), model))?;
                let feed = |(input, array): (&'a Input, Array)| {
                    let recipe = recipe_of(input).for_array(&array, args)?;
                    Ok((input, array, recipe))
                };
                pairs.into_iter().map(feed).collect()
            }
        }
    }

    /// Those of `file`, but for the labels, and for what the model stores itself.
    fn usable_arrays(&self, file: &File, is_named: bool, model: &Model) -> Vec<Array> {
        let mut arrays = file.chosen_arrays();
        let is_labels =
            |array: &Array| self.labels.as_ref().is_some_and(|it| it.path == file.path && it.key == array.key);
        // An autoencoder's labels are its input.
        if arrays.len() > 1 {
            arrays.retain(|array| !is_labels(array) || model.inputs.iter().any(|input| is_for(array, input)));
        }
        let stored: Vec<_> = model.file.initialised_inputs().filter(|_| !is_named).collect();
        for array in arrays.extract_if(.., |array| stored.iter().any(|&name| array.key.as_deref() == Some(name))) {
            tracing::warn!(
                "{} is not used, as the model stores a value for that input; to replace a weight, \
                 use --weights with --partial-weights",
                harmless(&array.origin())
            );
        }
        arrays
    }

    /// A flag that nothing heeds is a mistake.
    fn check_flags(&self, args: &DataArgs, feeds: &[Feed]) -> Result<()> {
        let has = |kind| feeds.iter().map(|(_, array, _)| array).chain(&self.labels).any(|array| array.kind == kind);
        match (args.table_flag().filter(|_| !has(Kind::Table)), args.crop.filter(|_| !has(Kind::Images))) {
            (Some(flag), _) => Err(wrong_call(format!("{flag} applies only to tables; leave it out"))),
            (_, Some(_)) => Err(wrong_call("--crop applies only to image files; leave it out")),
            _ => Ok(()),
        }
    }

    /// Gives `input` the values of `array` as they are.
    pub(crate) fn feed(&mut self, input: &Input, mut array: Array) -> Result<()> {
        array.rows = conform::conform(&array, input, &Recipe::default())?;
        self.add(input, array)
    }

    fn feed_by(&mut self, input: &Input, mut array: Array, mut recipe: Recipe) -> Result<()> {
        array.check_readable()?;
        let is_pixels = array.is_pixels() && input.dtype.is_float();
        if is_pixels && !recipe.of_pixels && recipe.scaling().is_none() {
            tracing::warn!(
                "{} holds bytes, which input `{}` gets as they are, from 0 to 255; if the model wants 0 to 1, add \
                 --divide-by 255",
                harmless(&array.origin()),
                harmless(&input.name)
            );
        }
        array.rows = conform::conform(&array, input, &recipe)?;
        recipe.of_pixels = is_pixels;
        if recipe != Recipe::default() {
            self.preprocessing.inputs.insert(input.name.clone(), recipe);
        }
        self.add(input, array)
    }

    fn add(&mut self, input: &Input, array: Array) -> Result<()> {
        if self.get(&input.name).is_some() {
            return Err(wrong_call(format!("input `{}` is given twice; keep one --input for it", input.name)));
        }
        self.inputs.push((input.name.clone(), array));
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Rows> {
        self.inputs.iter().find(|(known, _)| known == name).map(|(_, array)| &array.rows)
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

    /// Reads all of every input.
    pub(crate) fn tensors(&self) -> Result<Vec<(&str, Tensor)>> {
        self.inputs.iter().map(|(name, array)| Ok((name.as_str(), array.rows.read()?))).collect()
    }

    pub(crate) fn dataset(&self) -> Result<Dataset> {
        let arrays = self.inputs.iter().map(|(name, array)| (name, array.rows.clone()));
        Dataset::new(arrays).with_context(|| format!("in {}", self.origins()))
    }

    /// Where the inputs are from, for messages.
    pub(crate) fn origins(&self) -> String {
        self.inputs.iter().map(|(_, array)| array.origin()).collect::<Vec<_>>().join(" and ")
    }
}

impl Array {
    /// Where it is from, for messages.
    pub(crate) fn origin(&self) -> String {
        let noun = if self.kind == Kind::Table { "column" } else { "array" };
        let key = self.key.as_ref().map_or_else(String::new, |key| format!("{noun} `{key}` of "));
        format!("{key}`{}`", self.path.display())
    }

    /// Fails if it holds what no tensor can, in which case its type says nothing.
    fn check_readable(&self) -> Result<()> {
        if self.rows.in_memory().is_none() {
            self.rows.select(&[])?;
        }
        Ok(())
    }

    /// How a message about a row of it is to be understood.
    pub(crate) fn counting(&self) -> &'static str {
        if self.kind == Kind::Table { ", whose rows of data count from 0" } else { "" }
    }

    fn is_pixels(&self) -> bool {
        self.rows.dtype() == DType::U8
    }
}

impl File {
    fn open(path: &Path, hints: &TableHints) -> Result<Self> {
        let (path, chosen) = file_and_key(path);
        let (contents, chosen) = (DataFile::open(path, hints)?, chosen.map(String::from));
        let file = Self { path: path.into(), contents, label_columns: Vec::new(), chosen };
        if let Some(key) = file.chosen.as_ref().filter(|_| file.chosen_arrays().is_empty()) {
            let held = Some(keys(&file.arrays())).filter(|held| !held.is_empty());
            bail!(
                "`{}` has no array `{key}`; {}",
                path.display(),
                held.map_or("give its name alone".into(), |held| format!("choose among {held}"))
            );
        }
        Ok(file)
    }

    fn array(&self, rows: Rows, kind: Kind) -> Array {
        Array { rows, kind, path: self.path.clone(), key: None }
    }

    fn chosen_arrays(&self) -> Vec<Array> {
        self.arrays().into_iter().filter(|array| self.chosen.is_none() || array.key == self.chosen).collect()
    }

    /// None, if it is a table or images.
    fn arrays(&self) -> Vec<Array> {
        let named =
            |(key, rows): &(String, Rows)| Array { key: Some(key.clone()), ..self.array(rows.clone(), Kind::Array) };
        match &self.contents {
            DataFile::Arrays(Contents::Single(rows)) => vec![self.array(rows.clone(), Kind::Array)],
            DataFile::Arrays(Contents::Named(arrays)) => arrays.iter().map(named).collect(),
            _ => Vec::new(),
        }
    }
}

/// The inputs that the flags scale: the only one of floats, or else those of them that get pixels.
fn scaled_inputs(args: &DataArgs, feeds: &[Feed]) -> Result<Vec<String>> {
    let Some(flag) = args.scaling_flag() else { return Ok(Vec::new()) };
    let floats = || feeds.iter().filter(|(input, ..)| input.dtype.is_float());
    let is_alone = floats().count() == 1;
    let scaled = floats().filter(|(_, array, _)| is_alone || array.is_pixels()).map(|(input, ..)| input.name.clone());
    match scaled.collect::<Vec<_>>() {
        scaled if scaled.is_empty() => Err(wrong_call(format!(
            "{flag} needs data for one input of floats, or pixels among several; leave it out, and scale the files"
        ))),
        scaled => Ok(scaled),
    }
}

fn keys(arrays: &[Array]) -> String {
    listed(arrays.iter().filter_map(|array| array.key.as_ref()))
}

/// The first few `names`, for a message.
pub(crate) fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 20;
    let mut names = names.into_iter();
    let first = names.by_ref().take(SHOWN).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
