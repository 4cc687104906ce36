//! Feeds arbitrary bytes to every parser, and uses what they accept. Any error is fine; a panic or a hang is a bug.
//!
//! `cargo xtask fuzz` searches for those. Each input that has shown one is kept in `findings/PARSER/`, for the test.
#![forbid(unsafe_code)]

use std::error::Error;
use std::num::NonZeroU16;
use std::ops::ControlFlow;

use poptorch_compiler::{
    Builder, Compiler, DType, Dim, Graph, Options, ReducedAxes, Sgd, Shape, StepIo, Tensor, TensorType,
};
use poptorch_data::{Container, Contents, DataFile, Dataset, Framing, TableHints, read_rows, read_weights};
use poptorch_onnx::{ModelSummary, OnnxModel};
use poptorch_train::{Checkpoints, Length, Training};
use tempfile::NamedTempFile;

type Outcome = Result<(), Box<dyn Error>>;
/// Reads some bytes, and uses them.
pub type Parser = fn(&[u8]) -> Outcome;

/// Stands between the parts of a checkpoint or an executable, whose frame and checksum are then made to suit.
const BETWEEN_PARTS: &[u8] = b"\n--part--\n";
/// A sound model that is larger may rightly take long to run.
const MOST_ELEMENTS: usize = 1 << 14;

/// The parser called `name`.
pub fn parser(name: &str) -> Option<Parser> {
    Some(match name {
        "onnx" => onnx,
        "arrays" | "tables" | "images" => data,
        "weights" => |bytes| Ok(read_weights(file(bytes)?, |name| name.len() < 8).map(drop)?),
        "checkpoint" => checkpoint,
        "executable" => executable,
        "graph" => |bytes| run(str::from_utf8(bytes)?.parse()?),
        "options" => options,
        _ => return None,
    })
}

fn file(bytes: &[u8]) -> Result<NamedTempFile, Box<dyn Error>> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    Ok(file)
}

fn onnx(bytes: &[u8]) -> Outcome {
    let file = file(bytes)?;
    let model = OnnxModel::open(&file).inspect_err(|_| drop(ModelSummary::without_data(&file)))?;
    drop((model.summary(), model.state_dict(), model.training_warnings().count(), model.graph_for_training_in_f32()));
    run(model.graph()?)
}

fn run(graph: Graph) -> Outcome {
    let sizes = |dims: &[Dim]| dims.iter().map(|dim| dim.size().unwrap_or(2)).collect::<Shape>();
    let types: Vec<_> = graph.inputs().map(|(_, it)| (&*it.name, TensorType::new(it.dtype, sizes(&it.dims)))).collect();
    let fixed = graph.specialise(&types)?;
    let mut tensors = fixed.nodes().flat_map(|(_, node)| node.outputs()).filter_map(|&tensor| fixed.ty(tensor));
    if tensors.any(|ty| ty.shape.elements() > MOST_ELEMENTS) {
        return Ok(());
    }
    let zeros = types.into_iter().map(|(name, ty)| Ok((name, Tensor::zeros(ty)?)));
    let zeros = zeros.collect::<Result<Vec<_>, Box<dyn Error>>>()?;
    let session = Compiler::new(graph.clone()).options(Options::default().with_threads(1)).build()?;
    Ok(session.infer(&zeros.iter().map(|(name, value)| (*name, value)).collect::<StepIo>()).map(drop)?)
}

