//! Checking and running the project's Python. The tools' settings are in `pyproject.toml`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::package::{self, EXAMPLES, PACKAGE};
use crate::rust::Workspace;
use crate::step::{run, step};
use crate::venv::{self, SystemPython};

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
            let cache = self.workspace.target().join("mypy-cache");
            run(self.tool("mypy").args(["--strict", "--cache-dir"]).arg(cache).args(["benchmarks", PACKAGE, EXAMPLES]))
        })
    }

    /// Builds everything, makes `import poptorch` work in the environment, and returns the path of the command.
    pub(crate) fn develop(&self, profile: &str) -> Result<PathBuf> {
        let products = self.workspace.build(profile)?;
        package::install_in_place(self.workspace.root(), &products.module, &self.interpreter)?;
        Ok(products.command)
    }

    pub(crate) fn test(&self, args: &[OsString]) -> Result<()> {
        let with_mpi = self.workspace.build_with_mpi()?.map(|path| ("POPTORCH_MPI_BIN", path));
        let binary = self.develop("dev")?;
        let cache = format!("cache_dir={}", self.workspace.target().join("pytest-cache").display());
        step("pytest", || {
            run(self.tool("pytest").args(["-o", &cache]).args(args).env("POPTORCH_BIN", binary).envs(with_mpi))
        })
    }

    /// Runs one of the scripts in `tests/python` that go through many cases.
    pub(crate) fn run_cases(&self, script: &str, args: &[OsString]) -> Result<()> {
        let (binary, path) = (self.develop("dev")?, self.workspace.root().join("tests/python").join(script));
        step(script, || run(self.command().arg(path).args(args).env("POPTORCH_BIN", binary)))
    }

    /// Runs in the caller's directory, so that relative paths mean what the caller meant.
    pub(crate) fn run_script(&self, args: &[OsString]) -> Result<()> {
        let binary = self.develop("release")?;
        step("script", || run(self.command().args(args).env("POPTORCH_BIN", binary)))
    }

    pub(crate) fn bench(&self, args: &[OsString]) -> Result<()> {
        let (scripts, peers) = (self.workspace.root().join("benchmarks"), self.workspace.target().join("peers"));
        step("Python peers", || venv::install_beside(&self.interpreter, &peers, &scripts.join("requirements.txt")))?;
        let rust_peers = self.workspace.build_rust_peers()?;
        self.develop("release")?;
        let mut compare = self.command();
        compare.arg(scripts.join("compare.py")).args(args).env("PYTHONPATH", peers).env("RUST_PEERS", rust_peers);
        step("benchmark", || run(&mut compare))
    }

    pub(crate) fn build_wheel(&self) -> Result<()> {
        let mut build = self.tool("maturin");
        build.args(["build", "--release", "--manifest-path", "crates/poptorch-py/Cargo.toml"]);
        step("wheel", || run(&mut build))
    }

    fn tool(&self, module: &str) -> Command {
        let mut command = self.command();
        command.args(["-m", module]).current_dir(self.workspace.root());
        command
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.interpreter);
        // The packages are installed without bytecode, so each process would compile PyTorch's source again.
        command.env("ORT_DISABLE_TELEMETRY", "1").env_remove("PYTHONDONTWRITEBYTECODE");
        command
    }
}
