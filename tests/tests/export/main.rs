//! Graphs written as ONNX files and read back, and weights as safetensors files.

mod data_file;
mod graphs;
mod ops;
mod weights;

use poptorch_compiler::{Graph, Tensor};
use poptorch_onnx::{Export, OnnxError, OnnxModel};
use poptorch_tests::assert_close;

type Given<'a> = [(&'a str, Tensor)];

/// The graph of the file that `export` writes.
fn read_back(export: &Export) -> Result<Graph, OnnxError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    export.save(&path).inspect_err(|_| assert_eq!(folder.path().read_dir().unwrap().count(), 0))?;
    Ok(OnnxModel::open(&path).and_then(|model| model.graph()).unwrap_or_else(|error| panic!("{error}")))
}

/// Checks that `graph` gives the same outputs for `given` after it has been exported and imported.
fn assert_survives(case: &str, graph: &Graph, given: &Given) {
    let copy = read_back(&Export::new(graph)).unwrap_or_else(|error| panic!("{error}\n{case}"));
    let is_taken = |(name, _): &&(&str, Tensor)| copy.inputs().any(|(_, input)| input.name == *name);
    let taken: Vec<_> = given.iter().filter(is_taken).cloned().collect();
    let found = copy.evaluate(&taken).unwrap_or_else(|error| panic!("{error}\n{case}\n{copy}")).outputs;
    let expected = graph.evaluate(given).unwrap().outputs;
    assert!(found.iter().map(|(name, _)| name).eq(expected.iter().map(|(name, _)| name)), "{case}");
    found.iter().zip(&expected).for_each(|((name, found), (_, expected))| {
        assert_close(&format!("{name} of\n{case}\n"), found, expected);
    });
}
