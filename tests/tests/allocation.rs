//! Once its program is compiled, a step allocates nothing on any thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use poptorch_compiler::{
    BufferMut, Compiler, MeanStrategy, Mode, Options, OutputBuffers, OutputMode, Outputs, Sgd, ThreadCollectives,
};
use poptorch_tests::{Classifier, io};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator. The provided methods reallocate and zero through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(SeqCst);
    work();
    ALLOCATIONS.load(SeqCst) - before
}

fn main() {
    let models = [
        ("perceptron", Classifier::perceptron(96, 128)),
        ("convolutional", Classifier::convolutional(12, 16)),
        ("dropout", Classifier::with_dropout(200)),
    ];
    for ((name, model), threads) in models.into_iter().flat_map(|model| [(model.clone(), 1), (model, 3)]) {
        let case = format!("{name}, threads={threads}");
        let mut session = model.session(Options::default().with_threads(threads));
        let batches = [model.batch(48, 1), model.batch(5, 2)];
        let mut outputs = [Outputs::new(), Outputs::new()];
        let compiling = allocations(|| {
            for (batch, outputs) in batches.iter().zip(&mut outputs) {
                session.train(&io(batch)).unwrap();
                session.infer_into(&io(batch), outputs).unwrap();
            }
        });
        assert!(compiling > 0, "{case}: the counter must see what compiling allocates");
        let ops = session.profile(Mode::Training, &io(&batches[0])).unwrap();
        assert!(threads == 1 || ops.iter().any(|op| op.blocks > 1), "{case}: the workers must have work");

        for (batch, outputs) in batches.iter().zip(&mut outputs) {
            // Waking the workers is part of a step.
            thread::sleep(Duration::from_millis(5));
            assert_eq!(allocations(|| session.set_learning_rate(0.001).unwrap()), 0, "{case}: learning rate");
            assert_eq!(allocations(|| _ = session.train(&io(batch)).unwrap()), 0, "{case}: training");
            assert_eq!(allocations(|| session.infer_into(&io(batch), outputs).unwrap()), 0, "{case}: inference");
        }
        println!("a step allocates nothing: {case} ... ok");
    }
    iterations_allocate_nothing();
    ranks_allocate_nothing();
}

fn ranks_allocate_nothing() {
    let model = Classifier::with_dropout(200);
    let batch = model.batch(8, 1);
    thread::scope(|scope| {
        for collectives in ThreadCollectives::connect(2) {
            let compiler = Compiler::new(model.graph.clone()).optimizer(Sgd::new(0.01));
            let (mut session, batch) = (compiler.collectives(Arc::new(collectives)).build().unwrap(), &batch);
            scope.spawn(move || {
                let mut steps = || (0..2).for_each(|_| _ = session.train(&io(batch)).unwrap());
                steps();
                assert_eq!(allocations(&mut steps), 0, "ranks");
                // A thread that ends may allocate, so neither does while the other counts.
                steps();
            });
        }
    });
    println!("a step allocates nothing: ranks ... ok");
}

fn iterations_allocate_nothing() {
    let model = Classifier::perceptron(96, 128);
    let iterating = Options::default().with_threads(3).with_device_iterations(4);
    let accumulating = iterating.clone().with_gradient_accumulation(2);
    for (case, options) in [
        ("iterations", iterating.clone().with_output_mode(OutputMode::Sum)),
        ("accumulation", accumulating.clone()),
        ("a running mean", accumulating.with_mean_strategy(MeanStrategy::Running)),
        ("replicas", iterating.with_replication_factor(2).with_broadcast_buffers(false)),
    ] {
        let (mut session, batch) = (model.session(options), model.batch(192, 1));
        let shape = session.infer(&io(&batch)).unwrap()["logits"].shape().clone();
        let (mut trained, mut logits) = (Outputs::new(), vec![0.0_f32; shape.elements()]);
        let mut steps = || {
            session.train(&io(&batch)).unwrap();
            session.train_into(&io(&batch), &mut trained).unwrap();
            let mut buffers = OutputBuffers::new().output("logits", BufferMut::new(&shape, &mut logits).unwrap());
            session.infer_into(&io(&batch), &mut buffers).unwrap();
            session.evaluate_into(&io(&batch), &mut buffers).unwrap();
        };
        steps();
        assert_eq!(allocations(steps), 0, "{case}");
        println!("a step allocates nothing: {case} ... ok");
    }
}
