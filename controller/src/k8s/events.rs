//! Creates Kubernetes Events, rate-limited to protect the API server.
//!
//! kube's `Recorder` does not fit: it merges Events that differ only in their message and keeps the
//! first message, which would hide each further program that is blocked in a pod.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams, core::ObjectMeta};
use palisade_telemetry::metrics::Series;
use tokio::{
    sync::mpsc::{Receiver, Sender, channel},
    time::{sleep, timeout},
};
use tracing::debug;

use super::rate_limiter::{RateLimit, RateLimiter};

/// Limits a process to 20 Events per second.
const POST_LIMIT: RateLimit =
    RateLimit { window: Duration::from_millis(50), max_key_count: 1, max_count_per_key: 1 };
const QUEUE_CAPACITY: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// An Event to create for `object`.
pub struct EventRequest {
    pub object: ObjectReference,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Queues Events for posting. A full queue or a failed request drops the Event.
#[derive(Clone)]
pub struct EventSender {
    queue: Sender<EventRequest>,
    dropped: Series,
}

impl EventSender {
    /// Returns the sender, and the future that posts its Events with the source `component`.
    /// `dropped` counts the dropped Events.
    pub fn new(
        client: Client,
        component: &'static str,
        dropped: Series,
    ) -> (Self, impl Future<Output = ()>) {
        let (queue, requests) = channel(QUEUE_CAPACITY);
        let post_events = post_events(client, component, requests, dropped.clone());
        (Self { queue, dropped }, post_events)
    }

    /// Queues `request` without blocking.
    pub fn send(&self, request: EventRequest) {
        self.queue.try_send(request).unwrap_or_else(|_| self.dropped.inc());
    }
}

async fn post_events(
    client: Client,
    component: &str,
    mut requests: Receiver<EventRequest>,
    dropped: Series,
) {
    let mut rate_limiter = RateLimiter::default();
    while let Some(request) = requests.recv().await {
        while !rate_limiter.try_acquire(&POST_LIMIT, (), Timestamp::now()) {
            sleep(POST_LIMIT.window).await;
        }
        let event = build_event(component, request);
        // Kubernetes stores the Events of cluster-scoped objects in the namespace `default`.
        let namespace = event.involved_object.namespace.as_deref().unwrap_or("default");
        let api = Api::<Event>::namespaced(client.clone(), namespace);
        let result = timeout(REQUEST_TIMEOUT, api.create(&PostParams::default(), &event)).await;
        if !matches!(result, Ok(Ok(_))) {
            debug!("cannot create an Event: {result:?}");
            dropped.inc();
        }
    }
}

fn build_event(component: &str, request: EventRequest) -> Event {
    let EventRequest { object, is_warning, reason, message } = request;
    let now = Some(Time(Timestamp::now()));
    Event {
        metadata: ObjectMeta { generate_name: Some("palisade-".into()), ..Default::default() },
        involved_object: object,
        type_: Some(if is_warning { "Warning" } else { "Normal" }.to_owned()),
        reason: Some(reason.to_owned()),
        message: Some(message),
        source: Some(EventSource { component: Some(component.to_owned()), host: None }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}

#[cfg(test)]
mod tests {
    use std::{future::ready, time::Instant};

    use serde_json::json;
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;
    use crate::k8s::mock_api::{build_error, create_client};

    #[tokio::test]
    async fn posts_each_message_separately_within_the_rate_limit_and_counts_failures() {
        let (log, mut requests) = unbounded_channel();
        let client = create_client(move |head, event| {
            log.send((head.uri.path().to_owned(), event.clone())).unwrap();
            ready(if event["message"] == "fails" {
                build_error(500)
            } else {
                (201, event.to_string())
            })
        });
        let dropped = Series::default();
        let (sender, post_events) = EventSender::new(client, "palisade-test", dropped.clone());
        let object = ObjectReference { name: Some("web".into()), ..Default::default() };
        let messages = ["first", "fails", "third"];
        for message in messages.map(str::to_owned) {
            sender.send(EventRequest {
                object: object.clone(),
                is_warning: true,
                reason: "ExecBlocked",
                message,
            });
        }
        drop(sender);
        let start = Instant::now();
        timeout(Duration::from_mins(1), post_events).await.unwrap();
        assert!(start.elapsed() >= 2 * POST_LIMIT.window);

        for message in messages {
            let (path, event) = requests.try_recv().unwrap();
            assert_eq!(path, "/api/v1/namespaces/default/events");
            let actual = ["message", "reason", "type", "source", "involvedObject"]
                .map(|field| &event[field]);
            let expected =
                json!([message, "ExecBlocked", "Warning", {"component": "palisade-test"}, object]);
            assert_eq!(json!(actual), expected);
        }
        assert_eq!(dropped.get(), 1);
    }
}
