//! A session's weights as a safetensors file.

use poptorch_compiler::{DType, Options, Tensor, Weights, WeightsFileError};
use poptorch_data::{DataError, write_safetensors};
use poptorch_tests::{Classifier, io};

#[test]
fn weights_pass_from_one_session_to_another_in_any_float_type() {
    let (model, folder) = (Classifier::perceptron(5, 8), tempfile::tempdir().unwrap());
    let (path, [mut trained, mut fresh]) =
        (folder.path().join("w.safetensors"), [(); 2].map(|()| model.session(Options::default())));
    trained.train(&io(&model.batch(8, 0))).unwrap();
    assert_ne!(fresh.weights(), trained.weights());
    trained.save_weights(&path).and_then(|()| fresh.load_weights(&path)).unwrap();
    assert_eq!(fresh.weights(), trained.weights());

    let cast = |weights: &Weights, dtype| weights.iter().map(|(name, it)| (name, it.cast(dtype).unwrap())).collect();
    let narrow: Weights = cast(&trained.weights(), DType::BF16);
    write_safetensors(&path, narrow.iter()).unwrap();
    fresh.load_weights(&path).unwrap();
    assert_eq!(fresh.weights(), cast(&narrow, DType::F32));
}

#[test]
fn every_name_that_does_not_fit_is_listed_and_nothing_changes() {
    let (mut session, folder) =
        (Classifier::perceptron(5, 8).session(Options::default()), tempfile::tempdir().unwrap());
    let (path, before) = (folder.path().join("w.safetensors"), session.weights());
    let mut weights: Weights =
        before.iter().filter(|(name, _)| *name != "fc1.bias").map(|(a, b)| (a, b.clone())).collect();
    weights.insert("fc3.bias", before["fc1.bias"].clone());
    weights.insert("fc1.weight", before["fc1.weight"].reshape([5, 8]).unwrap());
    weights.insert("fc2.bias", before["fc2.bias"].cast(DType::I32).unwrap());
    weights.insert("head.bias", Tensor::new([10], &[1e300_f64; 10]).unwrap());
    write_safetensors(&path, weights.iter()).unwrap();

    let Err(WeightsFileError::File(DataError::Mismatch { mismatch, .. })) = session.load_weights(&path) else {
        panic!()
    };
    assert_eq!(
        mismatch.to_string(),
        "\n  `fc1.bias` is missing from the file\
         \n  `fc3.bias` is not in the model\
         \n  `fc1.weight` is f32[5,8] but the model holds f32[8,5]\
         \n  `fc2.bias` is i32[8] but the model holds f32[8]\
         \n  `head.bias` holds 1e300, too large for the model's f32"
    );
    assert_eq!(session.weights(), before);
}
