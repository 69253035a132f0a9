//! `cleanup`: removes what remains of an installation that was deleted without its uninstall Job.

mod leftovers;
mod nodes;
mod policies;
mod reset_pod;

use anyhow::{Result, bail, ensure};
use clap::Args;

use self::{leftovers::Leftovers, nodes::Nodes};
use crate::{
    client::{Cluster, ConfirmArgs, WriteArgs},
    output::{format_error, print_warning, text::pluralize},
};

/// The arguments of `cleanup`.
#[derive(Args)]
pub struct Cleanup {
    /// The agent image to run on each node [default: the one that was installed]
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    confirm_args: ConfirmArgs,
    #[command(flatten)]
    write_args: WriteArgs,
}

impl Cleanup {
    /// Removes the objects that block requests, then each node's state, and then the RBAC objects,
    /// one of which names the agent image for a repeated run.
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let Self { image, confirm_args, write_args } = self;
        let leftovers = Leftovers::find(cluster).await?;
        let nodes = Nodes::list(cluster).await?;
        let image = image.or_else(|| leftovers.get_agent_image());
        let node_action = image.as_ref().map(|image| {
            let node_count = pluralize(nodes.count(), "node");
            format!(", and end all enforcement on {node_count} by running {image} there as root")
        });
        let question = format!(
            "Delete {} of Palisade{}?",
            pluralize(leftovers.count(), "cluster-scoped object"),
            node_action.unwrap_or_default()
        );
        confirm_args.confirm(&question, &write_args)?;

        let mut deleted = leftovers.delete_admission_objects(cluster, &write_args).await?;
        policies::remove_finalizers(cluster, &write_args).await?;
        let mut failures = Vec::new();
        if let Some(image) = &image {
            failures = nodes.reset(cluster, &leftovers.namespace, image, &write_args).await?;
        }
        policies::mark_uninstalled(cluster, &write_args).await?;
        deleted.extend(leftovers.delete_rbac_objects(cluster, &write_args).await?);
        write_args.output.print_objects(&deleted)?;

        let Some(image) = image else { return report_unknown_image(&nodes, &leftovers) };
        for (node, error) in &failures {
            print_warning(format!("node/{node} was not cleaned up: {}", format_error(error)));
        }
        ensure!(
            failures.is_empty(),
            "{} may still enforce the last rules and deny container starts; to retry, run: {}",
            pluralize(failures.len(), "node"),
            cluster.format_command(format!(
                "palisade cleanup --image {image} --palisade-namespace {}",
                leftovers.namespace.name
            ))
        );
        Ok(())
    }
}

/// Fails if there is evidence that agents ran. An image is never chosen by its name, because any
/// user who may create a pod can add an image to a node.
fn report_unknown_image(nodes: &Nodes, leftovers: &Leftovers) -> Result<()> {
    let message = "no node was cleaned up, because no object names the agent image; pass --image";
    let candidates = Vec::from_iter(nodes.find_agent_images()).join(", ");
    if !candidates.is_empty() {
        bail!("{message}. The nodes have these images with its name: {candidates}");
    }
    ensure!(!leftovers.has_runtime_objects(), message);
    print_warning(message);
    Ok(())
}
