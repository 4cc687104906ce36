//! Checking and running the project's Python. The tools' settings are in `pyproject.toml`.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::rust::Workspace;
use crate::step::{run, step};
use crate::venv::SystemPython;

pub(crate) struct Python<'a> {
    workspace: &'a Workspace,
    interpreter: PathBuf,
}

impl<'a> Python<'a> {
    pub(crate) fn set_up(workspace: &'a Workspace) -> Result<Self> {
        let folder = workspace.target().join("venv");
        let requirements = workspace.root().join("tests/python/requirements.txt");
        let interpreter = step("Python environment", || SystemPython::find()?.environment(&folder, &requirements))?;
        Ok(Self { workspace, interpreter })
    }

    pub(crate) fn interpreter(&self) -> &Path {
        &self.interpreter
    }

    pub(crate) fn lint(&self) -> Result<()> {
        step("ruff check", || run(self.tool("ruff").args(["check", "--no-cache"])))?;
        step("ruff format", || run(self.tool("ruff").args(["format", "--check", "--no-cache"])))?;
        step("mypy", || {
            let sources = python_files(&self.workspace.root().join("benchmarks"))?;
            if sources.is_empty() {
                eprintln!("benchmarks/ holds no Python to check");
                return Ok(());
            }
            let cache = self.workspace.target().join("mypy-cache");
            run(self.tool("mypy").args(["--strict", "--cache-dir"]).arg(cache).args(sources))
        })
    }

    pub(crate) fn test(&self, args: &[OsString]) -> Result<()> {
        let binary = self.workspace.build_command("dev")?;
        let cache = format!("cache_dir={}", self.workspace.target().join("pytest-cache").display());
        step("pytest", || run(self.tool("pytest").args(["-o", &cache]).args(args).env("POPTORCH_BIN", binary)))
    }

    pub(crate) fn run_node_cases(&self, args: &[OsString]) -> Result<()> {
        let (binary, script) = (self.workspace.build_command("dev")?, "tests/python/node_cases.py");
        let script = self.workspace.root().join(script);
        step("node cases", || run(self.command().arg(script).args(args).env("POPTORCH_BIN", binary)))
    }

    /// Runs in the caller's directory, so that relative paths mean what the caller meant.
    pub(crate) fn run_script(&self, args: &[OsString]) -> Result<()> {
        let binary = self.workspace.build_command("release")?;
        step("script", || run(self.command().args(args).env("POPTORCH_BIN", binary)))
    }

    fn tool(&self, module: &str) -> Command {
        let mut command = self.command();
        command.args(["-m", module]).current_dir(self.workspace.root());
        command
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.interpreter);
        command.env("ORT_DISABLE_TELEMETRY", "1");
        command
    }
}

fn python_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "py"));
    files.sort();
    Ok(files)
}
