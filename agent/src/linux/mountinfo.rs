//! The mounts that are visible in a `/proc/PID/mountinfo`.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// One line of `/proc/PID/mountinfo`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The filesystem's device number, in the kernel's internal encoding.
    pub device: u32,
    /// The mounted subtree, as a path from the root of its filesystem.
    #[serde(rename = "source")]
    pub root: PathBuf,
    /// The mount point, relative to the process's root.
    #[serde(rename = "at")]
    pub mount_point: PathBuf,
    /// The filesystem type, such as `overlay`.
    #[serde(rename = "kind")]
    pub fs_type: String,
    /// Whether the mount has the `ro` option.
    pub read_only: bool,
    /// The superblock options of a cgroup v1 mount, which include its controllers.
    #[serde(skip)]
    pub controllers: Vec<String>,
}

struct Line {
    id: u32,
    parent: u32,
    mount: Mount,
}

/// Returns the mounts that no other mount hides, each before its submounts. A mount whose paths are
/// not UTF-8 is omitted, because no entry can refer to it.
pub fn parse_visible(mountinfo: &[u8]) -> Vec<Mount> {
    let mut lines: Vec<Line> =
        mountinfo.split(|byte| *byte == b'\n').filter_map(parse_line).collect();
    let ids: HashSet<u32> = lines.iter().map(|line| line.id).collect();
    // Of two mounts on one mount point the later hides the earlier, so it is sorted first.
    lines.reverse();
    lines.sort_by(|a, b| a.mount.mount_point.cmp(&b.mount.mount_point));
    let mut children: HashMap<Option<u32>, Vec<Line>> = HashMap::new();
    for line in lines {
        let parent = Some(line.parent).filter(|parent| *parent != line.id && ids.contains(parent));
        children.entry(parent).or_default().push(line);
    }

    let mut visible_mounts: Vec<Mount> = Vec::new();
    let mut pending = filter_uncovered(children.remove(&None));
    while let Some(line) = pending.pop() {
        let child_mounts = filter_uncovered(children.remove(&Some(line.id)));
        if child_mounts.last().is_none_or(|first| first.mount.mount_point != line.mount.mount_point)
        {
            visible_mounts.push(line.mount);
        }
        pending.extend(child_mounts);
    }
    visible_mounts
}

/// Returns the sorted `siblings` that no other sibling is mounted over, in reverse order.
fn filter_uncovered(siblings: Option<Vec<Line>>) -> Vec<Line> {
    let mut siblings = siblings.unwrap_or_default();
    siblings.dedup_by(|later, kept| later.mount.mount_point.starts_with(&kept.mount.mount_point));
    siblings.reverse();
    siblings
}

fn parse_line(line: &[u8]) -> Option<Line> {
    let mut fields = str::from_utf8(line).ok()?.split(' ');
    let (id, parent) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    let (major, minor) = fields.next()?.split_once(':')?;
    let device = major.parse::<u32>().ok()? << 20 | minor.parse::<u32>().ok()?;
    let root = fields.next()?;
    let root = unescape(root.strip_suffix("//deleted").unwrap_or(root));
    let mount_point = unescape(fields.next()?);
    let read_only = fields.next()?.split(',').any(|option| option == "ro");
    let mut fields = fields.skip_while(|field| *field != "-").skip(1);
    let fs_type = fields.next()?.to_owned();
    let options = fields.nth(1).filter(|_| fs_type == "cgroup");
    let controllers = options.iter().flat_map(|list| list.split(',')).map(Into::into).collect();
    Some(Line {
        id,
        parent,
        mount: Mount { device, root, mount_point, fs_type, read_only, controllers },
    })
}

/// The backslash is replaced last, so that its output is not unescaped again.
fn unescape(field: &str) -> PathBuf {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(field.to_owned(), |text, (from, to)| text.replace(from, to)).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn omits_hidden_mounts() {
        let mounts = parse_visible(
            b"5 2 0:5 / /proc rw - proc proc rw\n\
              2 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
              6 2 0:6 / /data/old rw - tmpfs tmpfs rw\n\
              7 2 0:7 / /data rw - tmpfs tmpfs rw\n\
              8 7 8:1 /vol/run.sh//deleted /data ro - ext4 /dev/sda1 rw\n",
        );
        let mount_points: Vec<_> =
            mounts.iter().map(|mount| (mount.mount_point.to_str(), mount.device)).collect();
        let disk = 8 << 20 | 1;
        assert_eq!(mount_points, [(Some("/"), disk), (Some("/data"), disk), (Some("/proc"), 5)]);
        assert_eq!(mounts[1].root.to_str(), Some("/vol/run.sh"));
        assert!(mounts[1].read_only);
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config(256))]

        #[test]
        fn unescapes_any_mount_point(name in "[a0-4é \t\n\\\\]{1,12}") {
            let escape = |c: char| if " \t\n\\".contains(c) { format!("\\{:03o}", c as u8) } else { c.into() };
            let escaped: String = name.chars().map(escape).collect();
            let line = format!("2 1 0:1 / /{escaped} rw - tmpfs tmpfs rw");
            prop_assert_eq!(&parse_visible(line.as_bytes())[0].mount_point, &PathBuf::from(format!("/{name}")));
        }
    }
}
