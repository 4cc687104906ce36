//! Compiling shows in `tracing`, phase by phase, which also tells when it happens.

use std::mem;
use std::sync::{Arc, Mutex};

use poptorch_compiler::Options;
use poptorch_tests::{Classifier, io};
use tracing::Subscriber;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};

/// Each span as the path to it, such as `compile/lower`.
#[derive(Clone, Default)]
struct Paths(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Paths {
    fn on_new_span(&self, _: &Attributes, id: &Id, context: Context<S>) {
        let names: Vec<_> = context.span_scope(id).unwrap().from_root().map(|span| span.name()).collect();
        self.0.lock().unwrap().push(names.join("/"));
    }
}

fn spans(work: impl FnOnce()) -> Vec<String> {
    let paths = Paths::default();
    tracing::subscriber::with_default(Registry::default().with(paths.clone()), work);
    mem::take(&mut paths.0.lock().unwrap())
}

#[test]
fn each_phase_has_a_span() {
    let model = Classifier::perceptron(6, 8);
    let mut session = model.session(Options::default());
    let paths = spans(|| _ = session.train(&io(&model.batch(4, 0))).unwrap());
    let mut rest = paths.iter();
    for phase in ["passes/specialise", "passes/differentiate", "passes/fuse", "lower", "bind", "plan"] {
        assert!(rest.any(|path| *path == format!("compile/{phase}")), "{phase} is not in its place in {paths:?}");
    }
}

#[test]
fn the_program_that_was_used_least_recently_is_the_one_compiled_again() {
    let model = Classifier::perceptron(6, 8);
    let mut session = model.session(Options::default().with_max_cached_programs(2));
    for (rows, compiles) in [(2, true), (3, true), (2, false), (4, true), (2, false), (3, true), (4, true), (3, false)]
    {
        let paths = spans(|| {
            session.set_learning_rate(0.001 * rows as f64).unwrap();
            session.set_weights(&session.weights()).unwrap();
            session.train(&io(&model.batch(rows, 0))).unwrap();
        });
        assert_eq!(!paths.is_empty(), compiles, "{rows} rows");
    }
}
