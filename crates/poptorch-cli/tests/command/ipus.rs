//! Commands on several IPUs.

use serde_json::{Value, json};

use crate::folder::Folder;

#[test]
fn a_model_is_split_by_itself_and_pipelined_if_it_has_micro_batches() {
    let folder = Folder::new();
    let profile = |flags: &str| folder.json(&format!("profile deep.onnx --device sim --tiles 2 --ipus 2 {flags}"));
    let ipus =
        |json: &Value| json["stages"].as_array().unwrap().iter().map(|stage| stage["ipu"].clone()).collect::<Value>();
    for (flags, steps, stages) in [
        ("", Value::Null, json!([])),
        ("--option device_iterations=4", json!(5), json!([0, 1])),
        ("--optimizer sgd --accumulate 6", json!(8), json!([0, 1, 0])),
        ("--optimizer sgd --accumulate 6 --option placement=1,0,1", json!(10), json!([1, 0, 1, 0, 1])),
    ] {
        let json = profile(flags);
        assert_eq!((&json["pipeline_steps"], ipus(&json)), (&steps, stages), "{flags}");
        assert!(json["link_bytes"].as_u64() > Some(0) && json["tile_bytes"].as_array().unwrap().len() == 4, "{flags}");
        let text = folder.run(&format!("profile deep.onnx --device sim --tiles 2 --ipus 2 {flags}"), 0).0;
        assert!(text.contains("as the model derives"), "{text}");
    }
}

#[test]
fn pipelined_training_logs_the_losses_of_the_plain_run() {
    let folder = Folder::new();
    let [plain, spread] = ["", "--device sim --tiles 2 --ipus 2"].map(|flags| {
        let train = "train deep.onnx --input x.npy --labels y.npy --save out.onnx --log log --optimizer sgd --lr 0.1";
        folder.run(&format!("{train} --batch-size 1 --accumulate 4 --steps 20 {flags}"), 0);
        folder.losses("log")
    });
    assert_eq!((plain.len(), spread.len()), (20, 20));
    assert!(plain.iter().zip(&spread).all(|(a, b)| (a - b).abs() < 1e-5), "{plain:?} {spread:?}");
}

#[test]
fn a_spread_that_cannot_be_is_a_wrong_call() {
    let folder = Folder::new();
    for (flags, words) in [
        ("--ipus 3 --optimizer sgd --accumulate 2", ["is 2", "which is 5"]),
        ("--option placement=0,1", ["2 entries", "3 layers"]),
        ("--option placement=0,0,1 --option execution_mode=Phased", ["phase 1 on IPU 0", "both be odd"]),
    ] {
        let message = folder.run(&format!("profile deep.onnx {flags}"), 2).1;
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

#[test]
fn slices_need_not_divide_an_epochs_last_batch() {
    let folder = Folder::new();
    let train = "train deep.onnx --input x.npy --labels y.npy --save out.onnx --epochs 3 --batch-size 4";
    let [plain, sliced] = ["", "--option batchSerializationSettings.factor=4"]
        .map(|flags| folder.json(&format!("{train} {flags}"))["loss"].as_f64().unwrap());
    assert!((plain - sliced).abs() < 1e-6, "{plain} {sliced}");
}
