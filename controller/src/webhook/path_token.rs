//! The secret token in the path that reviews are sent to.
//!
//! Most API servers send a webhook no credentials, so the path authenticates them. The API server
//! also prints the path to any user whose fail-closed call fails. The token is therefore rotated
//! after each sign of such a failure: when a replica starts, and when a review is aborted.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::{Api, Client, runtime::watcher::Config};
use palisade_policy_engine::registration::ReviewPath;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{certificates::generate_random_hex, configuration::update_configuration};
use crate::k8s::{
    watcher::{OnForbidden, watch_objects},
    work_queue::is_conflict,
};

/// How long a review with an unknown token waits, because the API server may observe a new token
/// before this replica does.
const NEW_TOKEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a replaced token stays valid, because the API server may observe the new token after
/// this replica does.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
/// Each rotation makes every API server reload its webhooks, and any user can abort a review.
const MIN_ROTATION_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct KnownToken {
    token: String,
    replacement_time: Option<Instant>,
}

impl KnownToken {
    fn is_expired(&self) -> bool {
        self.replacement_time.is_some_and(|time| time.elapsed() >= GRACE_PERIOD)
    }
}

/// The tokens that this replica accepts.
#[derive(Default)]
pub struct PathTokens {
    tokens: watch::Sender<Vec<KnownToken>>,
    rotation_requested: Notify,
}

impl PathTokens {
    /// Rotates and watches the token in the ValidatingWebhookConfiguration `name`. Signals `synced`
    /// once a token that is newer than this replica is known. Never returns.
    pub async fn run(&self, client: &Client, name: &str, synced: oneshot::Sender<()>) {
        let api = Api::all(client.clone());
        // The watch starts afterwards, so a token that was printed during an outage is never valid.
        rotate_with_retry(client, name).await;
        let config = Config::default().fields(&format!("metadata.name={name}"));
        let project = |configuration| ((), find_token(&configuration));
        let apply = |(), token: Option<_>| self.set_current(token.flatten());
        let rotate_on_request = async {
            loop {
                self.rotation_requested.notified().await;
                rotate_with_retry(client, name).await;
                sleep(MIN_ROTATION_INTERVAL).await;
            }
        };
        tokio::join!(
            watch_objects(api, config, OnForbidden::Retry, project, apply, synced),
            rotate_on_request
        );
    }

    pub fn request_rotation(&self) {
        self.rotation_requested.notify_one();
    }

    fn set_current(&self, current: Option<String>) {
        self.tokens.send_modify(|tokens| {
            tokens.retain_mut(|known| {
                known.replacement_time.get_or_insert_with(Instant::now);
                !known.is_expired() && Some(&known.token) != current.as_ref()
            });
            tokens.extend(current.map(|token| KnownToken { token, replacement_time: None }));
        });
    }

    pub async fn is_valid_token(&self, token: &str) -> bool {
        let contains_token = |tokens: &Vec<KnownToken>| {
            tokens.iter().any(|known| known.token == token && !known.is_expired())
        };
        if contains_token(&self.tokens.borrow()) {
            return true;
        }
        timeout(NEW_TOKEN_TIMEOUT, self.subscribe().wait_for(contains_token)).await.is_ok()
    }

    /// Signals every change to the webhook configuration.
    pub fn subscribe(&self) -> watch::Receiver<Vec<KnownToken>> {
        self.tokens.subscribe()
    }
}

/// Returns `None` if no policy is registered.
pub fn find_token(configuration: &ValidatingWebhookConfiguration) -> Option<String> {
    configuration.webhooks.iter().flatten().find_map(|webhook| {
        let path = webhook.client_config.service.as_ref()?.path.as_ref()?;
        Some(ReviewPath::parse(path)?.token.to_owned())
    })
}

async fn rotate_with_retry(client: &Client, name: &str) {
    while let Err(error) = update_configuration(client, name, rotate_token).await {
        if !is_conflict(&error) {
            warn!("cannot rotate the token, retrying: {error:#}");
            sleep(RETRY_DELAY).await;
        }
    }
}

fn rotate_token(configuration: &mut ValidatingWebhookConfiguration) -> Result<()> {
    let token = generate_random_hex()?;
    let webhooks = configuration.webhooks.iter_mut().flatten();
    for path in webhooks.filter_map(|webhook| webhook.client_config.service.as_mut()?.path.as_mut())
    {
        if let Some(ReviewPath { revision, .. }) = ReviewPath::parse(path) {
            *path = ReviewPath { token: &token, revision }.to_string();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn token_is_valid_from_shortly_before_it_is_watched_until_its_grace_period_ends() {
        let tokens = PathTokens::default();
        let deliver_late = async {
            sleep(NEW_TOKEN_TIMEOUT / 2).await;
            tokens.set_current(Some("old".into()));
        };
        let validity =
            tokio::join!(tokens.is_valid_token("old"), tokens.is_valid_token(""), deliver_late);
        assert_eq!(validity, (true, false, ()));

        sleep(GRACE_PERIOD * 2).await;
        tokens.set_current(Some("new".into()));
        tokens.set_current(Some("new".into()));
        assert!(tokens.is_valid_token("old").await);
        sleep(GRACE_PERIOD).await;
        assert_eq!(
            (tokens.is_valid_token("old").await, tokens.is_valid_token("new").await),
            (false, true)
        );
    }
}
