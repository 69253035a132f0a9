//! Context entries: the data sources of a rule.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::build_any_json_schema;

/// A named data source. Set exactly one of apiCall, configMap and variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ContextEntry {
    /// The variable name that expressions use to read the data.
    pub name: String,
    /// An HTTP request to the Kubernetes API server or to a JSON web service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_call: Option<ApiCall>,
    /// A ConfigMap, whose data and metadata expressions read as NAME.data and NAME.metadata.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map: Option<ConfigMapReference>,
    /// A literal value, or one computed from other variables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variable: Option<Variable>,
}

/// An HTTP request. Set either urlPath or service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ApiCall {
    /// A path on the Kubernetes API server, as accepted by `kubectl get --raw`, such as
    /// /api/v1/namespaces/{{request.namespace}}/pods. Inserted values are percent-encoded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_path: Option<String>,
    /// A call to a JSON web service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceCall>,
    /// GET, the default, or POST.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    /// The members of the JSON object that a POST sends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data: Vec<DataItem>,
    /// A JMESPath expression that transforms the response, such as "items | length(@)".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jmes_path: Option<String>,
    /// The entry's value if the call fails for any reason, or if jmesPath fails or returns null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub default: Option<Value>,
    /// How long a response is cached for identical calls, such as 30s. By default, responses are
    /// not cached.
    #[serde(default, rename = "cacheTTL", skip_serializing_if = "Option::is_none")]
    pub cache_ttl: Option<String>,
}

/// The URL and connection settings of a JSON web service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ServiceCall {
    /// The service's URL, typically https://{service}.{namespace}:{port}/{path}. The path and the
    /// query may contain {{ }} expressions, whose values are percent-encoded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// An alias of url.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_path: Option<String>,
    /// PEM certificates of the CAs that are trusted to verify the server's certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    /// GET, the default, or POST. An alias of apiCall.method.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    /// An alias of method.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_type: Option<Method>,
    /// The members of the JSON object that a POST sends. An alias of apiCall.data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data: Vec<DataItem>,
    /// Additional HTTP headers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<Parameter>,
    /// Parameters that are added to the URL's query. A list repeats its key for each item.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub query: Vec<Parameter>,
    /// How Palisade authenticates to the service. The default is token for an in-cluster Service
    /// whose certificate is verified, unless headers has an Authorization header. Otherwise the
    /// default is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auth: Option<Auth>,
    /// The timeout of one attempt, such as 500ms. The default is 3s. The webhook's deadline also
    /// bounds every call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<String>,
    /// The number of retries after a failed call, from 0 (the default) to 5.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retries: Option<u8>,
    /// Disables verification of the server's certificate. The token is then not sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub insecure_skip_verify: Option<bool>,
}

/// The HTTP method of an API call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[allow(missing_docs, reason = "variant docs drop null from an optional field's CRD enum")]
pub enum Method {
    #[default]
    Get,
    Post,
}

/// One member of a POST's body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataItem {
    /// The member's name.
    pub key: String,
    /// Any JSON. A string that is one {{ }} expression takes the type of its result.
    #[schemars(schema_with = "build_any_json_schema")]
    pub value: Value,
}

/// A header or a query parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    /// The name of the header or query parameter.
    pub key: String,
    /// The value, which may contain {{ }} expressions.
    pub value: String,
}

/// An authentication method and its credentials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Auth {
    /// token sends a service account token with Palisade's own audience, which the service checks
    /// with a TokenReview. basic sends the Secret's username and password. mTLS presents the
    /// Secret's tls.crt and tls.key. none sends nothing.
    #[serde(rename = "type")]
    pub kind: AuthType,
    /// For basic and mTLS: a Secret in Palisade's namespace that the operator has listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
}

/// An authentication method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AuthType {
    /// A service account token with Palisade's audience.
    Token,
    /// HTTP basic authentication with the Secret's username and password.
    Basic,
    /// A TLS client certificate from the Secret's tls.crt and tls.key.
    #[serde(rename = "mTLS")]
    MutualTls,
    /// No credentials.
    None,
}

/// A reference to a ConfigMap. Both fields may contain {{ }} expressions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigMapReference {
    /// The ConfigMap's name.
    pub name: String,
    /// The ConfigMap's namespace. If unset, the namespace "default" is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

/// A computed value. Set value, jmesPath or both.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Variable {
    /// Any JSON, whose strings may contain {{ }} expressions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub value: Option<Value>,
    /// A JMESPath expression over value, or over the other variables if there is no value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jmes_path: Option<String>,
    /// The entry's value when the result is null or cannot be computed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub default: Option<Value>,
}
