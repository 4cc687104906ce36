//! What a session writes to disk: executables, the cache of them, and dumps.

mod cache;
mod dumps;
mod saved;

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use poptorch_compiler::{Builder, Compiler, DType, Dim, Options, ReducedAxes, Session, StepIo, Tensor};

/// `y = x * w + offset`, with `w` = [2, 3], and the mean square of `y` as the loss.
fn line(offset: f32) -> Compiler {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()]).unwrap();
    let w = g.weight("w", Tensor::new([2], &[2.0_f32, 3.0]).unwrap()).unwrap();
    let offset = g.constant(Tensor::new([2], &[offset, -offset]).unwrap());
    let y = g.mul(x, w).and_then(|product| g.add(product, offset)).unwrap();
    let square = g.mul(y, y).unwrap();
    let loss = g.reduce_mean(square, [], ReducedAxes::Drop).unwrap();
    g.output("y", y).and_then(|()| g.set_loss(loss)).unwrap();
    Compiler::new(g.finish())
}

fn ones(rows: usize) -> Tensor {
    Tensor::new([rows, 2], &vec![1.0_f32; 2 * rows]).unwrap()
}

/// The `y` of [`line`] for rows of ones.
fn infer(session: &Session, rows: usize) -> Vec<f32> {
    session.infer(&StepIo::new().input("x", &ones(rows))).unwrap()["y"].values().unwrap().to_vec()
}

/// What the progress callback has been told.
#[derive(Clone, Default)]
struct Progress(Arc<Mutex<Vec<(usize, usize)>>>);

impl Progress {
    fn watch(&self, options: Options) -> Options {
        let calls = self.0.clone();
        options.with_progress_callback(move |done, total| calls.lock().unwrap().push((done, total)))
    }

    fn take(&self) -> Vec<(usize, usize)> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    /// Whether any pass has run since it was last asked.
    fn has_seen_passes(&self) -> bool {
        self.take().iter().any(|&(done, total)| 0 < done && done < total)
    }
}

fn files(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}