fn data(bytes: &[u8]) -> Outcome {
    let (file, mut hints) = (file(bytes)?, TableHints::default());
    hints.names.push("label".into());
    match DataFile::open(&file, &hints)? {
        DataFile::Table(table) => {
            let columns = table.data_columns();
            drop((table.find("label"), columns.last().map(|&last| table.labels(last))));
            Ok(table.numbers(&columns[..columns.len().min(2)], DType::F32).map(drop)?)
        }
        DataFile::Images(images) if images.size()?.iter().product::<usize>() <= MOST_ELEMENTS => {
            let framing = Framing::new(NonZeroU16::try_from(3)?, NonZeroU16::try_from(5)?);
            Ok(images.pixels(framing).and(images.pixels(framing.cropped(0.8).grey())).map(drop)?)
        }
        DataFile::Arrays(_) => match read_rows(&file, 0)? {
            Contents::Single(rows) => Ok(rows.cast(DType::I16, "it")?.read().map(drop)?),
            Contents::Named(arrays) => Ok(Dataset::new(arrays)?.select(&[0]).map(drop)?),
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

fn options(bytes: &[u8]) -> Outcome {
    let (description, mut options) = (file(bytes)?, Options::default());
    options.set("device", "ipu-model")?;
    options.set("ipu_version", &format!("ipu:{}", description.path().display()))?;
    drop(Compiler::new(line()?).options(options).build());
    let options = Options::from_toml(str::from_utf8(bytes)?)?;
    let again = Options::from_toml(&options.to_toml()).expect("what is written can be read");
    assert_eq!(again.to_toml(), options.to_toml());
    Ok(())
}

/// The bytes as they are if they have the `magic`, and otherwise their parts in a sound frame.
fn framed(bytes: &[u8], magic: [u8; 8]) -> Result<NamedTempFile, Box<dyn Error>> {
    let (file, mut rest, mut parts) = (file(bytes)?, bytes, Vec::new());
    while let Some(end) = rest.windows(BETWEEN_PARTS.len()).position(|window| window == BETWEEN_PARTS) {
        parts.push(&rest[..end]);
        rest = &rest[end + BETWEEN_PARTS.len()..];
    }
    if !bytes.starts_with(&magic) {
        Container::new(magic, 1).write(file.path(), &[&parts[..], &[rest]].concat())?;
    }
    Ok(file)
}

/// The run of the committed checkpoint.
fn checkpoint(bytes: &[u8]) -> Outcome {
    let (file, mut g) = (framed(bytes, *b"POPTCKP\0")?, Builder::new());
    let x = g.input("x", DType::F32, [Dim::Any, 1.into()])?;
    let w = g.weight("w", Tensor::new([1, 1], &[0.5_f32])?)?;
    g.matmul(x, w).and_then(|y| g.output("y", y))?;
    let inputs = Dataset::new([("x", Tensor::new([7, 1], &[1.0_f32, -2.0, 0.5, 3.0, -1.0, 2.0, 0.25])?)])?;
    let training =
        Training::new(g.finish(), inputs).labels(Tensor::new([7], &[2.0_f32, -3.0, 1.5, 5.0, -2.5, 4.0, 0.0])?);
    let training = training.optimizer(Sgd::new(0.05).momentum(0.5)).options(Options::default().with_threads(1));
    let mut trainer = training.checkpoints(Checkpoints::new(file.path()).resume()).prepare()?;
    Ok(trainer.run(Length::Steps(u64::MAX), |_| ControlFlow::Break(())).map(drop)?)
}

fn executable(bytes: &[u8]) -> Outcome {
    let mut session =
        Compiler::new(line()?).optimizer(Sgd::new(0.5)).options(Options::default().with_threads(1)).build()?;
    session.load_executable(framed(bytes, *b"POPTEXE\0")?)?;
    let x = Tensor::new([1, 2], &[1.0_f32; 2])?;
    Ok(session.infer(&StepIo::new().input("x", &x)).and(session.train(&StepIo::new().input("x", &x))).map(drop)?)
}

/// The model of the committed executable.
fn line() -> Result<Graph, Box<dyn Error>> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
    let w = g.weight("w", Tensor::new([2], &[2.0_f32, 3.0])?)?;
    let offset = g.constant(Tensor::new([2], &[0.5_f32, -0.5])?);
    let y = g.mul(x, w).and_then(|product| g.add(product, offset))?;
    let loss = g.mul(y, y).and_then(|square| g.reduce_mean(square, [], ReducedAxes::Drop))?;
    g.output("y", y).and_then(|()| g.set_loss(loss))?;
    Ok(g.finish())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn sound_files_get_all_the_way_through() {
        for (name, path) in [
            ("onnx", "../crates/poptorch-cli/tests/fixtures/deep.onnx"),
            ("arrays", "../crates/poptorch-data/tests/fixtures/types.npz"),
            ("checkpoint", "../crates/poptorch-train/tests/fixtures/version_1.checkpoint"),
            ("executable", "fixtures/version-1.poptorch"),
            ("graph", "../crates/poptorch-passes/tests/schedules/batch_norm_inference.txt"),
            ("options", "../crates/poptorch-options/tests/fixtures/version-1.toml"),
        ] {
            let bytes = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap();
            parser(name).unwrap()(&bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }

    /// A finding whose name begins with `sound` is a file that must be read. Any other must be refused.
    #[test]
    fn each_finding_is_read_or_refused() {
        for folder in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/findings")).unwrap().map(Result::unwrap) {
            let parser = parser(folder.file_name().to_str().unwrap()).unwrap();
            for file in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
                let (outcome, path) = (parser(&fs::read(file.path()).unwrap()), file.path());
                let is_sound = file.file_name().to_str().unwrap().starts_with("sound");
                assert_eq!(outcome.is_ok(), is_sound, "{}: {outcome:?}", path.display());
            }
        }
    }
}
