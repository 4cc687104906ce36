//! Each mistake has its exit status and a message that names it, and changes no file.

use std::fs;

use crate::folder::{Folder, X};

const RUN: &str = "run linear.onnx --output old.npz";
const TRAIN: &str = "train linear.onnx --save old.onnx --log old.jsonl";

fn folder() -> Folder {
    let folder = Folder::new();
    for name in ["old.npz", "old.onnx", "old.jsonl"] {
        fs::write(folder.path(name), "precious").unwrap();
    }
    for (name, whole) in [("cut.onnx", "linear.onnx"), ("cut.npy", "x.npy"), ("cut.npz", "data.npz")] {
        let bytes = fs::read(folder.path(whole)).unwrap();
        fs::write(folder.path(name), &bytes[..bytes.len() - 20]).unwrap();
    }
    fs::write(folder.path("table.csv"), "a,b\n1,2\n3,x\n5,6\n").unwrap();
    folder.save("wide.npy", &[4, 3], &X);
    folder.save("flat.npy", &[12], &X);
    folder.save("none.npy", &[0, 2], &[0.0_f32; 0]);
    folder.save("huge.npy", &[2, 2], &[0.0_f64, 0.0, 0.0, 1e300]);
    folder.save("high.npy", &[6], &[0_u8, 1, 2, 0, 3, 1]);
    folder.save("few.npy", &[5], &[0_i64; 5]);
    folder
}

fn check(status: i32, cases: &[(&str, &str, &[&str])]) {
    let folder = folder();
    let before = folder.contents();
    for (start, rest, expected) in cases {
        let line = format!("{start} {rest}");
        let (stdout, stderr) = folder.run(&line, status);
        assert!(expected.iter().all(|part| stderr.contains(part)), "{line}\n{stderr}");
        assert_eq!(stdout, "", "{line}");
        assert!(folder.contents() == before, "{line} changed a file");
    }
}

#[test]
fn bad_files_exit_with_1() {
    check(
        1,
        &[
            ("run gone.onnx", "--input x.npy --output old.npz", &["`gone.onnx`", "no such file"]),
            ("run cut.onnx", "--input x.npy --output old.npz", &["`cut.onnx`", "cut short"]),
            (RUN, "--input gone.npy", &["`gone.npy`", "no such file"]),
            (RUN, "--input x=cut.npy", &["`cut.npy`", "cut short"]),
            (RUN, "--input cut.npz", &["`cut.npz`", "cut short"]),
            (RUN, "--input table.csv", &["`table.csv`", "row 3, column 2"]),
            (RUN, "--input z=x.npy", &["no input named `z`", "`x`"]),
            (RUN, "--input wide.npy", &["`wide.npy` is f32[4,3]", "`x` takes f32[batch,2]", "reshape"]),
            (RUN, "--input flat.npy", &["`flat.npy` is f32[12]", "reshape"]),
            (TRAIN, "--input none.npy --labels y.npy", &["`none.npy`", "holds no data"]),
            (RUN, "--input huge.npy", &["row 1 of `huge.npy` holds 1e300"]),
            (RUN, "--input x.npy --shape x=6,3", &["--shape", "f32[batch,2]"]),
            ("run two_heads.onnx", "--input data.npz --output old.npz", &["--input side=FILE"]),
            ("run centred.onnx", "--input x.npy --output old.npz", &["exactly 4 rows", "open batch dimension"]),
            ("run linear.onnx", "--input x.npy --output nowhere/out.npz", &["`nowhere` does not exist"]),
            (TRAIN, "--input x.npy --labels high.npy", &["`high.npy`", "row 4 has the label 3", "3 classes"]),
            (TRAIN, "--input x.npy --labels few.npy", &["`few.npy`", "[5]", "6 rows"]),
            (TRAIN, "--input x.npy --labels y.npy --loss mse", &["`y.npy`", "[6,3]"]),
            (TRAIN, "--input data.npz --labels z", &["`z`", "`x`, `y`"]),
            (TRAIN, "--input data.npz --labels y --loss nll", &["log-softmax"]),
            (TRAIN, "--input data.npz --loss output:cost", &["no output named `cost`"]),
            (TRAIN, "--input data.npz --labels y --freeze *", &["no trainable weight"]),
            (TRAIN, "--input data.npz --labels y --validate 0.01", &["leaves one part empty"]),
            ("train centred.onnx", "--input data.npz --labels y --save old.onnx", &["batch of 2", "open batch"]),
            // These runs would never end.
            ("train linear.onnx --input data.npz --labels y --epochs 9999999999", "--save no/m.onnx", &["`no`"]),
            ("train linear.onnx --input data.npz --labels y --epochs 9999999999", "--save m.onnx --log .", &["folder"]),
            ("bench linear.onnx", "--optimizer sgd --input x.npy --labels high.npy", &["`high.npy`", "row 4"]),
            ("bench linear.onnx", "--optimizer sgd --input x.npy --labels few.npy", &["`few.npy`", "5 rows"]),
            ("bench linear.onnx", "--input x.npy --batch-size 7", &["`x.npy`", "only 6"]),
        ],
    );
}

