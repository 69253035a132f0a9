//! Finds credentials by their format: tokens, private keys and passwords in URLs.

use std::{ops::Range, sync::LazyLock};

use regex::Regex;

use super::values::ValueFilter;

/// The minimum length of a credential in any of these formats, including its identifying context.
const MIN_TEXT_LEN: usize = 9;

/// Each pattern starts at a word boundary. `W` is a placeholder for a URL-safe base64 character.
const TOKENS: [&str; 32] = [
    r"gh[oprsu]_[A-Za-z0-9_]{30,}",
    r"github_pat_W{40,}",
    r"gl(pat|rt|dt|ptt|cbt|ft|oas|agent)-W{20,}(\.W+)*",
    r"GR1348941W{20,}",
    r"ATATT[-A-Za-z0-9_=]{40,}",
    // Slack, Discord, Teams and Telegram.
    r"(xox[abeprs]|xapp)-[0-9]W{10,}",
    r"hooks\.slack\.com/(services|workflows|triggers)/[A-Za-z0-9/]{20,}",
    r"discord(app)?\.com/api/webhooks/[0-9]+/W{20,}",
    r"webhook\.office\.com/webhookb2/[-A-Za-z0-9_@/]{40,}",
    r"(bot)?[0-9]{8,10}:AAW{33}",
    // AWS, Google and DigitalOcean.
    r"(AKIA|ASIA)[A-Z0-9]{16}(?-u:\b)",
    r"AIzaW{35}",
    r"ya29\.W{20,}(\.W+)*",
    r"GOCSPX-W{20,}",
    r"do[opr]_v1_[0-9a-f]{64}",
    // Stripe, OpenAI and Anthropic, SendGrid, Hugging Face, Shopify and Tailscale.
    r"([rs]k_(live|test)|whsec)_[A-Za-z0-9]{16,}",
    r"sk-((proj|ant|svcacct|admin)-W{32,}|[A-Za-z0-9]{32,})",
    r"SG\.W{16,}\.W{32,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"shp(at|ca|pa|ss)_[0-9a-f]{32}",
    r"tskey-[a-z]+-W{20,}",
    // Package and image registries.
    r"npm_[A-Za-z0-9]{36}",
    r"pypi-AgEW{40,}",
    r"dckr_[op]at_W{20,}",
    // Vault, Grafana, Rancher and k3s.
    r"hv[bsr]\.W{24,}",
    r"gl(sa|c)_[-A-Za-z0-9_+/=]{32,}",
    r"(token|kubeconfig)-[-a-z0-9]{5,40}:[a-z0-9]{54}",
    r"K10[0-9a-f]{64}::[[:graph:]]+",
    // A JSON Web Token, an age identity and an Authorization header.
    r"eyJW{8,}\.eyJW{8,}\.W*",
    r"AGE-SECRET-KEY-(PQ-)?1[A-Z0-9]{50,}",
    r"Bearer [-A-Za-z0-9_.~+/]{24,}=*",
    r"PuTTY-User-Key-File-(?s:.*)",
];

/// Password hashes, and PEM or PGP private keys. A key with no end line extends to the end of the text.
const DELIMITED: [&str; 2] = [
    r"\$(2[abxy]|apr1|[156y]|argon2(id|i|d)|scrypt)\$[A-Za-z0-9./+=,$]{20,}",
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?s:.*?-----END [A-Z0-9 ]*-----|.*)",
];

/// Syntax in which a password has no name. Each pattern captures the password.
const POSITIONAL_PASSWORDS: [&str; 7] = [
    // The data source names of Go's MySQL driver and of Oracle's JDBC driver.
    r#"[A-Za-z0-9_]:([^[:space:]"']{1,128})@(?:tcp|unix)\("#,
    r#"jdbc:oracle:[a-z]+:[A-Za-z0-9_]+/([^[:space:]@]+)@"#,
    r#"(?i-u:identified (?:with [a-z0-9_]+ )?by) '([^']+)'"#,
    // HAProxy's users, a Redis ACL, and a header that a proxy sets.
    r#"(?:insecure-password +|stats auth [^[:space:]:]{1,128}:)([^[:space:]]+)"#,
    r#"user [^[:space:]]{1,128} (?:on|off) (?:[-+~&][^[:space:]]{0,128} ){0,8}>([^[:space:]]+)"#,
    r#"(?i-u:header (?:set )?(?:authorization|(?:x-)?api-key|x-auth-token) +"?(?:basic |bearer )?)([^[:space:]";]+)"#,
    // A .netrc file.
    r#"login [^[:space:]]{1,128} password ([^[:space:]]+)"#,
];

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let tokens = TOKENS.join("|").replace('W', "[-A-Za-z0-9_]");
    let pattern = format!(r"(?-u:\b)(?:{tokens})|{}", DELIMITED.join("|"));
    Regex::new(&pattern).expect("the patterns are constant")
});

static POSITIONAL_PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&POSITIONAL_PASSWORDS.join("|")).expect("the patterns are constant")
});

/// Appends the byte range of each credential of a known format in `text` to `spans`.
pub fn find_known_formats(text: &str, spans: &mut Vec<Range<usize>>) {
    if text.len() < MIN_TEXT_LEN {
        return;
    }
    spans.extend(TOKEN.find_iter(text).map(|token| token.range()));
    if POSITIONAL_PASSWORD.is_match(text) {
        let passwords = POSITIONAL_PASSWORD.captures_iter(text);
        let passwords = passwords.filter_map(|groups| groups.iter().skip(1).flatten().next());
        let passwords =
            passwords.filter(|password| ValueFilter::Password.matches(password.as_str()));
        spans.extend(passwords.map(|password| password.range()));
    }
    if text.contains('@') {
        let mut offset = 0;
        for (index, after_scheme) in text.split("://").enumerate() {
            if let Some(range) = find_url_credential(after_scheme).filter(|_| index > 0) {
                spans.push(offset + range.start..offset + range.end);
            }
            offset += after_scheme.len() + "://".len();
        }
    }
}

/// Returns the password of the URL whose authority `text` starts with, or a token given as its user.
///
/// Passwords are often not percent-encoded, so a password may contain `@`, `/` or `#`.
fn find_url_credential(text: &str) -> Option<Range<usize>> {
    let url = text.split([' ', '\t', '\r', '\n', '"']).next()?;
    let user_info = &url[..url.rfind('@')?];
    let user = user_info.split([':', '@']).next()?;
    let password = user_info[user.len()..].strip_prefix(':').unwrap_or_default();
    // In `host:8080/path@tag` and `[::1]/@x`, the `@` is in the path.
    let port = password.split_once(['/', '?', '#']).map(|(port, _)| port);
    let is_port = |port: &str| {
        port.parse::<u16>().is_ok() || port.starts_with('$') && !ValueFilter::Password.matches(port)
    };
    if user.contains(['/', '?', '#', '[']) || port.is_some_and(is_port) {
        return None;
    }
    let is_token = ValueFilter::Random.matches(user);
    let start = if is_token { 0 } else { user.len() + 1 };
    (is_token || ValueFilter::Password.matches(password)).then_some(start..user_info.len())
}
