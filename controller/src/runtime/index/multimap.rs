//! A one-to-many map, used as a reverse index to find the objects that a change affects without a
//! scan.

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
};

/// Maps each key to a non-empty set of values.
pub struct MultiMap<K, V>(HashMap<K, BTreeSet<V>>);

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V: Ord + Clone> MultiMap<K, V> {
    /// Adds or removes the pair of `key` and `value`, according to `is_present`.
    pub fn set(&mut self, key: K, value: &V, is_present: bool) {
        if is_present {
            self.0.entry(key).or_default().insert(value.clone());
        } else if let Some(values) = self.0.get_mut(&key) {
            values.remove(value);
            if values.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    /// Returns the values of `key` in ascending order.
    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    /// Returns a copy of the values, for a caller that modifies the map while iterating.
    pub fn get_cloned(&self, key: &K) -> Vec<V> {
        self.get(key).cloned().collect()
    }

    /// Whether `key` has at least one value.
    pub fn contains(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    /// Returns the keys in arbitrary order.
    #[cfg(test)]
    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}
