//! The project's chores, the same on a laptop and in CI. `cargo xtask help` lists them.
#![forbid(unsafe_code)]

mod architecture;
mod hunt;
mod installs;
mod package;
mod python;
mod rust;
mod step;
mod venv;

use std::ffi::OsString;
use std::process::ExitCode;
use std::{env, panic, thread};

use anyhow::Result;

use crate::python::Python;
use crate::rust::Workspace;
use crate::step::step;

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  ci                     Everything: lint, test, lint-python, test-python
  lint                   rustfmt, clippy, rustdoc and architecture
  architecture           Check the crates' layers, and where unsafe code is allowed
  test [ARGS]            cargo test --workspace ARGS
  lint-python            ruff on all Python, mypy on all but the tests
  test-python [ARGS]     Build poptorch and run pytest ARGS (by default, all of tests/python)
  onnx-cases [PATTERN]   Build poptorch and run the onnx package's node cases, or those that match
  torch-ops [PATTERN]    Build poptorch and run the samples in PyTorch's op_db, or those of the ops that match
  damage [COUNT]         Build poptorch and give it damaged files, by default 10,000
  fuzz [SECONDS] [NAME]  Fuzz each parser, or those that are named, with cargo-fuzz
  valgrind [FILTER]      Run the tests of the kernels and the engine under valgrind
  installs [--quick]     Install the last commit in each way that users do, and use it; --quick does not optimise
  python SCRIPT [ARGS]   Build poptorch for release and run a script, with the command's path in POPTORCH_BIN
  bench [ARGS]           Time poptorch against its peers, and rewrite docs/performance.md; see `bench --help`
  develop                Build poptorch, so that the Python environment can import it from this checkout
  wheel                  Build the Python package's wheel, in the target folder's wheels/
  venv                   Make the Python environment and print the path of its interpreter

The Python commands need Python 3.11 or later (python3, or the one named by PYTHON). On first use they install
tests/python/requirements.txt into the target folder, which takes several gigabytes.";

fn main() -> ExitCode {
    run(&env::args_os().skip(1).collect::<Vec<_>>()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(args: &[OsString]) -> Result<ExitCode> {
    let (command, args) = args.split_first().map_or((None, args), |(command, args)| (command.to_str(), args));
    let workspace = Workspace::find()?;
    match (command, args) {
        (Some("ci"), []) => step("all checks", || ci(&workspace))?,
        (Some("lint"), []) => workspace.lint()?,
        (Some("architecture"), []) => workspace.check_architecture()?,
        (Some("test"), _) => workspace.test(args)?,
        (Some("lint-python"), []) => Python::set_up(&workspace)?.lint()?,
        (Some("test-python"), _) => Python::set_up(&workspace)?.test(args)?,
        (Some("onnx-cases"), _) => Python::set_up(&workspace)?.run_cases("node_cases.py", args)?,
        (Some("torch-ops"), _) => Python::set_up(&workspace)?.run_cases("package/op_samples.py", args)?,
        (Some("damage"), _) => Python::set_up(&workspace)?.run_cases("damaged_files.py", args)?,
        (Some("fuzz"), _) => hunt::fuzz(&workspace, Python::set_up(&workspace)?.interpreter(), args)?,
        (Some("valgrind"), _) => hunt::valgrind(&workspace, args)?,
        (Some("installs"), _) if args.iter().all(|flag| flag == "--quick") => {
            installs::check(&workspace, Python::set_up(&workspace)?.interpreter(), args.is_empty())?;
        }
        (Some("bench"), _) => Python::set_up(&workspace)?.bench(args)?,
        (Some("develop"), []) => _ = Python::set_up(&workspace)?.develop("dev")?,
        (Some("wheel"), []) => Python::set_up(&workspace)?.build_wheel()?,
        (Some("python"), [_, ..]) => Python::set_up(&workspace)?.run_script(args)?,
        (Some("venv"), []) => println!("{}", Python::set_up(&workspace)?.interpreter().display()),
        (Some("help" | "--help" | "-h"), []) => println!("{USAGE}"),
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn ci(workspace: &Workspace) -> Result<()> {
    // A missing Python is better found now than after the Rust checks.
    venv::SystemPython::find()?;
    let (rust, python) = thread::scope(|scope| {
        // Installing mostly waits for downloads, and mypy has one thread.
        let python = scope.spawn(|| Python::set_up(workspace).and_then(|python| python.lint().map(|()| python)));
        let rust = workspace.lint().and_then(|()| workspace.test(&[]));
        (rust, python.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
    });
    let python = rust.and(python)?;
    python.test(&["--numprocesses=2".into(), "--dist=loadfile".into()])
}
