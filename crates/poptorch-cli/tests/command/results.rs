//! What each command gives when all is well.

use std::{fs, io};

use poptorch_data::{Contents, read_tensors};
use poptorch_tensor::Tensor;
use serde_json::Value;

use crate::folder::{Folder, LABELS, X};

const TRAIN: &str = "train linear.onnx --input data.npz --labels y --save new.onnx";

/// What the models compute, by hand.
fn logits() -> Vec<f32> {
    X.chunks(2).flat_map(|x| [x[0], x[1], x[1] - x[0] + 1.0]).collect()
}

#[test]
fn run_gives_every_row_however_they_are_batched() {
    let folder = Folder::new();
    folder.save("doubles.npy", &[6, 2], &X.map(f64::from));
    folder.save("a=b.npy", &[6, 2], &X);
    let expected = Contents::Named(vec![("y".into(), Tensor::new([6, 3], &logits()).unwrap())]);
    for call in [
        "linear.onnx --input x.npy",
        "linear.onnx --input x=doubles.npy",
        "linear.onnx --input a=b.npy",
        "linear.onnx --input x=a=b.npy --device cpu --threads 3 --option enable_fusion=false",
        "linear.onnx --input data.npz --batch-size 4",
        "linear.onnx --input data.npz --shape x=1,2",
        "fixed.onnx --input x.npy",
        "fixed.onnx --input x.npy --batch-size 6",
    ] {
        let report = folder.json(&format!("run {call} --output out.npz"));
        assert_eq!(read_tensors(folder.path("out.npz")).unwrap(), expected, "{call}");
        assert_eq!(report["outputs"]["y"]["shape"], Value::from([6, 3]), "{call}");
        fs::remove_file(folder.path("out.npz")).unwrap();
    }
}

#[test]
fn train_logs_each_step_and_saves_what_it_learnt() {
    let folder = Folder::new();
    let before = folder.contents().len();
    let report = folder.json(&format!("{TRAIN} --steps 5 --lr 0.1 --log log.jsonl"));
    let log = fs::read_to_string(folder.path("log.jsonl")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.iter().map(|line| line["step"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert_eq!(folder.contents().len(), before + 2);

    let row_loss = |(z, label): (&[f32], i64)| z.iter().map(|z| z.exp()).sum::<f32>().ln() - z[label as usize];
    let first = logits().chunks(3).zip(LABELS).map(row_loss).sum::<f32>() / 6.0;
    assert!((lines[0]["loss"].as_f64().unwrap() - f64::from(first)).abs() < 1e-5, "{log}");
    let again = folder.json("train new.onnx --input x.npy --labels y.npy --save new.onnx");
    assert!(again["loss"].as_f64() < report["loss"].as_f64(), "{again} after {report}");
}

#[test]
fn standard_error_has_only_warnings_unless_more_is_asked_for() {
    let folder = Folder::new();
    assert_eq!(folder.run(TRAIN, 0).1, "");
    let traces = folder.run(&format!("{TRAIN} --verbose --threads 1"), 0).1;
    assert!(["threads = 1", "compile", "time.busy"].iter().all(|part| traces.contains(part)), "{traces}");
    for (level, status, expected) in [("INFO", 0, "compile"), ("loud", 2, "POPTORCH_LOG_LEVEL")] {
        let output = folder.command(TRAIN).env("POPTORCH_LOG_LEVEL", level).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected), "{level}");
    }
    let (_, warnings) = folder.run("train two_heads.onnx --input data.npz --input side=x.npy --labels y --save m", 0);
    assert!(warnings.contains("warning: the loss does not depend on `gain`"), "{warnings}");
}

#[test]
fn closed_pipes_do_not_stop_the_work() {
    let folder = Folder::new();
    let closed = || io::pipe().unwrap().1;
    let status = folder.command(&format!("{TRAIN} --epochs 3 --verbose")).stdout(closed()).stderr(closed()).status();
    assert_eq!(status.unwrap().code(), Some(0));
    assert!(folder.path("new.onnx").exists());
    assert_eq!(folder.command("bench gone.onnx").stderr(closed()).status().unwrap().code(), Some(1));
}

#[test]
fn bench_makes_up_what_is_missing() {
    let folder = Folder::new();
    for (call, mode, rows) in [
        ("linear.onnx", "inference", 1),
        ("fixed.onnx", "inference", 4),
        ("fixed.onnx --input x.npy", "inference", 4),
        ("fixed.onnx --batch-size 9", "inference", 9),
        ("two_heads.onnx --shape side=5,7", "inference", 5),
        ("two_heads.onnx --input side=x.npy", "inference", 6),
        ("linear.onnx --optimizer adamw", "training", 32),
        ("linear.onnx --optimizer lamb --batch-size 2 --accumulate 3", "training", 2),
        ("linear.onnx --optimizer sgd --labels y.npy", "training", 6),
        ("linear.onnx --optimizer sgd --loss output:y --batch-size 2", "training", 2),
        ("centred.onnx --optimizer sgd --momentum 0.9 --input data.npz --labels y", "training", 4),
    ] {
        let report = folder.json(&format!("bench {call} --steps 7 --per-op"));
        assert_eq!((&report["mode"], &report["batch_size"]), (&mode.into(), &rows.into()), "{call}");
        assert_eq!(report["steps"], 7, "{call}");
        assert!(["median_ms", "compile_ms"].iter().all(|&key| report[key].as_f64() > Some(0.0)), "{report}");
        assert!(report["peak_bytes"].as_u64() >= Some(9 * 4), "{report}");
        assert!(report["per_op"][0]["median_ms"].is_f64(), "{report}");
    }
}

#[test]
fn the_demo_reaches_97_percent_and_credits_its_data() {
    let report = Folder::new().json("demo");
    assert!(report["test_accuracy"].as_f64() >= Some(0.97), "{report}");
    assert_eq!((&report["rows"], &report["test_rows"]), (&1438.into(), &359.into()));
    assert!(report["data"].as_str().unwrap().contains("Alpaydin"));
}
