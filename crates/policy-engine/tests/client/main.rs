//! Tests the API call client against servers that each test starts on loopback.

#![allow(clippy::unwrap_used, reason = "a test's helper fails by panicking")]

mod egress;
mod requests;
mod server;
mod tls;

use std::time::Duration;

use palisade_api::gate::Method;
use palisade_policy_engine::{
    ApiCallClient, Auth, Call, Target, Trust,
    client::{Client, Settings},
};
use tokio::time::Instant;

const LONG_TIMEOUT: Duration = Duration::from_secs(60);

fn build_get_call(url: String) -> Call {
    build_call_with(url, Trust::Default, Auth::None)
}

fn build_call_with(url: String, trust: Trust, auth: Auth) -> Call {
    Call {
        target: Target::Service { trust, auth },
        method: Method::Get,
        url: url.parse().unwrap(),
        headers: Vec::new(),
        body: None,
        timeout: LONG_TIMEOUT,
        retries: 0,
        cache_ttl: Duration::ZERO,
    }
}

fn build_client() -> Client {
    Client::new(Settings::default())
}

/// Returns the reply as JSON text, or the error message.
async fn send_call(client: &Client, call: Call) -> String {
    match client.call(call, Instant::now() + LONG_TIMEOUT).await {
        Ok(reply) => serde_json::to_string(&reply).unwrap(),
        Err(error) => error.to_string(),
    }
}

#[track_caller]
fn assert_contains(output: String, expected: &str) {
    assert!(output.contains(expected), "{output:?} does not contain {expected:?}");
}
