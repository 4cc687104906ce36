//! `poptorch profile`.

use poptorch_model::Advice;
use serde_json::Value;

use crate::folder::Folder;

fn number(json: &Value, key: &str) -> u64 {
    json[key].as_u64().unwrap_or_else(|| panic!("{key} is {}", json[key]))
}

fn numbers(json: &Value, key: &str) -> Vec<u64> {
    json[key].as_array().unwrap().iter().map(|value| value.as_u64().unwrap()).collect()
}

#[test]
fn the_figures_add_up_on_each_target() {
    let folder = Folder::new();
    for (flags, tiles, clock) in
        [("", 1472, 1.325e9), ("--ipu-version ipu1", 1216, 1.6e9), ("--ipu-version ipu21 --tiles 7", 7, 1.5e9)]
    {
        let json = folder.json(&format!("profile linear.onnx --batch-size 100 {flags}"));
        let kinds = ["compute", "exchange", "sync", "host"].map(|kind| number(&json, &format!("{kind}_cycles")));
        let (cycles, tile_bytes) = (number(&json, "cycles"), numbers(&json, "tile_bytes"));
        assert_eq!((&json["fits"], &json["counted"]), (&true.into(), &false.into()), "{flags}");
        assert_eq!(kinds.iter().sum::<u64>(), cycles, "{flags}");
        assert_eq!(json["ops"].as_array().unwrap().iter().map(|op| number(op, "cycles")).sum::<u64>(), cycles);
        assert_eq!(json["seconds"], cycles as f64 / clock, "{flags}");
        assert_eq!((tile_bytes.len(), tile_bytes.iter().max()), (tiles, Some(&number(&json, "max_tile_bytes"))));
        // Each row brings 2 floats and takes 3 away; the weights are 9 floats.
        assert_eq!((number(&json, "host_bytes"), number(&json["memory"], "weights")), (2000, 36), "{flags}");
    }
    let (text, warnings) = folder.run("profile linear.onnx", 0);
    for wanted in ["one inference", "1 x ipu2, 1472 tiles", "fits    yes", "Costliest ops", "weight", "estimates"] {
        assert!(text.contains(wanted), "{wanted} is not in\n{text}");
    }
    assert_eq!(warnings, "");
}

#[test]
fn synthetic_data_means_no_host_transfer() {
    let folder = Folder::new();
    for flags in ["--synthetic-data", "--option syntheticDataMode=RandomNormal", "--synthetic-data --optimizer sgd"] {
        let json = folder.json(&format!("profile linear.onnx {flags}"));
        assert_eq!((number(&json, "host_cycles"), number(&json, "host_bytes")), (0, 0), "{flags}");
        assert!(number(&json, "compute_cycles") > 0, "{flags}");
    }
}

#[test]
fn training_is_profiled_per_weight_update() {
    let folder = Folder::new();
    let training = |flags: &str| folder.json(&format!("profile linear.onnx --batch-size 8 --optimizer {flags}"));
    let (sgd, adam) = (training("sgd"), training("adam"));
    assert_eq!((&sgd["mode"], number(&sgd["memory"], "gradient_accumulators")), (&"training".into(), 0));
    assert!(number(&adam["memory"], "optimizer_state") >= number(&sgd["memory"], "optimizer_state") + 2 * 36);
    let [two, three, many] =
        [2, 3, 1002].map(|count| number(&training(&format!("sgd --accumulate {count}")), "cycles"));
    assert!(three > two && many - two == 1000 * (three - two), "{two} {three} {many}");
    // Six rows of data show the types of a larger batch, even of a model whose own is fixed.
    let json = folder.json("profile fixed.onnx --input data.npz --labels y --optimizer sgd --batch-size 64");
    assert!(number(&json, "batch_size") == 64 && number(&json, "host_bytes") >= 64 * 8, "{json}");
}

#[test]
fn the_simulator_counts_what_the_model_derives() {
    let folder = Folder::new();
    for flags in ["", "--option device_iterations=3", "--optimizer adamw", "--optimizer sgd --accumulate 3"] {
        let [derived, counted] = ["ipu-model", "sim"].map(|device| {
            folder.json(&format!("profile linear.onnx --batch-size 300 --tiles 7 --device {device} {flags}"))
        });
        assert!(counted["counted"] == true && number(&counted, "exchange_bytes") > 0, "{flags}");
        for key in ["exchange_bytes", "data_bytes", "tile_bytes", "max_tile_bytes", "cycles"] {
            assert_eq!(counted[key], derived[key], "{key} with {flags}");
        }
    }
    assert!(folder.run("profile linear.onnx --device sim", 0).0.contains("as the model derives"));
}

