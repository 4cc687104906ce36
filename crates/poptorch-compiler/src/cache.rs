use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Keeps the entries that were used last. One that is dropped lives on while somebody still uses it.
///
/// It is searched by a test, not by a key, because making a key would allocate.
#[derive(Debug)]
pub(crate) struct Cache<T> {
    capacity: usize,
    /// The latest is last.
    entries: Mutex<Vec<Arc<T>>>,
}

impl<T> Cache<T> {
    /// `capacity` is at least 1.
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, entries: Mutex::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.lock().len()
    }

    /// The latest is last.
    pub(crate) fn entries(&self) -> Vec<Arc<T>> {
        self.lock().clone()
    }

    pub(crate) fn get(&self, is_wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        promote(&mut self.lock(), is_wanted)
    }

    /// Adds `entry`, unless another thread has meanwhile added one that will do. Returns whichever is kept.
    pub(crate) fn insert(&self, entry: T, is_wanted: impl Fn(&T) -> bool) -> Arc<T> {
        let mut entries = self.lock();
        promote(&mut entries, is_wanted).unwrap_or_else(|| {
            if entries.len() == self.capacity {
                entries.remove(0);
            }
            let entry = Arc::new(entry);
            entries.push(Arc::clone(&entry));
            entry
        })
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<T>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn promote<T>(entries: &mut [Arc<T>], is_wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    let at = entries.iter().rposition(|entry| is_wanted(entry))?;
    entries[at..].rotate_left(1);
    entries.last().cloned()
}
