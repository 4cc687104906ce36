//! The diagnostic options.

use std::fs;

use poptorch_compiler::{Builder, Compiler, DType, DotCheck, Error, Graph, Options, Sgd, StepIo};
use tempfile::tempdir;

use crate::{Progress, files, infer, line, ones};

#[test]
fn each_compilation_is_drawn_at_each_stage_that_it_has() {
    let folder = tempdir().unwrap();
    let (logs, cache) = (folder.path().join("new/logs"), folder.path().join("cache"));
    let cached = Options::default().with_cache_dir(cache);
    infer(&line(0.5).options(cached.clone()).build().unwrap(), 1);
    let mut options = cached.with_log_dir(&logs).with_scheduler_dump_dir(&logs);
    options.set("dotChecks", "ALL").unwrap();
    let mut session = line(0.5).optimizer(Sgd::new(0.1)).options(options).build().unwrap();
    infer(&session, 1);
    session.train(&StepIo::new().input("x", &ones(1))).unwrap();

    let shared = [".txt", "_Final.dot", "_Fwd0.dot", "_Fwd1.dot", "_MainLoops.dot", "_PreAlias.dot"];
    let mut expected = ["inference_0", "training_1"].map(|stem| shared.map(|end| format!("{stem}{end}"))).concat();
    expected.insert(7, "training_1_Bwd0.dot".into());
    assert_eq!(files(&logs), expected);
    let read = |name: &str| fs::read_to_string(logs.join(name)).unwrap();
    assert!(read("training_1_Bwd0.dot").contains("new w") && !read("training_1_Fwd1.dot").contains("new w"));
    assert_eq!(read("training_1.txt").parse::<Graph>().unwrap().updates().len(), 1);
}

#[test]
fn a_drawing_has_the_chosen_ops_and_escapes_names() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1, 2]).unwrap();
    let first = g.relu(x).unwrap();
    g.set_label(Some("a\"]; b\\N\n&lt;"));
    let second = g.tanh(first).unwrap();
    let y = g.relu(second).unwrap();
    g.output("y", y).unwrap();
    for (shows_names, label) in [(false, ""), (true, r#"\na\"]; b\\N\n&amp;lt;"#)] {
        let folder = tempdir().unwrap();
        let options = Options::default().with_log_dir(folder.path()).with_model_name("../my model");
        let options = options.with_dot_check(DotCheck::Fwd0).with_first_dot_op(1).with_final_dot_op(2);
        infer(&Compiler::new(g.graph().clone()).options(options.with_dot_op_names(shows_names)).build().unwrap(), 1);
        let expected = format!(
            "digraph {{\n  op1 [shape=box, label=\"1. tanh{label}\"];\n  t1 -> op1;\n  op1 -> t2;\n  \
             t1 [label=\"f32[1,2]\"];\n  t2 [label=\"f32[1,2]\"];\n}}\n"
        );
        assert_eq!(fs::read_to_string(folder.path().join(".._my_model_0_Fwd0.dot")).unwrap(), expected);
    }
}

#[test]
fn a_dump_that_cannot_be_written_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let options = Options::default().with_log_dir(file.path()).with_dot_check(DotCheck::Final);
    let result = line(0.5).options(options).build().unwrap().infer(&StepIo::new().input("x", &ones(1)));
    assert!(matches!(result, Err(Error::Dump { .. })));
}

#[test]
fn without_an_engine_dumps_are_written_and_nothing_runs() {
    let folder = tempdir().unwrap();
    let options = Options::default().with_log_dir(folder.path()).with_dot_check(DotCheck::Final);
    let mut session = line(0.5).optimizer(Sgd::new(0.1)).options(options.with_compile_engine(false)).build().unwrap();
    assert_eq!(session.train(&StepIo::new().input("x", &ones(1))), Err(Error::NoEngine));
    assert_eq!(files(folder.path()), ["training_0_Final.dot"]);
    assert_eq!(session.weight("w").unwrap().values::<f32>().unwrap(), [2.0, 3.0]);
}

#[test]
fn progress_rises_to_its_total_once_for_each_program() {
    let progress = Progress::default();
    let options = progress.watch(Options::default().with_progress_total(60));
    let mut session = line(0.5).optimizer(Sgd::new(0.1)).options(options).build().unwrap();
    for _ in 0..2 {
        session.train(&StepIo::new().input("x", &ones(1))).unwrap();
    }
    assert_eq!(progress.take(), [0, 10, 20, 30, 40, 50, 60].map(|done| (done, 60)));
}