#[test]
fn a_model_that_does_not_fit_gets_its_report_and_status_1() {
    let folder = Folder::new();
    // The last two would take terabytes if they were made up or run.
    for (flags, advice) in [
        ("--batch-size 1000000 --tiles 2", "more tiles"),
        ("--batch-size 100000000000", "a smaller batch"),
        ("--batch-size 100000000000 --optimizer adamw", "--accumulate"),
    ] {
        let (text, error) = folder.run(&format!("profile linear.onnx {flags}"), 1);
        for wanted in ["fits    NO", "out of memory", "Alive there and then", "Costliest ops", advice] {
            assert!(text.contains(wanted), "{wanted} is not in\n{text}");
        }
        assert!(error.starts_with("error: the model does not fit") && error.contains(advice), "{error}");
        let json: Value =
            serde_json::from_str(&folder.run(&format!("profile linear.onnx {flags} --json"), 1).0).unwrap();
        assert!(json["fits"] == false && number(&json, "tiles_over") > 0 && number(&json, "max_tile_bytes") > 638_976);
    }
}

#[test]
fn the_options_that_advice_spells_out_are_taken() {
    let folder = Folder::new();
    for advice in [Advice::LowerMemoryProportion, Advice::LeastMemory, Advice::HalfPartials, Advice::LargerIpu] {
        let flags = advice.to_string().split_once('(').unwrap().1.replace([',', ')'], "");
        assert_eq!(folder.run(&format!("profile linear.onnx {flags}"), 0).1, "", "{flags}");
    }
}

#[test]
fn settings_that_no_chip_can_follow_draw_a_warning() {
    let folder = Folder::new();
    for (flags, warning) in [
        ("--ipu-version ipu1 --tiles 5000", "ipu1 has 1216 tiles, so a chip with 5000 does not exist"),
        ("--device offline-ipu --tiles 1473", "ipu2 has 1472 tiles"),
        ("--option available_memory_proportion=0=0.3,3=0.2", "names IPU 3, but a replica has 1"),
        ("--ipu-version ipu1 --tiles 1216 --option available_memory_proportion=0.2", ""),
    ] {
        let found = folder.run(&format!("profile linear.onnx {flags}"), 0).1;
        assert!(found.contains(warning) && found.lines().count() == warning.len().min(1), "{flags}: {found}");
    }
}

#[test]
fn the_report_tells_of_replicas_and_of_host_transfer_that_takes_most_time() {
    let folder = Folder::new();
    let (replicated, on_chip) =
        ("profile linear.onnx --option replication_factor=4", "profile linear.onnx --synthetic-data");
    for (line, replicas, is_told) in [(replicated, 4, true), (on_chip, 1, false)] {
        let text = folder.run(line, 0).0;
        assert_eq!(
            ["each of 4 replicas", "--synthetic-data"].map(|words| text.contains(words)),
            [is_told; 2],
            "{text}"
        );
        assert_eq!(number(&folder.json(line), "replicas"), replicas);
    }
}

#[test]
fn wrong_calls_name_the_cure() {
    let folder = Folder::new();
    for (line, wanted) in [
        ("linear.onnx --device cpu", "poptorch bench"),
        ("linear.onnx --option device=cpu", "poptorch bench"),
        ("linear.onnx --html linear.onnx", "--html would overwrite `linear.onnx`"),
        ("linear.onnx --html out --trace out", "--trace would overwrite `out`"),
        ("linear.onnx --input x.npy --dot x.npy", "--dot would overwrite `x.npy`"),
        ("linear.onnx --accumulate 2", "add --optimizer"),
        ("linear.onnx --ipu-version ipu3", "ipu21"),
        ("linear.onnx --tiles 0", "tiles"),
        ("two_heads.onnx", "--shape side=SIZES"),
    ] {
        let (text, error) = folder.run(&format!("profile {line}"), 2);
        assert!(text.is_empty() && error.contains(wanted), "{line}: {error}");
    }
}
