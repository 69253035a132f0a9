//! Distinguishes a literal credential from a reference to one, and from a setting.

use std::sync::LazyLock;

use regex::Regex;

/// The length of a value's examined prefix. The limit keeps scanning linear in the size of a text.
const MAX_EXAMINED_LEN: usize = 256;

const MIN_RANDOM_LEN: usize = 16;

/// Values that enable or disable a feature, or denote an absent credential.
const BOOLEANS_AND_NULLS: [&str; 16] = [
    "", "0", "1", "~", "auto", "disabled", "enabled", "false", "nil", "no", "none", "null", "off",
    "on", "true", "yes",
];

/// Variables, templates and pointers into a secret store.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    compile_alternatives(&[
        r"\$\(.*\).*",
        // The start of `"$(cat "$FILE")"`, up to its inner quote.
        r":?(\$\{[A-Za-z_]+:-)?\$\((<|[a-z_]+)( .*)?",
        r"\$\{.*\}.*",
        r"\$__?[a-z]+\{.*\}",
        r"\$([A-Z_][A-Z0-9_]*|[0-9@*]|[a-z]+([_.][A-Za-z0-9]+)+)([^A-Za-z0-9_].*)?",
        r"\$(?i-u:password|passwd|pass|token|secret|key)",
        r"\{\{.*\}\}.*",
        r"\{%.*%\}.*",
        r"<%.*%>.*",
        r"[#%]\{.*\}",
        r"\{(env|file)[.:].*\}",
        r"%\([A-Za-z_]+\)s|%[a-z]|%[A-Za-z_]+%",
        r"`.*`",
        r"<[A-Za-z][-A-Za-z_ :/#.]*>",
        r"(ENC[\[(]|vault:|ref\+[a-z0-9]+://|op://|arn:aws|env:|file:|os\.environ/).*",
        // A call or an index in a script.
        r#"[A-Za-z_][A-Za-z_.:]*(\(\)|[(\[]["'].*[)\]]).*"#,
    ])
});

/// `${NAME:-default}` of a shell, or Spring's `${NAME:default}`. It captures the default.
static VARIABLE_WITH_DEFAULT: LazyLock<Regex> = LazyLock::new(|| {
    compile_alternatives(&[r"\$\{(?:[A-Za-z0-9_]+:[-=]|[a-z]*[A-Z_.][A-Za-z0-9_.]*:)([^-=?+].*)\}"])
});

static ABSOLUTE_PATH: LazyLock<Regex> = LazyLock::new(|| {
    compile_alternatives(&[r"(\.|~)?(/([-a-z0-9_.]|\$[({][A-Za-z_]+[)}])+){2,}/?"])
});

static FILE_NAME: LazyLock<Regex> = LazyLock::new(|| {
    compile_alternatives(&[r"[-A-Za-z0-9_./]+\.(conf|crt|jks|json|key|p12|pem|pfx|txt|ya?ml)"])
});

/// `NAME` or `NAMESPACE/NAME`.
static OBJECT_NAME: LazyLock<Regex> =
    LazyLock::new(|| compile_alternatives(&[r"([-a-z0-9]+/)?[a-z0-9][-a-z0-9.]*"]));

static QUANTITY: LazyLock<Regex> = LazyLock::new(|| {
    compile_alternatives(&[r"-?[0-9]{1,7}(\.[0-9]+)?", r"([0-9]{1,7}(ms|[smhdwy]))+"])
});

static AUTH_MECHANISM: LazyLock<Regex> = LazyLock::new(|| {
    compile_alternatives(&[
        "(?i-u:anonymous|api[-_]?key|aws|azure|basic|bearer|cert|client|digest|external|gcp|gssapi)",
        "(?i-u:header|iam|internal|jwt|k8s|kerberos|kubernetes|ldap|local|login|md5|mtls|native)",
        "(?i-u:oauth2?|oidc|open|openid|optional|password|plain|required?|saml|server|simple)",
        "(?i-u:service[-_]?account|sso|tls|token|trust|(sasl|scram)[-a-z0-9_]*)",
        "https?://.*",
    ])
});

