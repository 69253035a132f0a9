//! Tests of the writers, with a real index and a mock API server.

mod mock_api;
mod proposal;
mod status;
mod tuning;

use k8s_openapi::jiff::Timestamp;
use palisade_api::proto::{self, controller_message::Message};
use serde_json::{Value, from_value, json};
use tokio::sync::mpsc::unbounded_channel;

use self::mock_api::{MockApi, NOT_FOUND, Reply};
use super::Writers;
use crate::{
    k8s::events::EventSender,
    runtime::{
        index::{Connection, Index, Settings, Task},
        metrics::Metrics,
        model::{Key, PodInfo, PolicyInfo},
        owner_resolver::OwnerResolver,
        shared_index::SharedIndex,
    },
};

/// The pod `shop/web` on node `a`, whose agent is connected.
struct Fixture {
    api: MockApi,
    writers: Writers,
    connection: Connection,
}

impl Fixture {
    fn new(pod_labels: Value) -> Self {
        let settings =
            Settings { namespace: "palisade".into(), learning: true, ..Settings::default() };
        let mut index = Index::new(settings, Timestamp::now());
        let spec = json!({"nodeName": "a", "containers": [{"name": "app"}]});
        let mut pod = json!({"metadata": build_metadata("web", "pod-uid"), "spec": spec});
        pod["metadata"]["labels"] = pod_labels;
        let (id, info) = PodInfo::from_object(from_value(pod).unwrap());
        index.set_pod(id, Some(info));
        let connection = index.connect("a".into(), &proto::Hello::default());

        let (api, metrics) = (MockApi::default(), Metrics::default());
        let client = api.create_client();
        let (events, _) = EventSender::new(client.clone(), "test", metrics.dropped_events.clone());
        let index = SharedIndex::new(index, unbounded_channel().0, events);
        let owners = OwnerResolver::new(client.clone(), index.clone());
        let writers = Writers { client, namespace: "palisade".into(), index, owners, metrics };
        Self { api, writers, connection }
    }

    /// Also creates the policy `p`, to which the pod is bound.
    fn with_policy() -> Self {
        let fixture = Self::new(json!({palisade_api::names::POLICY_LABEL: "p"}));
        let policy =
            json!({"metadata": build_metadata("p", "policy-uid"), "spec": {"mode": "protect"}});
        let (key, info) = PolicyInfo::from_object(from_value(policy).unwrap());
        fixture.writers.index.with_lock(|index| index.set_policy(key, Some(info)));
        fixture
    }

    fn send_report(&self, report: proto::Report) {
        self.writers.index.with_lock(|index| index.handle_report(&self.connection, &report));
    }

    /// Drains the agent's messages, and returns the sequence number that they acknowledge.
    fn take_acknowledgement(&self) -> Option<u64> {
        let take_next_message =
            || self.writers.index.with_lock(|index| index.take_next_message(&self.connection));
        std::iter::from_fn(take_next_message).find_map(|message| match message {
            Message::Acknowledged(sequence) => Some(sequence),
            _ => None,
        })
    }

    /// Runs `task`, and asserts that it succeeds and sends exactly the requests in `exchanges`.
    /// Each is given as a method and a path suffix. Returns the bodies of the requests.
    async fn expect_requests<const N: usize>(
        &self,
        task: Task,
        exchanges: [(&str, &str, Reply); N],
    ) -> [Value; N] {
        let (expected, replies): (Vec<_>, Vec<_>) =
            exchanges.into_iter().map(|(method, suffix, reply)| ((method, suffix), reply)).unzip();
        self.api.set_replies(replies);
        self.writers.run_task(task, 0).await.unwrap();
        let (request_lines, bodies): (Vec<_>, Vec<_>) =
            self.api.take_requests().into_iter().unzip();
        for (line, (method, suffix)) in request_lines.iter().zip(&expected) {
            assert!(
                line.starts_with(method) && line.ends_with(suffix),
                "expected {expected:?}, got {request_lines:?}"
            );
        }
        bodies.try_into().unwrap_or_else(|_| panic!("expected {expected:?}, got {request_lines:?}"))
    }
}

fn build_key(name: &str) -> Key {
    Key { namespace: "shop".into(), name: name.into() }
}

fn build_metadata(name: &str, uid: &str) -> Value {
    json!({"namespace": "shop", "name": name, "uid": uid, "resourceVersion": "7"})
}

fn build_delete_reply() -> Reply {
    Reply::Object(json!({"kind": "Status", "status": "Success"}))
}
