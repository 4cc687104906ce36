//! Replicas, and what the command does under a launcher that it cannot use. The Python tests run it under `mpirun`.

use poptorch_data::read_safetensors;

use crate::folder::{Folder, LABELS, X};

const TRAIN: &str = "train linear.onnx --optimizer sgd --lr 0.3 --no-shuffle --epochs 3";
const DATA: &str = "--input data.npz --labels y";

fn assert_same_weights(folder: &Folder, found: &str, expected: &str) {
    let [found, expected] = [found, expected].map(|name| {
        let tensors = read_safetensors(folder.path(name)).unwrap();
        tensors.iter().flat_map(|(_, value)| value.values::<f32>().unwrap().to_vec()).collect::<Vec<_>>()
    });
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?} is not {expected:?}");
}

#[test]
fn replicas_follow_the_combined_batch() {
    let folder = Folder::new();
    let report = folder.json(&format!("{TRAIN} {DATA} --batch-size 1 --replicas 4 --save four.safetensors"));
    assert_eq!([&report["steps"], &report["replicas"], &report["ranks"]], [6, 4, 1]);
    folder.run(&format!("{TRAIN} {DATA} --batch-size 4 --save one.safetensors"), 0);
    assert_same_weights(&folder, "four.safetensors", "one.safetensors");
    let timed = folder.json("bench linear.onnx --optimizer sgd --batch-size 4 --replicas 3 --accumulate 2 --steps 1");
    assert_eq!(timed["rows_per_step"], 24);
}

#[test]
fn replicas_that_share_no_weight_train_models_of_their_own() {
    let folder = Folder::new();
    folder.run(&format!("{TRAIN} {DATA} --batch-size 3 --replicas 2 --per-replica * --save own.safetensors"), 0);
    for (half, name) in ["own.safetensors", "own.group1.safetensors"].into_iter().enumerate() {
        folder.save("x.npy", &[3, 2], &X[6 * half..][..6]);
        folder.save("y.npy", &[3], &LABELS[3 * half..][..3]);
        folder.run(&format!("{TRAIN} --input x.npy --labels y.npy --save half.safetensors"), 0);
        assert_same_weights(&folder, name, "half.safetensors");
    }
    for (flags, expected) in [
        ("--per-replica head.*", "--per-replica matches nothing"),
        ("--per-replica bias --replica-group-size 3", "groups of 3 replicas, but there are 2"),
    ] {
        let stderr = folder.run(&format!("{TRAIN} {DATA} --replicas 2 --save out.onnx {flags}"), 2).1;
        assert!(stderr.contains(expected), "{stderr}");
    }
}

#[test]
fn several_ranks_never_work_as_copies() {
    let folder = Folder::new();
    let (before, train) = (folder.contents(), format!("{TRAIN} {DATA} --save out.onnx"));
    let commands =
        [("run linear.onnx --input x.npy --output out.npz", "only `poptorch train`"), (&train, "--features mpi")];
    for (line, cure) in commands.into_iter().take(if cfg!(feature = "mpi") { 1 } else { 2 }) {
        for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"] {
            let output = folder.command(line).env(variable, "2").output().unwrap();
            let stderr = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(2) && stderr.contains(variable) && stderr.contains(cure), "{stderr}");
        }
    }
    assert!(
        folder.run(&format!("{train} --option num_distributed_processes=2"), 2).1.contains("nothing connects them")
    );
    assert!(folder.contents() == before);
    let alone = folder.command(&train).env("OMPI_COMM_WORLD_SIZE", "1").env("SLURM_NTASKS", "8").output().unwrap();
    assert!(alone.status.success());
}
