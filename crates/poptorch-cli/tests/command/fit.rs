//! `poptorch fit`, and `--max-memory`.

use std::fs;

use crate::folder::Folder;

const TRAIN: &str = "train deep.onnx --input x.npy --labels y.npy --save out.onnx --log log --optimizer sgd --lr 0.1";

fn assert_close(found: &[f64], expected: &[f64]) {
    assert!(found.len() == expected.len() && !found.is_empty());
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?} {expected:?}");
}

#[test]
fn saved_options_give_the_plan_again_with_or_without_the_flags() {
    let folder = Folder::new();
    for (step, batch, rows) in [
        ("--optimizer adamw", "--batch-size 24000", 24000),
        ("--optimizer adamw", "--batch-size 12000 --accumulate 2", 24000),
        ("", "--shape x=240000,2", 240000),
    ] {
        let found = folder.json(&format!("fit deep.onnx {step} {batch} --tiles 1 --ipus 2 --save-options plan.toml"));
        let [size, count] = ["batch_size", "micro_batches"].map(|key| found[key].as_u64().unwrap());
        assert!(found["fits"] == true && size * count == rows && count > 2, "{}", found["plan"]);
        assert!(!found["reasons"].as_array().unwrap().is_empty() && found["runners_up"][0]["seconds"].is_f64());
        for again in ["", batch, &format!("--batch-size {size}")] {
            let profile = folder.json(&format!("profile deep.onnx {step} {again} --options plan.toml"));
            profile
                .as_object()
                .unwrap()
                .iter()
                .for_each(|(key, value)| assert_eq!(&found[key], value, "{key} {again}"));
        }
    }
}

#[test]
fn training_under_a_plan_logs_the_losses_of_the_plain_run() {
    let folder = Folder::new();
    folder.run(&format!("{TRAIN} --batch-size 6 --steps 5"), 0);
    let plain = folder.losses("log");
    let fit = "fit deep.onnx --optimizer sgd --batch-size 6 --tiles 2 --ipus 2 --option execution_mode=Pipelined";
    let (found, text) = (folder.json(fit), folder.run(&format!("{fit} --save-options plan.toml --html page"), 0).0);
    assert!(fs::read_to_string(folder.path("page")).unwrap().contains(found["plan"].as_str().unwrap()));
    assert!(["Plan\n", "Why\n", "Runners-up\n", "--options plan.toml"].iter().all(|it| text.contains(it)), "{text}");
    let trained = folder.json(&format!("{TRAIN} --steps 5 --options plan.toml"));
    assert!(trained["batch_size"] == found["batch_size"] && found["batch_size"] != 6);
    assert_close(&folder.losses("log"), &plain);
}

#[test]
fn if_nothing_fits_it_fails_and_saves_nothing() {
    let folder = Folder::new();
    let before = folder.contents();
    let fit = "fit deep.onnx --optimizer sgd --save-options plan.toml";
    let (text, message) = folder.run(&format!("{fit} --tiles 1 --option micro_batch_size=500000"), 1);
    assert!(text.contains("Closest plan") && text.contains("In the way is"), "{text}");
    assert!(message.contains("nothing fits"), "{message}");
    for line in [fit, TRAIN] {
        assert!(folder.run(&format!("{line} --max-memory 1M"), 1).1.contains("nothing fits in 1.0 MiB"));
    }
    for (flags, words) in [
        ("--max-memory lots", "such as 2G"),
        ("--max-memory 1G --device sim", "is for the CPU"),
        ("--device cpu", "--max-memory"),
        ("--option micro_batch_size=4 --batch-size 6", "does not divide"),
    ] {
        let message = folder.run(&format!("{fit} {flags}"), 2).1;
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(folder.contents(), before);
}

#[test]
fn a_budget_cuts_the_batches_and_keeps_the_losses() {
    let (folder, rows) = (Folder::new(), 50_000);
    folder.save("x.npy", &[rows, 2], &(0..2 * rows).map(|at| (at as f32).sin()).collect::<Vec<_>>());
    folder.save("y.npy", &[rows], &(0..rows as i64).map(|at| at % 3).collect::<Vec<_>>());
    // The last batch of each epoch is short.
    let train = |budget: u64| folder.json(&format!("{TRAIN} --batch-size 32768 --epochs 2 --max-memory {budget}"));
    let (roomy, plain) = (train(1 << 40), folder.losses("log"));
    let budget = roomy["plain_bytes"].as_u64().unwrap() - 800_000;
    let tight = train(budget);
    assert!(roomy["batch_size"] == 32768 && tight["batch_size"].as_u64() < Some(32768), "{tight}");
    assert!(tight["peak_bytes"].as_u64() <= Some(budget));
    assert_close(&folder.losses("log"), &plain);
}