#[test]
fn wrong_calls_exit_with_2() {
    let train = &format!("{TRAIN} --input data.npz --labels y");
    check(
        2,
        &[
            ("", "", &["Usage"]),
            ("trian", "", &["train"]),
            ("run linear.onnx", "--input x.npy", &["--output"]),
            (RUN, "", &["--input x=FILE"]),
            (RUN, "--input x.npy --input x=x.npy", &["twice"]),
            (RUN, "--input x.npy --lr 1", &["--lr"]),
            (RUN, "--input x.npy --threads 0", &["--threads"]),
            (RUN, "--input x.npy --option treads=1", &["did you mean `threads`"]),
            (RUN, "--input x.npy --threads 1 --option threads=2", &["two values"]),
            (RUN, "--input x.npy --shape x=2,2 --batch-size 3", &["keep one"]),
            ("run two_heads.onnx", "--input x.npy --output old.npz", &["--input NAME=x.npy"]),
            ("run linear.onnx", "--input data.npz --output ./data.npz", &["would overwrite `data.npz`"]),
            (TRAIN, "--input x.npy", &["--labels"]),
            ("train linear.onnx --input data.npz --labels y", "--save m --log ./m", &["would overwrite"]),
            (train, "--momentum 0.9", &["--momentum", "adamw"]),
            (train, "--optimizer sgd --nesterov", &["--momentum"]),
            (train, "--optimizer sgd --nesterov --momentum 0.9 --dampening 0.1", &["dampening", "nesterov"]),
            (train, "--optimizer rmsprop --betas 0.9,0.99", &["--betas", "rmsprop", "adam|adamw|lamb"]),
            (train, "--betas 0.9", &["two numbers"]),
            (train, "--betas 0.9,1", &["beta2 is 1"]),
            (train, "--max-grad-norm 0", &["--max-grad-norm", "above 0"]),
            (train, "--schedule step", &["--step-size"]),
            (train, "--schedule cosine --gamma 0.5", &["--gamma", "--schedule step"]),
            (train, "--schedule cosine --min-lr 1", &["--min-lr", "0.001"]),
            (train, "--schedule linear --steps 5 --warmup 5", &["warm-up is 5", "5 steps"]),
            (train, "--accumulate 2 --option accumulationAndReplicationReductionType=Sum", &["short last"]),
            (train, "--accumulate 0", &["--accumulate"]),
            (train, "--accumulate 2 --option accumulationFactor=3", &["two values"]),
            (train, "--option device_iterations=2", &["`device_iterations`", "leave it at 1"]),
            ("bench linear.onnx", "--accumulate 2", &["--accumulate", "--optimizer"]),
            (train, "--epochs 1 --steps 1", &["--epochs", "--steps"]),
            (train, "--batch-size 0", &["--batch-size"]),
            (train, "--lr -1", &["0 or more"]),
            (train, "--lr nan", &["0 or more"]),
            (train, "--validate 1", &["below 1"]),
            (train, "--loss hinge", &["cross-entropy"]),
            (train, "--freeze head.*", &["`head.*`", "`weight`"]),
            ("bench linear.onnx", "--lr 0.1", &["--lr", "--optimizer"]),
            ("bench two_heads.onnx", "", &["--shape side="]),
        ],
    );
}

#[test]
fn a_loss_that_turns_nan_overwrites_nothing_and_leaves_its_log_beside() {
    let folder = folder();
    let mut x = X;
    x[9] = f32::NAN;
    folder.save("nan.npy", &[6, 2], &x);
    for partial in ["old.jsonl.partial", "old.jsonl.partial2"] {
        let before = folder.contents();
        let (_, stderr) = folder.run(&format!("{TRAIN} --input nan.npy --labels y.npy --batch-size 2 --no-shuffle"), 1);
        for part in ["NaN at step 3", "row 4 of input `x`", "`old.onnx` was not written", partial] {
            assert!(stderr.contains(part), "{part}: {stderr}");
        }
        let mut after = folder.contents();
        assert_eq!(String::from_utf8(after.remove(partial).unwrap()).unwrap().lines().count(), 2);
        assert!(after == before);
    }
}
