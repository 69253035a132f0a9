//! A cache of replies, bounded by memory use.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jmespath::Variable;
use quick_cache::{Weighter, unsync};
use tokio::time::Instant;

use crate::{Call, Json, Target, Trust};

const MAX_BYTES: u64 = 32 << 20;

type Entries = unsync::Cache<Arc<Call>, Entry, MemoryWeighter>;

pub(super) struct Cache(Mutex<Entries>);

struct Entry {
    reply: Json,
    expiry: Instant,
    bytes: u64,
}

struct MemoryWeighter;

impl Weighter<Arc<Call>, Entry> for MemoryWeighter {
    fn weight(&self, _: &Arc<Call>, entry: &Entry) -> u64 {
        entry.bytes
    }
}

impl Cache {
    pub fn new() -> Self {
        Self(Mutex::new(Entries::with_weighter(MAX_BYTES, MemoryWeighter)))
    }

    pub fn get(&self, call: &Call) -> Option<Json> {
        if call.cache_ttl.is_zero() {
            return None;
        }
        let mut entries = self.lock_entries();
        let entry = entries.get_mut(call)?;
        (entry.expiry > Instant::now()).then(|| entry.reply.clone())
    }

    pub fn insert(&self, call: &Arc<Call>, reply: &Json) {
        let expiry = Instant::now().checked_add(call.cache_ttl);
        if let Some(expiry) = expiry.filter(|_| !call.cache_ttl.is_zero()) {
            let bytes = (estimate_call_size(call) + estimate_json_size(reply)) as u64;
            self.lock_entries().insert(call.clone(), Entry { reply: reply.clone(), expiry, bytes });
        }
    }

    fn lock_entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn estimate_call_size(call: &Call) -> usize {
    let bundle_len = match &call.target {
        Target::Service { trust: Trust::Bundle(pem), .. } => pem.len(),
        _ => 0,
    };
    size_of::<Call>()
        + bundle_len
        + call.url.path_and_query().map_or(0, |path| path.as_str().len())
        + call.headers.iter().map(|(_, value)| value.len()).sum::<usize>()
        + call.body.as_ref().map_or(0, |body| body.len())
}

/// Estimates the memory of a parsed value, which is up to fifty times the length of its text.
fn estimate_json_size(json: &Variable) -> usize {
    const ALLOCATION_BYTES: usize = 32;
    const MAP_NODE_BYTES: usize = 384;
    let content_bytes = match json {
        Variable::String(text) => text.len(),
        Variable::Array(items) => items.iter().map(|item| estimate_json_size(item)).sum(),
        Variable::Object(members) => {
            let members = members
                .iter()
                .map(|(key, value)| ALLOCATION_BYTES + key.len() + estimate_json_size(value));
            MAP_NODE_BYTES + members.sum::<usize>()
        }
        _ => 0,
    };
    size_of::<Variable>() + ALLOCATION_BYTES + content_bytes
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const TTL: Duration = Duration::from_secs(30);

    fn build_call(number: usize) -> Arc<Call> {
        let url = format!("/{number}").parse().unwrap();
        Arc::new(Call { cache_ttl: TTL, ..crate::client::build_api_server_call(url) })
    }

    #[tokio::test(start_paused = true)]
    async fn reply_expires_after_ttl() {
        let (cache, reply) = (Cache::new(), Json::new(Variable::Bool(true)));
        cache.insert(&build_call(1), &reply);
        tokio::time::advance(TTL / 2).await;
        assert_eq!((cache.get(&build_call(1)), cache.get(&build_call(2))), (Some(reply), None));
        tokio::time::advance(TTL / 2).await;
        assert_eq!(cache.get(&build_call(1)), None);
    }

    #[test]
    fn evicts_replies_above_memory_limit() {
        let (cache, reply) = (Cache::new(), Json::new(Variable::String("x".repeat(1 << 20))));
        (0..100).for_each(|number| cache.insert(&build_call(number), &reply));
        let cached_count =
            (0..100).filter(|number| cache.get(&build_call(*number)).is_some()).count();
        assert!((16..=32).contains(&cached_count), "{cached_count}");
    }
}
