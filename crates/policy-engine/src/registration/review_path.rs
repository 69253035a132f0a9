//! The URL path to which the API server sends reviews.

use std::fmt;

/// The URL path `/review/{token}/{revision}`.
#[derive(Debug, PartialEq)]
pub struct ReviewPath<'a> {
    /// The secret that authenticates the API server.
    pub token: &'a str,
    /// The newest policy that the registration covers, as a resource version.
    pub revision: u64,
}

impl<'a> ReviewPath<'a> {
    /// Returns `None` if `path` has another form.
    pub fn parse(path: &'a str) -> Option<Self> {
        let (token, revision) = path.strip_prefix("/review/")?.split_once('/')?;
        Some(Self { token, revision: revision.parse().ok()? })
    }
}

impl fmt::Display for ReviewPath<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "/review/{}/{}", self.token, self.revision)
    }
}
