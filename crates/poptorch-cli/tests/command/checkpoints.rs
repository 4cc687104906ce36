//! `--checkpoint` and `--resume`.

use std::fs;

use crate::folder::Folder;

const TRAIN: &str = "train linear.onnx --input data.npz --labels y --batch-size 4 --save out.onnx --log log.jsonl";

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