/// Selects the values that are credentials, depending on how specific their name is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueFilter {
    /// Any value but a reference, a boolean, a null or an absolute path.
    Password,
    /// As `Password`, but not a file name.
    Literal,
    /// As `Literal`, but not a number or a duration.
    NotQuantity,
    /// As `Literal`, but not the name of a Kubernetes object.
    NotObjectName,
    /// As `Literal`, but not a mechanism such as `ldap`.
    NotAuthMechanism,
    /// Only a value that appears to be randomly generated.
    Random,
}

impl ValueFilter {
    /// Returns the length of the prefix of a value that this filter examines.
    pub fn get_examined_len(self) -> usize {
        if self == Self::Random { 4 * MIN_RANDOM_LEN } else { MAX_EXAMINED_LEN }
    }

    /// Whether `value` is a credential.
    pub fn matches(self, value: &str) -> bool {
        let value = strip_auth_scheme(truncate(value).trim());
        if self == Self::Random && !is_random(value) {
            return false;
        }
        if let Some(captures) = VARIABLE_WITH_DEFAULT.captures(value) {
            return self.matches(&captures[1]);
        }
        if is_boolean_or_null(value) || REFERENCE.is_match(value) || ABSOLUTE_PATH.is_match(value) {
            return false;
        }
        match self {
            Self::Password => true,
            _ if FILE_NAME.is_match(value) => false,
            Self::Literal | Self::Random => true,
            Self::NotQuantity => !QUANTITY.is_match(value),
            Self::NotObjectName => !OBJECT_NAME.is_match(value) || has_random_run(value),
            Self::NotAuthMechanism => !AUTH_MECHANISM.is_match(value),
        }
    }
}

/// Truncates `text` to `MAX_EXAMINED_LEN` bytes.
pub fn truncate(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_EXAMINED_LEN)]
}

/// Removes the scheme from the value of an `Authorization` header.
pub fn strip_auth_scheme(value: &str) -> &str {
    let is_scheme = |word: &str| {
        ["apikey", "basic", "bearer", "token"]
            .iter()
            .any(|scheme| word.eq_ignore_ascii_case(scheme))
    };
    let split = truncate(value).split_once(' ').filter(|(word, _)| is_scheme(word));
    split.map_or(value, |(scheme, _)| &value[scheme.len() + 1..])
}

/// Whether `value` is a boolean, a null or empty, in any of their usual spellings.
pub fn is_boolean_or_null(value: &str) -> bool {
    BOOLEANS_AND_NULLS.iter().any(|word| word.eq_ignore_ascii_case(value))
}

/// Whether `value` appears to be randomly generated. Such text alternates between digits, lower case
/// and upper case far more often than identifiers do.
fn is_random(value: &str) -> bool {
    if value.len() < MIN_RANDOM_LEN || value.contains(char::is_whitespace) || value.contains("://")
    {
        return false;
    }
    let get_class = |byte: u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let is_transition = |pair: &&[u8]| {
        pair.iter().all(u8::is_ascii_alphanumeric) && get_class(pair[0]) != get_class(pair[1])
    };
    let transition_count = value.as_bytes().windows(2).filter(is_transition).count();
    let has_digit = value.contains(|character: char| character.is_ascii_digit());
    transition_count * if has_digit { 3 } else { 2 } >= value.len()
        || has_random_run(value)
        || value.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// Whether `value` has a long run of letters and digits with at least two digits.
fn has_random_run(value: &str) -> bool {
    value.split(|character: char| !character.is_ascii_alphanumeric()).any(|run| {
        run.len() >= MIN_RANDOM_LEN && run.bytes().filter(u8::is_ascii_digit).count() >= 2
    })
}

/// Compiles a pattern that matches a whole value if one of `alternatives` does.
fn compile_alternatives(alternatives: &[&str]) -> Regex {
    Regex::new(&format!("^(?s:{})$", alternatives.join("|"))).expect("the patterns are constant")
}
