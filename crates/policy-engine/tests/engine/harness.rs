//! Policies in YAML, requests in JSON, and a mock client that replies through a handler.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use palisade_policy_engine::{
    ApiCallClient, Call, CallError, Index, Json, Outcome, Policy, Review,
};
use serde_json::{Value, json};
use tokio::time::Instant;

pub const DEADLINE: Duration = Duration::from_secs(8);

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// An Enforce policy `p` with one rule `r`, which matches Pods unless `rule` sets `match`.
pub fn build_policy(mut rule: Value) -> Value {
    rule["name"] = "r".into();
    if rule["match"].is_null() {
        rule["match"] = json!({"resources": {"kinds": ["Pod"]}});
    }
    if rule["validate"].is_null() {
        rule["validate"] = json!({"deny": {}});
    }
    json!({"metadata": {"name": "p"}, "spec": {"validationFailureAction": "Enforce", "rules": [rule]}})
}

/// A policy that denies every pod, with `message`.
pub fn build_message_policy(context: Value, message: &str) -> Value {
    let conditions = json!([{"key": [message], "operator": "NotEquals", "value": ""}]);
    build_policy(
        json!({"context": context, "validate": {"message": message, "deny": {"conditions": conditions}}}),
    )
}

pub fn get_compile_error(policy: &Value) -> String {
    Policy::compile(policy, &[]).err().expect("the policy was accepted").to_string()
}

pub fn build_pod() -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": "web", "namespace": "shop", "labels": {"app": "web"}},
        "spec": {"containers": [
            {"name": "main", "image": "ghcr.io/acme/web:1.2"},
            {"name": "proxy", "image": "nginx"},
        ]},
    })
}

pub fn build_create_request(object: Value) -> Value {
    let version = object["apiVersion"].as_str().unwrap();
    let (group, version) = version.split_once('/').unwrap_or(("", version));
    json!({
        "uid": "1", "operation": "CREATE",
        "kind": {"group": group, "version": version, "kind": object["kind"]},
        "name": object["metadata"]["name"], "namespace": object["metadata"]["namespace"],
        "userInfo": {"username": "ann", "groups": ["staff"]},
        "object": object, "oldObject": null,
    })
}

pub fn build_update_request(old: Value, new: Value) -> Value {
    set_path(set_path(build_create_request(new), "/oldObject", old), "/operation", "UPDATE")
}

/// A DELETE request as the API server sends it, with a null `object`.
pub fn build_delete_request(object: Value) -> Value {
    set_path(
        set_path(build_update_request(object.clone(), object), "/object", Value::Null),
        "/operation",
        "DELETE",
    )
}

/// A request to create a pod whose annotation `x` is `text`.
pub fn build_annotated_request(text: &str) -> Value {
    build_create_request(set_path(build_pod(), "/metadata/annotations/x", text))
}

pub fn set_path(mut value: Value, path: &str, new: impl Into<Value>) -> Value {
    *path.split('/').skip(1).fold(&mut value, |value, key| match key.parse::<usize>() {
        Ok(index) => &mut value[index],
        Err(_) => &mut value[key],
    }) = new.into();
    value
}

type Handler = dyn Fn(&Call) -> Result<Value, &'static str> + Send + Sync;

pub struct MockClient {
    handler: Box<Handler>,
    /// The duration of each call on Tokio's paused clock.
    pub delay: Duration,
    calls: Mutex<Vec<Call>>,
}

#[derive(Debug)]
pub struct EvaluationResult {
    pub outcomes: Vec<Outcome>,
    pub denial: Option<String>,
    pub warnings: Vec<String>,
}

impl MockClient {
    pub fn new(
        handler: impl Fn(&Call) -> Result<Value, &'static str> + Send + Sync + 'static,
    ) -> Self {
        Self { handler: Box::new(handler), delay: Duration::ZERO, calls: Mutex::default() }
    }

    pub fn from_reply(reply: Value) -> Self {
        Self::new(move |_| Ok(reply.clone()))
    }

    pub fn get_calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    pub fn evaluate(&self, policies: &[Value], request: &Value) -> EvaluationResult {
        let policies =
            policies.iter().map(|policy| Policy::compile(policy, &[]).map(Arc::new).unwrap());
        let index = Index::new(policies, &["palisade-system".to_owned()]);
        let body = json!({"request": request}).to_string();
        let mut review = Review::parse(body.as_bytes()).unwrap();
        review.parent_kind = request["parentKind"].as_str().map(str::to_owned);
        let labels = BTreeMap::from([("tier".to_owned(), "prod".to_owned())]);
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let verdict = runtime.unwrap().block_on(async {
            index.evaluate(&review, &labels, self, Instant::now() + DEADLINE).await
        });
        EvaluationResult {
            denial: verdict.format_denial(),
            warnings: verdict.format_warnings().collect(),
            outcomes: verdict.results.into_iter().map(|result| result.outcome).collect(),
        }
    }

    /// The outcome of a policy's only rule, if it matches.
    pub fn evaluate_rule(&self, policy: &Value, request: &Value) -> Option<Outcome> {
        self.evaluate(std::slice::from_ref(policy), request).outcomes.pop()
    }
}

pub fn evaluate_rule(policy: &Value, request: &Value) -> Option<Outcome> {
    MockClient::new(|_| Err("connection refused")).evaluate_rule(policy, request)
}

pub fn build_violation(message: &str) -> Option<Outcome> {
    Some(Outcome::Fail(message.to_owned()))
}

#[track_caller]
pub fn expect_error(outcome: Option<Outcome>) -> String {
    let Some(Outcome::Error(message)) = outcome else { panic!("not an error: {outcome:?}") };
    message
}

impl ApiCallClient for MockClient {
    async fn call(&self, call: Call, _: Instant) -> Result<Json, CallError> {
        self.calls.lock().unwrap().push(call.clone());
        tokio::time::sleep(self.delay).await;
        let reply = (self.handler)(&call).map_err(|cause| CallError(cause.to_owned()))?;
        Ok(serde_json::from_value(reply).unwrap())
    }

    async fn get_config_map(
        &self,
        namespace: &str,
        name: &str,
        _: Instant,
    ) -> Result<Json, CallError> {
        let data = json!({"registries": r#"["ghcr.io/*"]"#, "shop": "ghcr.io/*"});
        match (namespace, name) {
            ("default", "allowed") => Ok(serde_json::from_value(json!({"data": data})).unwrap()),
            _ => Err(CallError("not found".to_owned())),
        }
    }
}
