//! A background writer of ConfigMaps, and the check that each write was committed.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::ensure;
use palisade_tests::{
    BlockingApi, Namespace,
    audit::{Commit, Repository},
    wait_until,
};
use serde_json::json;

use super::{build_config_map, wait_until_synced};

const OBJECT_COUNT: usize = 5;

pub struct BackgroundWriter {
    /// The resource version of each successful write.
    versions: Arc<Mutex<Vec<String>>>,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl BackgroundWriter {
    /// Writes as `alice` once per `interval`, and continues after failed requests.
    pub fn start(ns: &Namespace, interval: Duration) -> Self {
        let (versions, is_stopped): (Arc<Mutex<Vec<_>>>, Arc<AtomicBool>) = Default::default();
        let path = format!("/api/v1/namespaces/{}/configmaps", ns.name);
        let (persisted, must_stop) = (versions.clone(), is_stopped.clone());
        let thread = thread::spawn(move || {
            let api = BlockingApi::connect("alice").unwrap();
            for iteration in (0..).take_while(|_| !must_stop.load(Ordering::Relaxed)) {
                let name = format!("load-{}", iteration % OBJECT_COUNT);
                let data = json!({"turn": format!("{iteration} of {:?}", thread::current().id())});
                let body = build_config_map(&name, data);
                if let Ok(object) =
                    api.send("APPLY", &format!("{path}/{name}?fieldManager=a"), &body)
                {
                    let version = object["metadata"]["resourceVersion"].as_str().unwrap();
                    persisted.lock().unwrap().push(version.to_owned());
                }
                thread::sleep(interval);
            }
        });
        Self { versions, is_stopped, thread: Some(thread) }
    }

    /// Waits until `count` more writes have succeeded.
    #[track_caller]
    pub fn wait_for_writes(&self, count: usize) {
        let count_writes = || self.versions.lock().unwrap().len();
        let target_count = count_writes() + count;
        wait_until("more writes", || {
            ensure!(
                count_writes() >= target_count,
                "{} of {target_count} writes have succeeded",
                count_writes()
            );
            Ok(())
        });
    }

    /// Stops the writer, and asserts that each write has exactly one commit, in order and
    /// attributed to no other user. Returns the commits.
    #[track_caller]
    pub fn assert_all_committed(mut self, ns: &Namespace, repository: &Repository) -> Vec<Commit> {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
        wait_until_synced(ns, repository);
        let versions = self.versions.lock().unwrap();
        let get_version =
            |commit: &Commit| commit.get_trailer("Resource-Version").unwrap_or_default().to_owned();
        let mut commits = repository.list_commits();
        commits.retain(|commit| commit.paths.iter().any(|path| path.contains("/load-")));
        let first = commits.iter().position(|commit| get_version(commit) == versions[0]);
        let commits = commits.split_off(first.unwrap_or_default());
        assert_eq!(commits.iter().map(get_version).collect::<Vec<_>>(), *versions);
        assert_eq!(
            commits.iter().find(|commit| !["alice", "unknown"].contains(&&*commit.author)),
            None
        );
        commits
    }
}

impl Drop for BackgroundWriter {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}
