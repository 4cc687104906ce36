//! The cache on disk.

use std::fs;

use poptorch_compiler::{Compiler, Fusion, Options, Sgd, StepIo};
use tempfile::tempdir;

use crate::{Progress, files, infer, line, ones};

#[test]
fn a_program_is_reused_only_if_nothing_that_it_depends_on_differs() {
    let (folder, progress, default) = (tempdir().unwrap(), Progress::default(), Options::default);
    for (case, offset, rows, options, is_reused) in [
        ("first", 0.5, 1, default(), false),
        ("again", 0.5, 1, default(), true),
        ("other threads and seed", 0.5, 1, default().with_threads(3).with_random_seed(1), true),
        ("other constant", 1.0, 1, default(), false),
        ("other shape", 0.5, 2, default(), false),
        ("other option", 0.5, 1, default().with_fusion(Fusion::Disabled), false),
        ("first again", 0.5, 1, default(), true),
    ] {
        let session = line(offset).options(progress.watch(options.with_cache_dir(folder.path()))).build().unwrap();
        assert_eq!(infer(&session, rows), [2.0 + offset, 3.0 - offset].repeat(rows), "{case}");
        assert_eq!(progress.has_seen_passes(), !is_reused, "{case}");
    }
    assert_eq!(files(folder.path()).len(), 4);
}

#[test]
fn a_cached_update_takes_the_new_learning_rate_and_another_decay_is_compiled() {
    let (folder, progress) = (tempdir().unwrap(), Progress::default());
    for (rate, decay, is_reused) in [(0.5, 0.0, false), (0.25, 0.0, true), (0.25, 0.5, false)] {
        let options = progress.watch(Options::default().with_cache_dir(folder.path()));
        let mut session = line(0.5).optimizer(Sgd::new(rate).weight_decay(decay)).options(options).build().unwrap();
        session.train(&StepIo::new().input("x", &ones(1))).unwrap();
        let expected = [2.0, 3.0].map(|w| (w - rate * (2.5 + decay * w)) as f32);
        assert_eq!(session.weight("w").unwrap().values::<f32>().unwrap(), expected);
        assert_eq!(progress.has_seen_passes(), !is_reused);
    }
}

#[test]
fn weights_count_only_when_they_are_compiled_in() {
    let folder = tempdir().unwrap();
    for (is_constant, w, entries) in [(false, 1.0, 1), (false, 2.0, 1), (true, 1.0, 2), (true, 2.0, 3)] {
        let graph = format!("%x = input f32[1,2]\n%w = weight f32[2] = [{w:?},{w:?}]\n%y = mul %x %w\noutput y %y");
        let options = Options::default().with_cache_dir(folder.path()).with_constant_weights(is_constant);
        let session = Compiler::new(graph.parse().unwrap()).options(options).build().unwrap();
        assert_eq!((infer(&session, 1), files(folder.path()).len()), (vec![w; 2], entries));
    }
}

#[test]
fn an_entry_that_is_damaged_or_misplaced_is_replaced() {
    let (folder, other, progress) = (tempdir().unwrap(), tempdir().unwrap(), Progress::default());
    let run = |offset, folder| {
        infer(&line(offset).options(progress.watch(Options::default().with_cache_dir(folder))).build().unwrap(), 1)
    };
    let [entry, other_entry] = [(0.5, folder.path()), (1.0, other.path())].map(|(offset, folder)| {
        run(offset, folder);
        folder.join(&files(folder)[0])
    });
    let good = fs::read(&entry).unwrap();
    for bad in [&good[..good.len() / 2], b"", b"something else", &fs::read(other_entry).unwrap()] {
        fs::write(&entry, bad).unwrap();
        progress.take();
        assert_eq!(run(0.5, folder.path()), [2.5, 2.5]);
        assert!(progress.has_seen_passes());
        assert_eq!(fs::read(&entry).unwrap(), good);
    }
}

#[test]
fn a_cache_that_cannot_be_written_stops_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let session = line(0.5).options(Options::default().with_cache_dir(file.path())).build().unwrap();
    assert_eq!(infer(&session, 1), [2.5, 2.5]);
}
