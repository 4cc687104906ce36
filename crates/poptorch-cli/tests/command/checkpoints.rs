//! `--checkpoint` and `--resume`.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use crate::folder::Folder;

const TRAIN: &str = "train linear.onnx --input data.npz --labels y --batch-size 4 --save out.onnx --log log.jsonl";

#[test]
fn a_run_that_is_killed_and_resumed_leaves_the_files_of_one_that_never_was() {
    let (plain, killed) = (Folder::new(), Folder::new());
    let line = format!("{TRAIN} --checkpoint c --checkpoint-every 3 --resume --steps");
    let checkpoint = || fs::read(killed.path("c")).ok();
    for pause in 0..6 {
        let before = checkpoint();
        let mut child = killed.command(&format!("{line} 1000000000")).stdout(Stdio::null()).spawn().unwrap();
        while checkpoint() == before {
            assert!(child.try_wait().unwrap().is_none());
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_micros(700 * pause));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let logs = killed.contents().into_iter().filter(|(name, _)| name.starts_with("log.jsonl.partial"));
    let steps = logs.map(|(_, text)| text.iter().filter(|&&byte| byte == b'\n').count()).max().unwrap() + 5;
    assert!(killed.json(&format!("{line} {steps}"))["resumed_from"].as_u64().unwrap() >= 18);
    plain.run(&format!("{line} {steps}"), 0);
    for name in ["out.onnx", "log.jsonl", "c"] {
        assert!(killed.contents()[name] == plain.contents()[name], "{name}");
    }
}

#[test]
fn resuming_goes_on_counting_up_to_the_same_total() {
    let folder = Folder::new();
    let line = format!("{TRAIN} --checkpoint c --resume --validate 0.2");
    let first = folder.json(&format!("{line} --steps 3"));
    let finished = folder.contents();
    fs::remove_file(folder.path("out.onnx")).unwrap();
    let again = folder.json(&format!("{line} --steps 3"));
    assert_eq!([&again["loss"], &again["validation_loss"]], [&first["loss"], &first["validation_loss"]]);
    assert!(folder.contents() == finished);

    for (flags, status, expected) in [
        ("--steps 2", 2, "at step 3, past the 2"),
        ("--steps 5 --lr 0.5", 1, "learningRate is 0.001 there and 0.5 here"),
        ("--steps 5 --freeze bias", 1, "`bias`"),
    ] {
        let stderr = folder.run(&format!("{line} {flags}"), status).1;
        assert!(stderr.contains(expected) && folder.contents() == finished, "{stderr}");
    }
    fs::remove_file(folder.path("log.jsonl")).unwrap();
    folder.run(&format!("{line} --steps 5"), 0);
    let log = fs::read_to_string(folder.path("log.jsonl")).unwrap();
    assert!(log.lines().map(|line| &line[..10]).eq(["{\"step\": 4", "{\"step\": 5"]), "{log}");
}

#[test]
fn a_checkpoint_needs_a_path_of_its_own() {
    let folder = Folder::new();
    let before = folder.contents();
    for (flags, status, expected) in [
        ("--resume", 2, "--checkpoint"),
        ("--checkpoint-every 2", 2, "--checkpoint"),
        ("--checkpoint linear.onnx", 2, "would overwrite `linear.onnx`"),
        ("--checkpoint out.onnx", 2, "would overwrite `out.onnx`"),
        ("--checkpoint nowhere/c", 1, "does not exist"),
        ("--checkpoint x.npy --resume", 1, "not a checkpoint"),
    ] {
        let stderr = folder.run(&format!("{TRAIN} {flags}"), status).1;
        assert!(stderr.contains(expected) && folder.contents() == before, "{flags}: {stderr}");
    }
}
