//! The built-in workload kinds, which create pods from a template.

use kube::core::{ApiResource, GroupVersionKind};

/// A built-in kind whose objects have a pod template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkloadKind {
    /// The API group, which is empty for the core group. The version is always `v1`.
    pub group: &'static str,
    /// The kind, such as `Deployment`.
    pub kind: &'static str,
    /// The abbreviation that the plugin accepts, such as `deploy`.
    pub short_name: &'static str,
    /// The field path of the pod template.
    pub template: &'static [&'static str],
    /// Whether the controller reads the policy label in the pod template, so that an object without
    /// pods still counts as a user of the policy. A Job's template is immutable, so the controller
    /// watches only a Job's metadata.
    pub is_template_watched: bool,
    otlp_attribute: Option<&'static str>,
}

/// The field path of the pod template in every kind but CronJob.
pub const TEMPLATE: &[&str] = &["spec", "template"];

/// The field path of a CronJob's pod template.
pub const JOB_TEMPLATE: &[&str] = &["spec", "jobTemplate", "spec", "template"];

/// All built-in workload kinds. A kind precedes the kinds that it owns.
pub const ALL: [WorkloadKind; 7] = [
    WorkloadKind {
        group: "",
        kind: "ReplicationController",
        short_name: "rc",
        template: TEMPLATE,
        is_template_watched: true,
        otlp_attribute: None,
    },
    WorkloadKind {
        group: "apps",
        kind: "DaemonSet",
        short_name: "ds",
        template: TEMPLATE,
        is_template_watched: true,
        otlp_attribute: Some("k8s.daemonset.name"),
    },
    WorkloadKind {
        group: "apps",
        kind: "Deployment",
        short_name: "deploy",
        template: TEMPLATE,
        is_template_watched: true,
        otlp_attribute: Some("k8s.deployment.name"),
    },
    WorkloadKind {
        group: "apps",
        kind: "ReplicaSet",
        short_name: "rs",
        template: TEMPLATE,
        is_template_watched: true,
        otlp_attribute: Some("k8s.replicaset.name"),
    },
    WorkloadKind {
        group: "apps",
        kind: "StatefulSet",
        short_name: "sts",
        template: TEMPLATE,
        is_template_watched: true,
        otlp_attribute: Some("k8s.statefulset.name"),
    },
    WorkloadKind {
        group: "batch",
        kind: "CronJob",
        short_name: "cj",
        template: JOB_TEMPLATE,
        is_template_watched: true,
        otlp_attribute: Some("k8s.cronjob.name"),
    },
    WorkloadKind {
        group: "batch",
        kind: "Job",
        short_name: "job",
        template: TEMPLATE,
        is_template_watched: false,
        otlp_attribute: Some("k8s.job.name"),
    },
];

/// Returns the built-in workload kind with this `group` and `kind`.
pub fn find_kind(group: &str, kind: &str) -> Option<&'static WorkloadKind> {
    ALL.iter().find(|workload| workload.kind == kind && workload.group == group)
}

/// Returns the name of the OpenTelemetry attribute for a workload of this `kind`, such as
/// `k8s.deployment.name`. Palisade exports none for a ReplicationController or a custom kind.
pub fn get_otlp_attribute(kind: &str) -> Option<&'static str> {
    ALL.iter().find(|workload| workload.kind == kind)?.otlp_attribute
}

impl WorkloadKind {
    /// Returns the resource through which the API server serves this kind.
    pub fn to_api_resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, "v1", self.kind))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core};

    use super::*;

    #[test]
    fn resources_equal_those_of_the_kubernetes_api() {
        let expected = [
            ApiResource::erase::<core::ReplicationController>(&()),
            ApiResource::erase::<apps::DaemonSet>(&()),
            ApiResource::erase::<apps::Deployment>(&()),
            ApiResource::erase::<apps::ReplicaSet>(&()),
            ApiResource::erase::<apps::StatefulSet>(&()),
            ApiResource::erase::<batch::CronJob>(&()),
            ApiResource::erase::<batch::Job>(&()),
        ];
        assert_eq!(ALL.map(WorkloadKind::to_api_resource), expected);
    }

    #[test]
    fn lookup_requires_both_group_and_kind() {
        assert_eq!(find_kind("batch", "CronJob").unwrap().template, JOB_TEMPLATE);
        assert_eq!(find_kind("example.com", "CronJob"), None);
    }

    #[test]
    fn otlp_attribute_is_named_after_the_kind() {
        for WorkloadKind { kind, .. } in &ALL[1..] {
            let expected = format!("k8s.{}.name", kind.to_lowercase());
            assert_eq!(get_otlp_attribute(kind), Some(expected.as_str()));
        }
        assert_eq!(["ReplicationController", "Rollout"].map(get_otlp_attribute), [None; 2]);
    }
}
