//! Results that are worth keeping, within a budget.

use std::hash::Hash;
use std::rc::Rc;

use rustc_hash::FxHashMap;

/// Room for several hundred steps on a whole IPU, which is more than lie between a layer and its next copy.
const BUDGET_BYTES: usize = 32 << 20;

/// Keeps results that have an entry for each tile. It starts afresh when full, so it never grows with the program.
pub(super) struct Cache<K, V> {
    known: FxHashMap<K, Rc<V>>,
    bytes: usize,
}

impl<K: Hash + Eq, V> Cache<K, V> {
    pub(super) fn new() -> Self {
        Self { known: FxHashMap::default(), bytes: 0 }
    }

    /// The value for `key`. If it is not known, `make` gives it and its size in bytes.
    pub(super) fn get(&mut self, key: K, make: impl FnOnce() -> (V, usize)) -> Rc<V> {
        if let Some(value) = self.known.get(&key) {
            return Rc::clone(value);
        }
        let (value, bytes) = make();
        if self.bytes + bytes > BUDGET_BYTES {
            *self = Self::new();
        }
        self.bytes += bytes;
        Rc::clone(self.known.entry(key).or_insert(Rc::new(value)))
    }
}
