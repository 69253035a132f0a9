//! Measures the latency that Palisade adds to each container's start. The runtime calls NRI plugins
//! sequentially, so that latency is the time between a timing plugin registered before Palisade's
//! two plugins and another registered after them.

use std::{collections::HashMap, fs, time::Instant};

use anyhow::Result;
use palisade_agent::nri::{Connection, Event, EventType};
use palisade_tests::get_cluster_directory;
use tokio::{net::UnixStream, sync::watch};

/// The two timing plugins.
pub struct NriTimer {
    first: Connection,
    last: Connection,
}

impl NriTimer {
    pub async fn register() -> Result<Self> {
        Ok(Self { first: register_plugin("09").await?, last: register_plugin("20").await? })
    }

    /// Returns the milliseconds between the two plugins for the next `container_count` containers.
    pub async fn measure_starts(self, container_count: usize) -> Result<Vec<f64>> {
        let Self { mut first, mut last } = self;
        let forwarded_at = watch::Sender::new(Instant::now());
        let serve_first = async {
            loop {
                let (call, _) = first.next_event().await?;
                forwarded_at.send_replace(Instant::now());
                first.send_verdict(call, Ok(())).await?;
            }
        };
        let serve_last = async {
            let (mut latencies, mut started) = (HashMap::new(), Vec::new());
            while started.len() < container_count {
                let (call, event) = last.next_event().await?;
                if let Event::Admit(kind, _, container) = event {
                    let latency = latencies.entry(container.id).or_insert(0.0);
                    *latency += forwarded_at.borrow().elapsed().as_secs_f64() * 1e3;
                    started.extend((kind == EventType::StartContainer).then_some(*latency));
                }
                last.send_verdict(call, Ok(())).await?;
            }
            Ok(started)
        };
        tokio::select! {
            failure = serve_first => failure,
            result = serve_last => result,
        }
    }
}

/// Registers a timing plugin at `index`, and waits until the runtime has synchronized it.
async fn register_plugin(index: &str) -> Result<Connection> {
    let init = fs::read_to_string(get_cluster_directory().join("init.pid"))?;
    let socket =
        UnixStream::connect(format!("/proc/{}/root/run/nri/nri.sock", init.trim())).await?;
    let kinds = &[EventType::CreateContainer, EventType::StartContainer];
    let mut connection = Connection::register(socket, index, "timer", kinds).await?;
    let (call, _) = connection.next_event().await?;
    connection.send_verdict(call, Ok(())).await?;
    Ok(connection)
}
