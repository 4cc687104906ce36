//! Loading the next batches while this one is worked on.

use std::sync::mpsc;
use std::thread;

use crate::Dataset;

/// Enough to ride out a slow read, and little to hold.
const WAITING: usize = 2;

/// Gives `work` the `items`, which are loaded from `data`. If that is streamed, another thread keeps a few ahead.
pub fn load_ahead<T: Send, R>(
    data: &Dataset,
    mut items: impl Iterator<Item = T> + Send,
    work: impl FnOnce(&mut dyn Iterator<Item = T>) -> R,
) -> R {
    if !data.is_streamed() {
        return work(&mut items);
    }
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(WAITING);
        scope.spawn(move || items.try_for_each(|item| sender.send(item).map_err(drop)));
        work(&mut receiver.into_iter())
    })
}
