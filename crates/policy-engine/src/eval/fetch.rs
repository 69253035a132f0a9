//! Runs the API call or ConfigMap read that a context entry requests.

use hyper::http::uri::Authority;
use tokio::time::Instant;

use super::error::{EvalError, SharedError};
use crate::{
    call::{ApiCallClient, Call, Target},
    json::Json,
};

pub enum Fetch {
    Call(Box<Call>),
    ConfigMap { namespace: String, name: String },
}

pub struct Reply {
    pub value: Result<Json, SharedError>,
    /// Whether the call had a `*` or a `?` in its data.
    pub sent_wildcard: bool,
}

impl Fetch {
    pub async fn run(self, client: &impl ApiCallClient, deadline: Instant) -> Reply {
        let action = match &self {
            Self::Call(call) if call.target == Target::ApiServer => {
                format!("{} on the API server", call.url.path())
            }
            Self::Call(call) => {
                format!("calling {}", call.url.authority().map_or("", Authority::as_str))
            }
            Self::ConfigMap { namespace, name } => format!("reading ConfigMap {namespace}/{name}"),
        };
        let sent_wildcard = matches!(&self, Self::Call(call) if has_wildcard(call));
        let reply = async {
            match self {
                Self::Call(call) => client.call(*call, deadline).await,
                Self::ConfigMap { namespace, name } => {
                    client.get_config_map(&namespace, &name, deadline).await
                }
            }
        };
        let value = match tokio::time::timeout_at(deadline, reply).await {
            Ok(reply) => reply.map_err(|cause| EvalError::Call { action, cause }),
            Err(_) => Err(EvalError::CallTimeout { action }),
        };
        Reply { value: value.map_err(SharedError::new), sent_wildcard }
    }
}

fn has_wildcard(call: &Call) -> bool {
    let url = call.url.path_and_query().map_or("", |target| target.as_str());
    let mut texts =
        call.headers.iter().map(|header| header.1.as_bytes()).chain(call.body.as_deref());
    // A string that contains a list is parsed as JSON, where a `\u` escape can encode either
    // wildcard.
    let has_unicode_escape = |text: &[u8]| text.windows(2).any(|pair| pair == br"\u");
    ["%2A", "%3F", "%5Cu"].iter().any(|escape| url.contains(escape))
        || texts
            .any(|text| text.contains(&b'*') || text.contains(&b'?') || has_unicode_escape(text))
}
