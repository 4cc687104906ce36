//! Installing the last commit in each way that users do, and doing the main job with it outside the checkout.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::rust::Workspace;
use crate::step::{probe, run, step};

/// Trains a module in both of the package's ways, and checks that it is the installed package that does so.
const PYTHON_JOB: &str = "
import sys, poptorch, torch
assert poptorch.__file__.startswith(sys.argv[1]), poptorch.__file__
class Model(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.mse_loss(super().forward(x), x[:, :2])
model, x = Model(4, 2), torch.randn(8, 4)
torch.testing.assert_close(torch.compile(model, backend='poptorch')(x), model(x))
trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
losses = [trainer(x).item() for _ in range(30)]
assert losses[-1] < losses[0] / 2, losses
";

struct Installs<'a> {
    workspace: &'a Workspace,
    python: &'a Path,
    folder: PathBuf,
    is_optimised: bool,
}

/// Without `is_optimised`, the builds take a few minutes in all.
pub(crate) fn check(workspace: &Workspace, python: &Path, is_optimised: bool) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let installs = Installs { workspace, python, folder: folder.path().into(), is_optimised };
    run(installs.command("git").args(["clone", "--quiet"]).arg(workspace.root()).arg("clone"))?;
    let url = format!("file://{}", folder.path().join("clone").display());
    step("cargo install --git", || installs.install_command("from-git", &["--git", &url, "poptorch-cli"]))?;
    step("cargo package", || installs.install_crates())?;
    step("the wheel", || installs.install_wheel())?;
    step("pip install git+URL", || installs.install_package("from-url", format!("git+{url}").as_ref()))
}

impl Installs<'_> {
    fn install_command(&self, root: &str, source: &[&str]) -> Result<()> {
        run(self.command("cargo").args(["install", "--root", root]).args(source))?;
        let model = self.folder.join("clone/crates/poptorch-cli/tests/fixtures/linear.onnx");
        fs::write(self.folder.join("data.csv"), "a,b,kind\n1,0,up\n0,1,left\n-1,-1,down\n")?;
        let poptorch = |line: &str, model: &Path| {
            run(self.command(self.folder.join(root).join("bin/poptorch")).args(line.split(' ')).arg(model))
        };
        poptorch("train --input data.csv --labels kind --steps 99 --lr 0.1 --json --save trained.onnx", &model)?;
        poptorch("run --input data.csv --output out.csv", "trained.onnx".as_ref())?;
        let table = fs::read_to_string(self.folder.join("out.csv"))?;
        let labels = table.lines().filter_map(|line| line.split(',').next());
        ensure!(labels.eq(["label", "up", "left", "down"]), "the model has not learnt its three rows:\n{table}");
        Ok(())
    }

    /// The unpacked crates stand in for the registry's.
    fn install_crates(&self) -> Result<()> {
        let mut package = self.command("cargo");
        package.args(["package", "--no-verify", "--manifest-path", "clone/Cargo.toml"]);
        run(package.args(self.workspace.published().flat_map(|(name, _)| ["--package", name])))?;
        let mut source = Vec::new();
        for (name, version) in self.workspace.published() {
            let folder = format!("{name}-{version}");
            run(self.command("tar").arg("-xzf").arg(self.target().join(format!("package/{folder}.crate"))))?;
            source.extend(match name {
                "poptorch-cli" => ["--path".into(), folder],
                _ => ["--config".into(), format!("patch.crates-io.{name}.path={:?}", self.folder.join(folder))],
            });
        }
        self.install_command("from-crates", &source.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn install_wheel(&self) -> Result<()> {
        let mut build = self.command(self.python);
        build.args(["-m", "maturin", "build", "--release", "--out", "wheels"]);
        run(build.args(["--manifest-path", "clone/crates/poptorch-py/Cargo.toml"]))?;
        let wheel = fs::read_dir(self.folder.join("wheels"))?.next().context("maturin wrote no wheel")??;
        self.install_package("from-wheel", wheel.path().as_ref())
    }

    /// PyTorch comes from the tests' environment.
    fn install_package(&self, name: &str, source: &OsStr) -> Result<()> {
        ensure!(probe(self.command(self.python).args(["-m", "pip", "--version"])).is_some(), "there is no pip");
        let site = self.folder.join(name);
        run(self.command(self.python).args(["-m", "pip", "install", "--no-deps", "--target"]).arg(&site).arg(source))?;
        run(self.command(self.python).args(["-c", PYTHON_JOB]).arg(&site).env("PYTHONPATH", &site))
    }

    /// The builds share one, so that other people's crates are compiled once. It is not kept, as `cargo install --git`
    /// would take an earlier commit's crates for this one's.
    fn target(&self) -> PathBuf {
        self.folder.join("target")
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env("CARGO_TARGET_DIR", self.target());
        command.envs((!self.is_optimised).then_some(("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")));
        command
    }
}
