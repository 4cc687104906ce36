//! The searches for crashes that take too long for CI: the fuzzer, and valgrind.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::rust::Workspace;
use crate::step::{probe, run, step};

/// Fuzzes the parsers that `args` name, or all, each for a minute unless the first is a number of seconds.
pub(crate) fn fuzz(workspace: &Workspace, python: &Path, args: &[OsString]) -> Result<()> {
    let version = probe(workspace.cargo("fuzz").arg("--version"));
    ensure!(version.is_some(), "cargo-fuzz is not installed; run `cargo install --locked cargo-fuzz`");
    let seconds = args.first().and_then(|first| first.to_str()?.parse::<u32>().ok());
    let (folder, wanted) = (workspace.target().join("fuzz"), &args[usize::from(seconds.is_some())..]);
    let samples = workspace.root().join("tests/python/samples.py");
    step("samples", || run(Command::new(python).arg(samples).arg(folder.join("corpus"))))?;
    let corpus = |parser: &OsString| folder.join("corpus").join(parser);
    let all = fs::read_dir(folder.join("corpus"))?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    for parser in if wanted.is_empty() { &all } else { wanted } {
        ensure!(all.contains(parser), "there is no parser {parser:?}; the parsers are {all:?}");
        let mut fuzzer = workspace.cargo("fuzz");
        fuzzer.args("run parsers --dev --sanitizer none --features libfuzzer --fuzz-dir tests/fuzz".split(' '));
        fuzzer.arg("--target-dir").arg(&folder).arg(corpus(parser)).env("FUZZ_PARSER", parser);
        fuzzer.args(["--", "-timeout=10", "-rss_limit_mb=4000", "-max_len=8192"]);
        fuzzer.arg(format!("-max_total_time={}", seconds.unwrap_or(60)));
        fuzzer.arg(format!("-artifact_prefix={}-", folder.join(parser).display()));
        step(&format!("fuzz {}", parser.display()), || run(&mut fuzzer))?;
    }
    Ok(())
}

/// Runs the tests of the crates that use `unsafe` under memcheck.
pub(crate) fn valgrind(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    ensure!(probe(Command::new("valgrind").arg("--version")).is_some(), "valgrind is not installed; install it");
    // Workers spin, which starves the others unless valgrind has threads take turns.
    let flags = "'--quiet', '--error-exitcode=99', '--fair-sched=yes'";
    let suppressions = format!("--suppressions={}", workspace.root().join("xtask/valgrind.supp").display());
    let runner = format!("target.'cfg(all())'.runner = ['valgrind', {flags}, {suppressions:?}]");
    let mut test = workspace.cargo("test");
    test.args("--package poptorch-kernels --package poptorch-engine --lib --tests --no-fail-fast".split(' '));
    // Valgrind's processor cannot flush subnormals.
    test.args(["--config", &runner, "--", "--skip", "subnormals_are_zero"]);
    step("valgrind", || run(test.args(args)))
}
