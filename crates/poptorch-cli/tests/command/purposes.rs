//! With any session option, a command is either right or refuses.

use poptorch_data::{Contents, read_tensors};
use poptorch_tensor::Tensor;

use crate::folder::Folder;

const RUN: &str = "run fixed.onnx --input x.npy --output out.npz";
const TRAIN: &str = "train linear.onnx --input data.npz --labels y --save new.onnx";
const BENCH_TRAINING: &str = "bench linear.onnx --optimizer sgd";

/// The flags for settings that are separated by spaces.
fn flags(settings: &str) -> String {
    settings.split_whitespace().map(|setting| format!(" --option {setting}")).collect()
}

#[test]
fn options_that_do_not_suit_the_command_are_refused_by_key() {
    let folder = Folder::new();
    let before = folder.contents();
    let runs = &[RUN, "run linear.onnx --input x.npy --output out.npz"][..];
    let trainings = &[TRAIN, "demo", BENCH_TRAINING][..];
    // The first setting of each row is the one at fault.
    for (commands, settings, cure) in [
        (runs, "output_mode=Final device_iterations=2", "leave it out"),
        (runs, "output_mode=Sum device_iterations=2", "leave it out"),
        (runs, "output_mode=EveryN device_iterations=2 output_return_period=2", "leave it out"),
        (runs, "output_mode=Sum", "leave it out"),
        (runs, "input_group_size=2 replication_factor=2", "leave it out"),
        (runs, "device_iterations=4", "--batch-size"),
        (runs, "replication_factor=7", "--batch-size"),
        (&[RUN, TRAIN, "demo"], "syntheticDataMode=Zeros", "poptorch bench"),
        (&[RUN, "bench linear.onnx"], "gradient_accumulation=2", "only to training"),
        (&[RUN, TRAIN], "updatableNamedBuffers=mean", "leave it out"),
        (trainings, "constantWeights=true", "only to inference"),
        (trainings, "device_iterations=2", "leave it at 1"),
    ] {
        let key = format!("`{}`", settings.split_once('=').unwrap().0);
        for command in commands {
            let line = format!("{command}{}", flags(settings));
            let stderr = folder.run(&line, 2).1;
            assert!(stderr.contains(&key) && stderr.contains(cure), "{line}\n{stderr}");
            assert!(folder.contents() == before, "{line} changed a file");
        }
    }
}

#[test]
fn run_gives_every_row_once_with_iterations_and_replicas() {
    let folder = Folder::new();
    let x: Vec<_> = (0..32_u8).map(|at| f32::from(at * 7 % 32)).collect();
    folder.save("x16.npy", &[16, 2], &x);
    let y: Vec<_> = x.chunks(2).flat_map(|x| [x[0], x[1], x[1] - x[0] + 1.0]).collect();
    let expected = Contents::Named(vec![("y".into(), Tensor::new([16, 3], &y).unwrap())]);
    for model in ["fixed.onnx", "linear.onnx", "linear.onnx --batch-size 1", "fixed.onnx --batch-size 2"] {
        for settings in [
            "device_iterations=2 output_mode=All",
            "replication_factor=2 syntheticDataMode=Off",
            "device_iterations=2 replication_factor=2 constantWeights=true",
        ] {
            let line = format!("run {model} --input x16.npy --output out.npz{}", flags(settings));
            folder.run(&line, 0);
            assert_eq!(read_tensors(folder.path("out.npz")).unwrap(), expected, "{line}");
        }
    }
}

#[test]
fn the_batch_size_of_bench_is_per_replica_and_micro_batch() {
    let folder = Folder::new();
    for (call, settings, batch_size, step_rows) in [
        ("linear.onnx", "device_iterations=2", 1, 2),
        ("linear.onnx --batch-size 4", "replication_factor=2", 4, 8),
        ("linear.onnx --input x.npy", "device_iterations=4", 6, 24),
        ("centred.onnx", "device_iterations=3 replication_factor=2 output_mode=Sum", 4, 24),
        ("fixed.onnx --input x.npy", "replication_factor=4 input_group_size=2", 4, 8),
        ("fixed.onnx --batch-size 3", "device_iterations=2 syntheticDataMode=Zeros", 3, 6),
        ("linear.onnx --batch-size 4 --optimizer sgd", "gradient_accumulation=2", 4, 8),
    ] {
        let report = folder.json(&format!("bench {call} --steps 3 --per-op{}", flags(settings)));
        assert_eq!([&report["batch_size"], &report["rows_per_step"]], [batch_size, step_rows], "{call} {settings}");
    }
    let stderr = folder.run("bench linear.onnx --steps 1 --input x.npy --option syntheticDataMode=Zeros", 0).1;
    assert!(stderr.contains("warning:") && stderr.contains("`syntheticDataMode`"), "{stderr}");
}

#[test]
fn divergence_under_a_loss_scale_names_the_scale() {
    let folder = Folder::new();
    folder.save("large.npy", &[6, 2], &[1e10_f32; 12]);
    folder.save("targets.npy", &[6, 3], &[0.0_f32; 18]);
    let data = "linear.onnx --input large.npy --labels targets.npy --optimizer sgd";
    // The weights are checked after the last step, and the loss in each.
    for command in ["train --save m --steps 1", "train --save m --steps 3", "bench --steps 3"] {
        let checked = format!("{command} {data} --loss-scaling 1e30 --option enableFloatingPointChecks=true");
        assert!(folder.run(&checked, 1).1.contains("--loss-scaling"), "{checked}");
        let stderr = folder.run(&format!("{command} {data} --loss-scaling 1e30"), 1).1;
        assert!(stderr.contains("--loss-scaling"), "{command}: {stderr}");
        let stderr = folder.run(&format!("{command} {data} --lr 1e30"), 1).1;
        assert!(stderr.contains("lower") && !stderr.contains("--loss-scaling"), "{command}: {stderr}");
    }
}
