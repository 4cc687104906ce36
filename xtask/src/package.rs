//! The Python package, installed so that it runs from the checkout.
//!
//! `maturin develop` would compile every crate again, as it builds with other features than the tests do.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::step::run;

pub(crate) const PACKAGE: &str = "crates/poptorch-py/python/poptorch";
pub(crate) const EXAMPLES: &str = "crates/poptorch-py/examples";

/// Writes what an editable install would: the path of the source, and the entry points of its `pyproject.toml`.
const REGISTER: &str = r#"
import pathlib, sys, sysconfig, tomllib
source, site = pathlib.Path(sys.argv[1]).parent, pathlib.Path(sysconfig.get_path("purelib"))
groups = tomllib.loads((source.parent / "pyproject.toml").read_text())["project"]["entry-points"]
lines = [line for group, points in groups.items() for line in [f"[{group}]", *map(" = ".join, points.items())]]
record = site / "poptorch-0.dist-info"
record.mkdir(exist_ok=True)
(record / "METADATA").write_text("Metadata-Version: 2.1\nName: poptorch\nVersion: 0\n")
(record / "entry_points.txt").write_text("\n".join(lines))
(site / "poptorch.pth").write_text(str(source))
"#;

pub(crate) fn install_in_place(root: &Path, module: &Path, interpreter: &Path) -> Result<()> {
    let package = root.join(PACKAGE);
    let installed = package.join(if cfg!(windows) { "_core.pyd" } else { "_core.abi3.so" });
    // Writing over the old file would crash the processes that have it loaded.
    let partial = installed.with_extension(format!("{}.so", std::process::id()));
    fs::copy(module, &partial)
        .and_then(|_| fs::rename(&partial, &installed))
        .with_context(|| format!("cannot write {}", installed.display()))?;
    run(Command::new(interpreter).args(["-c", REGISTER]).arg(package))
}
