//! Locates the state files that the agent of release 0.1.0 (commit 6d339f2) wrote on a node.
//!
//! The node ran these pods in the namespace `shop`:
//!
//! | Pod | Policy |
//! |---|---|
//! | `web-56bfd9d66c-6dtbz` | `web`, in protect mode, through the label of its Deployment |
//! | `batch` | `batch`, in monitor mode |
//! | `unguarded` | `batch`; the pod started while no agent was running |
//! | `learner` | None |

use std::path::{Path, PathBuf};

pub const WEB_POD_UID: &str = "54c0bb31-22ef-4acc-bb02-adf966845a6a";
pub const LEARNER_POD_UID: &str = "2f8119f9-46c0-4b65-9b8d-cd1c200cb9b3";

/// The ID of the container `app` in the pod of the Deployment `web`.
pub const WEB_CONTAINER: &str = "30b1162874a45ad15879a25b7345e8f86cb860e02236afef851f154b9875ebf8";
pub const BATCH_CONTAINER: &str =
    "7d8a801fe589a7616b350dac5e0301d5a1a072862f8400c789c68aa2f5167ffb";
pub const UNGUARDED_CONTAINER: &str =
    "7b7adf26f59158eae3d10e0084b6974e8821cb46ab8da2e0b0909e36513b86ba";
pub const LEARNER_CONTAINER: &str =
    "af522cdae0d90e4edc95257524ac9e4edd00f4f547c7869c235ea948ef6511dd";

/// Returns the golden copy of `node_path`, an absolute path on the node.
pub fn get_path(node_path: &str) -> PathBuf {
    let node_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/v0.1.0");
    node_root.join(node_path.trim_start_matches('/'))
}
