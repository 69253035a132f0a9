//! Formats errors for the terminal.

/// Formats an error and its causes on one line. An API error contributes only its status message.
pub fn format_error(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        match cause.downcast_ref() {
            Some(kube::Error::Api(status)) => {
                parts.push(status.message.clone());
                break;
            }
            Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => {
                let cause = error.root_cause();
                parts.push(format!("no response from the API server ({cause}); check --context"));
                break;
            }
            _ if parts.last().is_some_and(|last| last.contains(&cause.to_string())) => {}
            _ => parts.push(cause.to_string()),
        }
    }
    parts.join(": ")
}
