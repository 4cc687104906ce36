//! The Python environment, made once and kept in the target folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::step::{probe, run};

/// The oldest Python that the pinned packages support.
const OLDEST_MINOR_VERSION: u32 = 11;

/// The interpreter that the environment is made from.
pub(crate) struct SystemPython {
    program: OsString,
    minor_version: u32,
}

impl SystemPython {
    pub(crate) fn find() -> Result<Self> {
        let program = env::var_os("PYTHON").unwrap_or("python3".into());
        let cure = format!("install Python 3.{OLDEST_MINOR_VERSION} or later, or set PYTHON to the path of one");
        let name = program.display();
        let minor_version = probe(Command::new(&program).args(["-c", "import sys; print(sys.version_info[1])"]))
            .and_then(|text| text.parse().ok())
            .with_context(|| format!("cannot run `{name}`; {cure}"))?;
        ensure!(minor_version >= OLDEST_MINOR_VERSION, "`{name}` is too old; {cure}");
        ensure!(
            probe(Command::new(&program).args(["-c", "import ensurepip, venv"])).is_some(),
            "`{name}` cannot make virtual environments; on Debian and Ubuntu, run `apt-get install python3-venv`"
        );
        Ok(Self { program, minor_version })
    }

    /// Makes an environment in `folder`, unless one with these requirements is there. Returns its interpreter.
    pub(crate) fn environment(&self, folder: &Path, requirements: &Path) -> Result<PathBuf> {
        let pins = read(requirements)?;
        // An environment holds its own absolute path, so a moved one is stale too.
        let key = format!("Python 3.{} in {}\n{pins}", self.minor_version, folder.display());
        let interpreter = folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
        make_once(folder, &key, &interpreter, || {
            run(Command::new(&self.program).args(["-m", "venv"]).arg(folder))?;
            run(&mut pip_install(&interpreter, requirements))
        })?;
        Ok(interpreter)
    }
}

/// Installs exactly the `requirements`, without their dependencies, into a `folder` for `PYTHONPATH`.
pub(crate) fn install_beside(interpreter: &Path, folder: &Path, requirements: &Path) -> Result<()> {
    let version = probe(Command::new(interpreter).arg("--version")).unwrap_or_default();
    make_once(folder, &format!("{version}\n{}", read(requirements)?), folder, || {
        run(pip_install(interpreter, requirements).args(["--no-deps", "--target"]).arg(folder))
    })
}

fn read(requirements: &Path) -> Result<String> {
    fs::read_to_string(requirements).with_context(|| format!("cannot read {}", requirements.display()))
}

fn pip_install(interpreter: &Path, requirements: &Path) -> Command {
    let mut pip = Command::new(interpreter);
    // Compiling every module ahead takes longer than compiling the few that get imported.
    pip.args(["-m", "pip", "install", "--no-compile", "--disable-pip-version-check", "--progress-bar=off"]);
    pip.arg("--requirement").arg(requirements).stdout(io::stderr());
    pip
}

/// Has `make` fill an empty `folder`, unless it once finished under the same `key` and its `product` is still there.
fn make_once(folder: &Path, key: &str, product: &Path, make: impl FnOnce() -> Result<()>) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    // A second xtask waits here, rather than clearing a folder that the first is still filling.
    let lock = File::create(folder.with_extension("lock"))?;
    lock.lock()?;

    let stamp = folder.join("finished");
    if product.exists() && fs::read_to_string(&stamp).is_ok_and(|made| made == key) {
        return Ok(());
    }
    // The stamp goes first and comes back last, so an interruption at any point leaves none.
    if stamp.exists() {
        fs::remove_file(&stamp)?;
    }
    fs::remove_dir_all(folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    fs::create_dir(folder)?;
    make()?;
    Ok(fs::write(stamp, key)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_environment_with_the_same_key_is_kept() {
        let target = tempfile::tempdir().unwrap();
        let folder = target.path().join("venv");
        let product = folder.join("python");
        let is_made = |key, succeeds: bool| {
            let mut made = false;
            let result = make_once(&folder, key, &product, || {
                made = true;
                File::create_new(&product)?;
                ensure!(succeeds);
                Ok(())
            });
            assert_eq!(result.is_ok(), succeeds);
            made
        };
        assert!(is_made("a", false), "new");
        assert!(is_made("a", true), "half made");
        assert!(!is_made("a", true), "finished");
        assert!(is_made("b", false), "other requirements");
        assert!(is_made("a", true), "half replaced");
        fs::remove_file(&product).unwrap();
        assert!(is_made("a", true), "interpreter gone");
    }
}
