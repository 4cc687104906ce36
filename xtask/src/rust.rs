//! Checking, testing and building the Rust workspace.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Message, Metadata, MetadataCommand};

use crate::architecture;
use crate::step::{probe, run, step};

/// With an example the dependencies have the features that they have in tests, and are built only once.
const DEV_TARGETS: [&str; 6] = ["--workspace", "--lib", "--bin", "poptorch", "--example", "train"];
const WITH_MPI: &str = "--features=poptorch-cli/mpi";

pub(crate) struct Workspace(Metadata);

/// The files that the Python tests use.
pub(crate) struct Products {
    pub(crate) command: PathBuf,
    pub(crate) module: PathBuf,
}

impl Workspace {
    pub(crate) fn find() -> Result<Self> {
        let mut metadata = MetadataCommand::new().no_deps().exec()?;
        // pytest refuses a cache path with `..` in it, and a second spelling would remake the Python environment.
        let target = &mut metadata.target_directory;
        if target.iter().any(|part| part == "..") {
            fs::create_dir_all(&target)?;
            *target = target.canonicalize_utf8()?;
        }
        Ok(Self(metadata))
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.workspace_root.as_std_path()
    }

    /// Where cargo builds, which follows `CARGO_TARGET_DIR`.
    pub(crate) fn target(&self) -> &Path {
        self.0.target_directory.as_std_path()
    }

    /// The name and version of each crate that is for a registry.
    pub(crate) fn published(&self) -> impl Iterator<Item = (&str, String)> {
        let packages = self.0.workspace_packages().into_iter().filter(|package| package.publish.is_none());
        packages.map(|package| (package.name.as_str(), package.version.to_string()))
    }

    pub(crate) fn lint(&self) -> Result<()> {
        for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
            let version = probe(self.cargo(subcommand).arg("--version"));
            ensure!(version.is_some(), "{component} is not installed; run `rustup component add {component}`");
        }
        step("rustfmt", || run(self.cargo("fmt").args(["--all", "--check"])))?;
        for features in [None].into_iter().chain(has_mpi().then_some(Some(WITH_MPI))) {
            let mut clippy = self.cargo("clippy");
            clippy.args(["--workspace", "--all-targets"]).args(features).args(["--", "-D", "warnings"]);
            step(if features.is_some() { "clippy (with MPI)" } else { "clippy" }, || run(&mut clippy))?;
        }
        step("rustdoc", || {
            run(self.cargo("doc").args(["--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "-D warnings"))
        })?;
        step("the benchmarks' Rust", || {
            run(self.for_rust_peers("fmt").arg("--check"))?;
            run(self.for_rust_peers("clippy").args(["--", "-D", "warnings"]))
        })?;
        self.check_architecture()
    }

    pub(crate) fn check_architecture(&self) -> Result<()> {
        step("architecture", || architecture::check(&self.0))
    }

    pub(crate) fn test(&self, args: &[OsString]) -> Result<()> {
        step("cargo test", || run(self.cargo("test").arg("--workspace").args(args)))
    }

    /// Builds the `poptorch` command and the Python package's native module.
    pub(crate) fn build(&self, profile: &str) -> Result<Products> {
        step(&format!("build poptorch ({profile})"), || {
            let mut build = self.cargo("build");
            match profile {
                "dev" => build.args(DEV_TARGETS),
                _ => build.args(["--package", "poptorch-cli", "--package", "poptorch-py", "--profile", profile]),
            };
            let output = build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output()?;
            ensure!(output.status.success(), "building poptorch failed ({})", output.status);
            let file_of = |target: &str| {
                let file = Message::parse_stream(&output.stdout[..]).find_map(|message| match message {
                    Ok(Message::CompilerArtifact(made)) if made.target.name == target => {
                        made.filenames.first().cloned()
                    }
                    _ => None,
                });
                file.map(PathBuf::from).with_context(|| format!("cargo did not say where it put {target}"))
            };
            Ok(Products { command: file_of("poptorch")?, module: file_of("poptorch_py")? })
        })
    }

    /// Builds the command with the feature `mpi`, if MPI is installed, and returns the path of a copy.
    ///
    /// The next build without the feature puts the usual command back in its place.
    pub(crate) fn build_with_mpi(&self) -> Result<Option<PathBuf>> {
        if !has_mpi() {
            return Ok(None);
        }
        step("build poptorch (with MPI)", || run(self.cargo("build").args(DEV_TARGETS).arg(WITH_MPI)))?;
        let [built, copy] = ["poptorch", "poptorch-mpi"].map(|name| self.target().join("debug").join(name));
        fs::copy(built, &copy).with_context(|| format!("cannot write {}", copy.display()))?;
        Ok(Some(copy))
    }

    /// Builds the program that runs rten and tract, and returns its path.
    pub(crate) fn build_rust_peers(&self) -> Result<PathBuf> {
        step("Rust peers", || run(self.for_rust_peers("build").arg("--release")))?;
        Ok(self.target().join("rust-peers/release/rust-peers"))
    }

    fn for_rust_peers(&self, subcommand: &str) -> Command {
        let mut cargo = self.cargo(subcommand);
        cargo.current_dir(self.root().join("benchmarks/rust-peers"));
        cargo.env("CARGO_TARGET_DIR", self.target().join("rust-peers"));
        cargo
    }

    pub(crate) fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        // A relative target folder would otherwise move with the working directory.
        cargo.arg(subcommand).current_dir(self.root()).env("CARGO_TARGET_DIR", self.target());
        cargo
    }
}

fn has_mpi() -> bool {
    let is_found = probe(Command::new("mpicc").arg("--version")).is_some();
    if !is_found {
        eprintln!("note: there is no `mpicc`, so the feature `mpi` is not checked; `.ci/run` installs it on Debian");
    }
    is_found
}
