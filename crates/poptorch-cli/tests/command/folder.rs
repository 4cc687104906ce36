//! A scratch folder with small models and data, in which the command runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use poptorch_data::{write_npy, write_npz};
use poptorch_tensor::{Element, Tensor};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const X: [f32; 12] = [1.0, 0.0, 0.0, 1.0, 2.0, 3.0, -1.0, 1.0, 0.5, 0.0, 0.0, -2.0];
pub(crate) const LABELS: [i64; 6] = [0, 1, 2, 2, 0, 1];

pub(crate) struct Folder(TempDir);

impl Folder {
    /// Holds the models of `fixtures`, `x.npy`, `y.npy`, and `data.npz` with both.
    pub(crate) fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap() {
            let file = file.unwrap();
            fs::write(folder.0.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        let (x, y) = (folder.save("x.npy", &[6, 2], &X), folder.save("y.npy", &[6], &LABELS));
        write_npz(folder.path("data.npz"), [("x", &x), ("y", &y)]).unwrap();
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn save<T: Element>(&self, name: &str, shape: &[usize], values: &[T]) -> Tensor {
        let tensor = Tensor::new(shape, values).unwrap();
        write_npy(self.path(name), &tensor).unwrap();
        tensor
    }

    /// The loss of each step in the `log` that training wrote.
    pub(crate) fn losses(&self, log: &str) -> Vec<f64> {
        let loss = |line: &str| serde_json::from_str::<Value>(line).unwrap()["loss"].as_f64().unwrap();
        fs::read_to_string(self.path(log)).unwrap().lines().map(loss).collect()
    }

    /// Every file, by name.
    pub(crate) fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let files = fs::read_dir(self.0.path()).unwrap().map(Result::unwrap);
        files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())).collect()
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_poptorch"));
        command.args(line.split_whitespace()).current_dir(self.0.path()).env_remove("POPTORCH_LOG_LEVEL");
        command
    }

    /// Checks the exit status, and returns standard output and standard error.
    pub(crate) fn run(&self, line: &str, status: i32) -> (String, String) {
        let Output { status: found, stdout, stderr } = self.command(line).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(found.code(), Some(status), "{line}\n{stderr}");
        (stdout, stderr)
    }

    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"), 0).0).unwrap()
    }
}
