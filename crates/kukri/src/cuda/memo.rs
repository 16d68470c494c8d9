//! Results that take longer to derive than to look up.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

/// Many times the products of a large model's step. A full memo starts again.
const ENTRIES: usize = 8192;

/// A few of a key's numbers, since hashing all of it would be slow. Keys that agree in them replace each other.
pub(super) type Digest = [u64; 4];

/// Empty where the digest has only been met.
type Entry<K, V> = Option<Box<(K, V)>>;

pub(super) struct Memo<K, V>(Mutex<HashMap<Digest, Entry<K, V>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: PartialEq, V: Clone> Memo<K, V> {
    pub fn get(&self, digest: Digest, key: &K) -> Option<V> {
        self.0.lock().unwrap().get(&digest)?.as_ref().filter(|entry| entry.0 == *key).map(|entry| entry.1.clone())
    }

    /// Keeps a value only once its digest recurs. Keeping and freeing one that never does costs half as much as deriving it.
    pub fn offer(&self, digest: Digest, entry: impl FnOnce() -> (K, V)) {
        self.with_room().entry(digest).and_modify(|met| *met = Some(Box::new(entry()))).or_default();
    }

    pub fn get_or_insert(&self, digest: Digest, key: K, derive: impl FnOnce() -> V) -> V {
        self.get(digest, &key).unwrap_or_else(|| {
            let value = derive();
            self.with_room().insert(digest, Some(Box::new((key, value.clone()))));
            value
        })
    }

    fn with_room(&self) -> MutexGuard<'_, HashMap<Digest, Entry<K, V>>> {
        let mut entries = self.0.lock().unwrap();
        if entries.len() == ENTRIES {
            entries.clear();
        }
        entries
    }
}
