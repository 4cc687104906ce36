//! The number of threads changes no bit of a result.

use poptorch_compiler::{AdamW, Mode, Optimizer, Options, ProductPrecision, Sgd};
use poptorch_tests::{Classifier, io};

fn assert_same_bits(model: &Classifier, optimizer: Optimizer, rows: [usize; 3]) {
    assert_same_bits_with(model, optimizer, rows, &Options::default());
}

/// Trains on full batches and a short one, then infers, until the weights are packed.
fn assert_same_bits_with(model: &Classifier, optimizer: Optimizer, rows: [usize; 3], options: &Options) {
    let batches: Vec<_> = rows.into_iter().zip(0..).map(|(rows, seed)| model.batch(rows, seed)).collect();
    let [alone, shared @ ..] = [1, 2, 3].map(|threads| {
        let mut session = model.session_with(optimizer.clone(), options.clone().with_threads(threads));
        let first = session.weights();
        let ops = session.profile(Mode::Training, &io(&batches[0])).unwrap();
        let shared_ops = ops.iter().filter(|op| op.blocks > 1).count();
        assert!(threads == 1 || shared_ops >= 5, "the model must be large enough to share: {ops:#?}");
        let losses: Vec<_> = batches[1..].iter().map(|batch| session.train(&io(batch)).unwrap()).collect();
        assert!(losses.iter().all(|loss| loss.is_finite()));
        assert_ne!(session.weights()["head.weight"], first["head.weight"]);
        let outputs = session.infer(&io(&batches[0])).unwrap();
        (0..5).for_each(|_| assert_eq!(session.infer(&io(&batches[0])).unwrap(), outputs));
        (losses, session.weights(), outputs)
    });
    for (threads, (losses, weights, outputs)) in (2..).zip(shared) {
        assert_eq!(losses, alone.0, "{threads} threads");
        weights.iter().for_each(|(name, value)| assert_eq!(*value, alone.1[name], "{name} on {threads} threads"));
        assert_eq!(outputs, alone.2, "{threads} threads");
    }
}

#[test]
fn a_perceptron_trains_to_the_same_bits() {
    assert_same_bits(&Classifier::perceptron(300, 200), AdamW::new(0.01).into(), [128, 128, 37]);
}

#[test]
fn a_deep_batch_trains_to_the_same_bits() {
    assert_same_bits(&Classifier::perceptron(20, 24), Sgd::new(0.1).into(), [4096, 4096, 1001]);
}

#[test]
fn a_convolutional_net_trains_to_the_same_bits() {
    assert_same_bits(&Classifier::convolutional(16, 16), Sgd::new(0.05).momentum(0.9).into(), [32, 32, 7]);
}

/// With few images, threads share the second convolution by cutting each image, between Winograd's tiles.
#[test]
fn a_few_large_images_train_to_the_same_bits() {
    assert_same_bits(&Classifier::convolutional(116, 17), Sgd::new(0.001).into(), [2, 2, 1]);
}

#[test]
fn products_in_bf16_train_to_the_same_bits() {
    let options = Options::default().with_product_precision(ProductPrecision::Bf16);
    let (model, optimizer) = (Classifier::perceptron(301, 203), Optimizer::from(AdamW::new(0.01)));
    assert_same_bits_with(&model, optimizer, [129, 129, 37], &options);
}
