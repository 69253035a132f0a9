//! Decides whether a stopping agent cleans up its node, and when an uninstall has been abandoned.

use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;

use super::controller_client::Client;
use super::reconciler::Command;

/// How long a stopping agent waits for the controller to report the runtime component's deletion.
/// The DaemonSet's deletion can stop this pod before the controller's Deployment is deleted.
const REMOVAL_NOTICE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long an uninstall stays in effect without a stream to the controller. It exceeds the time
/// that a new leader needs to take over from a crashed one.
const ABANDONMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns whether the controller has reported that the runtime component is deleted, or does so
/// shortly. Without that report, the agent's pod is only being replaced.
pub async fn wait_for_removal_notice(client: &Client) -> bool {
    let mut removed = client.removed.subscribe();
    if *client.connected.borrow() {
        drop(timeout(REMOVAL_NOTICE_TIMEOUT, removed.wait_for(|is_removed| *is_removed)).await);
    }
    *client.removed.borrow()
}

/// Restarts the agent if an uninstall leaves it without a controller, and has not deleted the
/// runtime component. Returns only on an error.
pub async fn restart_after_abandoned_uninstall(client: Client) -> Result<()> {
    client.map.subscribe().wait_for(|map| map.uninstalled).await?;
    let mut connected = client.connected.subscribe();
    loop {
        connected.wait_for(|is_connected| !is_connected).await?;
        let reconnected = connected.wait_for(|is_connected| *is_connected);
        if timeout(ABANDONMENT_TIMEOUT, reconnected).await.is_err() && !*client.removed.borrow() {
            client.reconciler.send(Command::Restart).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::{mpsc, watch};
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn restarts_only_if_uninstalled_and_disconnected_and_not_removed() {
        for (is_uninstalled, is_connected, is_removed, expects_restart) in [
            (true, false, false, true),
            (false, false, false, false),
            (true, true, false, false),
            (true, false, true, false),
        ] {
            let (reconciler, mut commands) = mpsc::unbounded_channel();
            let (connected, removed) =
                (watch::Sender::new(is_connected), watch::Sender::new(is_removed));
            let client = Client { map: watch::Sender::default(), reconciler, connected, removed };
            client.map.send_modify(|map| map.uninstalled = is_uninstalled);
            let task = tokio::spawn(restart_after_abandoned_uninstall(client));
            sleep(ABANDONMENT_TIMEOUT / 2).await;
            assert!(commands.is_empty());
            sleep(ABANDONMENT_TIMEOUT).await;
            assert_eq!(matches!(commands.try_recv(), Ok(Command::Restart)), expects_restart);
            task.abort();
        }
    }
}
