//! Checks that the reader account may make the API requests whose paths are literals in a policy.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::{Api, Client, api::PostParams};
use palisade_api::gate::Method;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

/// The gate cannot watch every authorizer, so it polls: often for a grant, rarely for a revocation.
const DENIED_TTL: Duration = Duration::from_secs(3);
const ALLOWED_TTL: Duration = Duration::from_secs(30);
const MAX_CONCURRENT_REVIEWS: usize = 8;

/// The authorization attributes of a request. An attribute that does not apply is empty.
///
/// The fields are named as in a review's `resourceAttributes` and `nonResourceAttributes`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Permission {
    verb: &'static str,
    /// Set only for a path such as `/version`, which has no resource.
    path: String,
    group: String,
    resource: String,
    subresource: String,
    namespace: String,
    name: String,
}

impl Permission {
    /// `url` is a path on the API server, with an optional query.
    pub fn from_request(method: Method, url: &str) -> Self {
        let url = percent_decode_str(url).decode_utf8_lossy();
        let (path, query) = url.split_once('?').unwrap_or((&url, ""));
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        let (group, rest) = match &segments[..] {
            ["api", _version, rest @ ..] if !rest.is_empty() => ("", rest),
            ["apis", group, _version, rest @ ..] if !rest.is_empty() => (*group, rest),
            _ => {
                let verb = if method == Method::Post { "post" } else { "get" };
                return Self { verb, path: path.to_owned(), ..Self::default() };
            }
        };
        // The API server authorizes a request for a Namespace within that namespace.
        let (namespace, rest) = match rest {
            ["namespaces", name] | ["namespaces", name, "status" | "finalize"] => (*name, rest),
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let [resource, name, subresource] =
            [0, 1, 2].map(|index| rest.get(index).copied().unwrap_or_default());
        let (verb, name) = match method {
            Method::Post => ("create", name),
            Method::Get if name.is_empty() => ("list", find_selected_name(query).unwrap_or("")),
            Method::Get => ("get", name),
        };
        let [group, resource, subresource, namespace, name] =
            [group, resource, subresource, namespace, name].map(str::to_owned);
        Self { verb, path: String::new(), group, resource, subresource, namespace, name }
    }

    fn to_review(&self) -> serde_json::Result<SelfSubjectAccessReview> {
        let field =
            if self.resource.is_empty() { "nonResourceAttributes" } else { "resourceAttributes" };
        serde_json::from_value(json!({"spec": {field: self}}))
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parts = [
            (" ", &self.path),
            (" ", &self.resource),
            (".", &self.group),
            ("/", &self.subresource),
            (" named ", &self.name),
            (" in namespace ", &self.namespace),
        ];
        formatter.write_str(self.verb)?;
        let mut present = parts.into_iter().filter(|(_, part)| !part.is_empty());
        present.try_for_each(|(separator, part)| write!(formatter, "{separator}{part}"))
    }
}

/// Returns the `metadata.name` in the field selector of `query`, by which a list is authorized.
fn find_selected_name(query: &str) -> Option<&str> {
    let selector =
        query.split('&').find_map(|parameter| parameter.strip_prefix("fieldSelector="))?;
    let name =
        selector.split(',').find_map(|requirement| requirement.strip_prefix("metadata.name="))?;
    Some(name.trim_start_matches('='))
}

/// Caches the API server's decisions on the reader account's permissions.
pub struct PermissionChecker {
    api: Api<SelfSubjectAccessReview>,
    decisions: HashMap<Permission, Decision>,
}

struct Decision {
    is_allowed: bool,
    expiry: Instant,
    /// The newest revision of the policies that needed the permission when it was checked.
    revision: u64,
}

impl PermissionChecker {
    /// `reader` impersonates the reader account.
    pub fn new(reader: Client) -> Self {
        Self { api: Api::all(reader), decisions: HashMap::new() }
    }

    /// Checks each permission whose decision has expired, or predates the revision that needs it.
    pub async fn refresh(
        &mut self,
        required: impl Iterator<Item = (&Permission, u64)>,
    ) -> Result<()> {
        let mut revisions = HashMap::<_, u64>::new();
        for (permission, revision) in required {
            let newest = revisions.entry(permission).or_default();
            *newest = revision.max(*newest);
        }
        self.decisions.retain(|permission, decision| {
            let is_current =
                revisions.get(permission).is_some_and(|newest| *newest <= decision.revision);
            is_current && decision.expiry > Instant::now()
        });
        revisions.retain(|permission, _| !self.decisions.contains_key(permission));
        let api = &self.api;
        let reviews = stream::iter(revisions).map(|(permission, revision)| async move {
            let review = api.create(&PostParams::default(), &permission.to_review()?).await;
            let review = review
                .with_context(|| format!("checking the reader's permission to {permission}"))?;
            let is_allowed = review.status.is_some_and(|status| status.allowed);
            let expiry = Instant::now() + if is_allowed { ALLOWED_TTL } else { DENIED_TTL };
            anyhow::Ok((permission.clone(), Decision { is_allowed, expiry, revision }))
        });
        let decisions: Vec<_> =
            reviews.buffer_unordered(MAX_CONCURRENT_REVIEWS).try_collect().await?;
        self.decisions.extend(decisions);
        Ok(())
    }

    /// Returns those of `required` that were denied at the last refresh.
    pub fn get_denied<'a>(&self, required: &'a [Permission]) -> BTreeSet<&'a Permission> {
        let is_denied = |permission: &&Permission| {
            self.decisions.get(permission).is_some_and(|decision| !decision.is_allowed)
        };
        required.iter().filter(is_denied).collect()
    }

    /// Returns when the next refresh is due, if any permission is required.
    pub fn get_next_expiry(&self) -> Option<Instant> {
        self.decisions.values().map(|decision| decision.expiry).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derives_the_attributes_that_the_api_server_authorizes() {
        for (url, expected) in [
            ("/version", "get /version"),
            ("/apis/apps/v1", "get /apis/apps/v1"),
            ("/api/v1/pods?labelSelector=a%3Db", "list pods"),
            ("/api/v1/namespaces", "list namespaces"),
            ("/api/v1/namespaces/shop", "get namespaces named shop in namespace shop"),
            ("/api/v1/namespaces/shop/pods/", "list pods in namespace shop"),
            ("/api/v1/nodes?limit=1&fieldSelector=metadata.name%3Da", "list nodes named a"),
            (
                "/apis/rbac.authorization.k8s.io/v1/clusterroles/a%3Ab",
                "get clusterroles.rbac.authorization.k8s.io named a:b",
            ),
            (
                "/apis/apps/v1/namespaces/shop/deployments/web/scale",
                "get deployments.apps/scale named web in namespace shop",
            ),
        ] {
            assert_eq!(Permission::from_request(Method::Get, url).to_string(), expected);
        }
        let post = Permission::from_request(
            Method::Post,
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
        );
        assert_eq!(post.to_string(), "create subjectaccessreviews.authorization.k8s.io");
    }

    #[test]
    fn review_has_either_resource_or_non_resource_attributes() {
        let build_spec =
            |url| json!(Permission::from_request(Method::Get, url).to_review().unwrap().spec);
        let attributes = json!({"verb": "get", "path": "/version"});
        assert_eq!(build_spec("/version"), json!({"nonResourceAttributes": attributes}));
        let attributes = json!({
            "verb": "get", "group": "apps", "resource": "deployments", "subresource": "scale",
            "namespace": "shop", "name": "web",
        });
        let spec = build_spec("/apis/apps/v1/namespaces/shop/deployments/web/scale");
        assert_eq!(spec, json!({"resourceAttributes": attributes}));
    }
}
