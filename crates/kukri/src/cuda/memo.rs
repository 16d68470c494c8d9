//! Results that take longer to derive than to look up.

use std::collections::HashMap;
use std::sync::Mutex;

/// Many times the products of a large model's step. A full memo starts again.
const ENTRIES: usize = 8192;

/// A few of a key's numbers, since hashing all of it would be slow. Keys that agree in them replace each other.
pub(super) type Digest = [u64; 4];

pub(super) struct Memo<K, V>(Mutex<HashMap<Digest, Box<(K, V)>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: PartialEq, V: Clone> Memo<K, V> {
    pub fn get(&self, digest: Digest, key: &K) -> Option<V> {
        self.0.lock().unwrap().get(&digest).filter(|entry| entry.0 == *key).map(|entry| entry.1.clone())
    }

    pub fn insert(&self, digest: Digest, key: K, value: V) {
        let mut entries = self.0.lock().unwrap();
        if entries.len() == ENTRIES {
            entries.clear();
        }
        entries.insert(digest, Box::new((key, value)));
    }

    pub fn get_or_insert(&self, digest: Digest, key: K, derive: impl FnOnce() -> V) -> V {
        self.get(digest, &key).unwrap_or_else(|| {
            let value = derive();
            self.insert(digest, key, value.clone());
            value
        })
    }
}
