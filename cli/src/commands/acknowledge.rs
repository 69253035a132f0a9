//! `acknowledge`: clears the reviewed violations of a policy.

use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use kube::api::PostParams;
use palisade_api::{Violations, WorkloadPolicyTuning};

use super::violations::build_table;
use crate::{
    client::{Cluster, DryRun, WriteArgs},
    output::{print_note, text::pluralize},
    policy::{remove_reviewed, summarize_violations},
    workloads::TargetArgs,
};

/// The arguments of `acknowledge`.
#[derive(Args)]
pub struct Acknowledge {
    #[command(flatten)]
    target_args: TargetArgs,
    #[command(flatten)]
    write_args: WriteArgs,
}

impl Acknowledge {
    /// Removes the violations from the tuning's status, and prints those that were removed.
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let policy = self.target_args.target.load_policy(cluster).await?;
        let mut summaries = summarize_violations(&policy)?;
        let reviewed = policy.tuning.status.clone().unwrap_or_default().violations;
        let remaining = self.clear_violations(cluster, &policy.name(), &reviewed).await;
        let remaining = remaining
            .with_context(|| format!("cannot clear the violations of {}", policy.format_ref()))?;

        let mut cleared_count = reviewed.total_violations;
        summaries.retain(|summary| {
            let is_kept = remaining.get_count(&summary.container, &summary.executable).is_some();
            cleared_count -= if is_kept { summary.count } else { 0 };
            !is_kept
        });
        let output = &self.write_args.output;
        if !summaries.is_empty() || output.format.is_some() {
            output.print_list(&summaries, &build_table(&summaries, false), "")?;
        }
        let cleared = pluralize(cleared_count, "violation");
        self.write_args.print_result(format!("{}: {cleared} acknowledged", policy.format_ref()));
        if remaining.total_violations > 0 {
            let list = format!("palisade violations {}", self.target_args.target);
            let list = cluster.format_command(list);
            print_note(format!("More violations arrived meanwhile. To review them: {list}"));
        }
        Ok(())
    }

    /// Removes `reviewed` from the status of the tuning `name`, and returns the violations that
    /// remain.
    async fn clear_violations(
        &self,
        cluster: &Cluster,
        name: &str,
        reviewed: &Violations,
    ) -> Result<Violations> {
        let params = PostParams { dry_run: self.write_args.is_dry_run(), ..Default::default() };
        let start = Instant::now();
        loop {
            let Some(mut tuning) = cluster.get::<WorkloadPolicyTuning>(name).await? else {
                return Ok(Violations::default());
            };
            let stored = &mut tuning.status.get_or_insert_default().violations;
            let remaining = remove_reviewed(stored, reviewed);
            if remaining == *stored || self.write_args.dry_run == DryRun::Client {
                return Ok(remaining);
            }
            stored.clone_from(&remaining);
            // The controller also writes with the resourceVersion as a precondition, so neither
            // write can undo the other.
            let api = cluster.api::<WorkloadPolicyTuning>();
            match api.replace_status(name, &params, &tuning).await {
                Err(kube::Error::Api(status))
                    if status.code == 409 && start.elapsed() < self.write_args.timeout => {}
                result => return Ok(result.map(|_| remaining)?),
            }
        }
    }
}
