//! Decides whether the name of a key, variable or flag denotes a credential.

use std::sync::LazyLock;

use regex::Regex;

use super::values::ValueFilter;

/// Matches a part of every word for which [`parse_noun`] returns a noun.
pub static KEYWORD: LazyLock<Regex> = LazyLock::new(|| {
    let keywords = "pass|pw|secret|token|key|cred|auth|salt|pepper|psk|cookie|sig|jwt|p12|pfx|jks";
    Regex::new(&format!("(?i-u:{keywords})")).expect("the pattern is constant")
});

const MAX_NAME_LEN: usize = 256;

/// Words after a credential noun that do not change what the name denotes: `passwordBase64`.
const ENCODING_WORDS: &str = "b64 base base64 bytes clear content data default hash hex inline json \
    literal pem plain plaintext raw str string text txt value values";

/// Words after a credential noun that denote a reference or a setting: `tokenAudience`.
const SETTING_WORDS: &str = "account accounts action address age alg algo algorithm alias allow \
    annotation annotations api arn attr attribute audience audiences auth authentication backend \
    broker bucket budget burst ca cache cert certificate chain change charset check claim claims \
    class cleanup client cluster cmd command complexity config configmap configuration context \
    controller cost count create creation days delay description dir directory disable disabled \
    domain driver duration email enable enabled encoder encoding encryption endpoint endpoints \
    engine env exp expiration expire expires expiry field file filename filepath files filter \
    folder format from generator group groups header helper hint history host hostname hours id \
    identifier ids image index interval issuer key keys kind label labels len length level life \
    lifespan lifetime limit list location login manager mapping max message method min minutes \
    mode mount ms name names namespace namespaces operator optional options param parameter path \
    paths pattern period permissions placeholder plugin policy port prefix profile project prompt \
    property protocol provider query realm ref reference refresh refs regex regexp region renewal \
    request required reset resource retention review role roles rotation scheme scope scopes \
    seconds secs selector server service size source storage store strategy subject suffix sync \
    tag target template tenant threshold time timeout title ttl type uri url usage user username \
    validation validity var variable version volume window";

/// Words before `key` that make it a credential: `apiKey`, but not `topologyKey`.
const KEY_QUALIFIERS: &str = "access account admin aes api app application auth authentication \
    client crypto decryption deploy encrypt encryption fernet gossip gpg hash hmac ingest \
    integration jwt licence license master pgp priv private root rsa secret security service \
    session shared sign signing ssh ssl subscription tls unseal write";

/// Words before `secret` that usually make the name denote a Secret object: `imagePullSecret`.
const SECRET_OBJECT_QUALIFIERS: &str = "admin ca cert certificate certs config configuration \
    credential credentials creds env external extra from keystore kubeconfig license password pull \
    registry ssh ssl target tls truststore user";

/// First words with which a number is a limit: `maxTokens`, `minPassword`.
const LIMIT_PREFIXES: &str = "max min num";

/// Setting words that, in a variable's name, may also denote the owner: `PASSWORD_SERVER`.
const OWNER_WORDS: &str = "account api auth backend broker client cluster header host id server \
    service user";

/// Words before `KEY` with which a variable holds a lookup key, unlike `STRIPE_KEY`.
const LOOKUP_KEY_QUALIFIERS: &str = "annotation bucket cache config configmap field group header id \
    index label leader lock map name namespace object partition primary queue redis routing s \
    selector shard sort tag taint topology user username";

/// Words before `pass` that make the name denote an upstream server, as in nginx's `proxy_pass`.
const UPSTREAM_QUALIFIERS: &str = "fastcgi grpc memcached scgi uwsgi";

#[derive(Clone, Copy, PartialEq)]
enum Noun {
    Password,
    Secret,
    Token,
    /// Without a qualifier, `key` usually denotes the key of a map or a label.
    Key,
    Auth,
    /// Denotes a credential only if the value is random, as `signature` does.
    Ambiguous,
}

/// The classification of a name that denotes a credential.
#[derive(Clone, Copy)]
pub struct CredentialName {
    /// Selects the scalars that are credentials.
    pub filter: ValueFilter,
    /// Whether a mapping under this name holds a credential under each key, as `passwords` does.
    is_collection: bool,
}

impl CredentialName {
    /// Returns `None` if `name` does not denote a credential.
    pub fn parse(name: &str) -> Option<Self> {
        if name.len() > MAX_NAME_LEN || !KEYWORD.is_match(name) || name.starts_with("checksum/") {
            return None;
        }
        // The prefix of a label or an annotation is a domain.
        let (prefix, local_name) = name.rsplit_once('/').unwrap_or(("", name));
        let words = split_words(local_name);
        let (index, noun) = find_last_noun(&words)?;
        let (before, after) = (&words[..index], &words[index + 1..]);
        if words.windows(2).any(|pair| pair[0] == "existing" && pair[1].starts_with("secret")) {
            return None;
        }
        let is_variable = !name.contains(|character: char| character.is_ascii_lowercase());
        let is_owner = |word: &String| is_variable && contains_word(OWNER_WORDS, word);
        if after.iter().any(|word| contains_word(SETTING_WORDS, word)) {
            let filter = match noun {
                // Vault's AppRole has a credential of this name.
                Noun::Secret if after == ["id"] => ValueFilter::Random,
                Noun::Password if after.iter().all(is_owner) => ValueFilter::NotQuantity,
                Noun::Secret | Noun::Token if after.iter().all(is_owner) => ValueFilter::Random,
                _ => return None,
            };
            return Some(Self { filter, is_collection: false });
        }
        let is_plural = words[index].ends_with('s') && !words[index].ends_with("ss");
        let is_final = after.iter().all(|word| contains_word(ENCODING_WORDS, word));
        let qualifier = before.last().map_or("", String::as_str);
        let filter = match noun {
            Noun::Password if words[index] == "pass" && is_upstream(name, qualifier) => {
                return None;
            }
            Noun::Password if name == "PWD" => return None,
            Noun::Key if ["public", "pub", "host"].contains(&qualifier) => return None,
            Noun::Key if is_final && is_variable && is_vendor(qualifier) => {
                ValueFilter::NotQuantity
            }
            Noun::Key if !is_final || !is_key_qualified(before) => ValueFilter::Random,
            Noun::Auth if is_final => ValueFilter::NotAuthMechanism,
            Noun::Ambiguous if is_variable && qualifier == "erlang" => ValueFilter::Password,
            Noun::Auth | Noun::Ambiguous => ValueFilter::Random,
            _ if contains_word(LIMIT_PREFIXES, &words[0]) => ValueFilter::NotQuantity,
            Noun::Password if is_final => ValueFilter::Password,
            Noun::Secret
                if is_plural
                    || !prefix.is_empty()
                    || contains_word(SECRET_OBJECT_QUALIFIERS, qualifier) =>
            {
                ValueFilter::NotObjectName
            }
            _ if is_final && !is_plural => ValueFilter::Literal,
            _ => ValueFilter::NotQuantity,
        };
        let is_multivalued =
            is_plural || after.iter().any(|word| word == "data" || word == "values");
        let is_collection = is_final && is_multivalued && filter != ValueFilter::Random;
        Some(Self { filter, is_collection })
    }

    /// Classifies `key`, which denotes no credential itself, in a mapping under this name.
    pub fn inherit(self, key: &str) -> Option<Self> {
        let words = split_words(key.get(..MAX_NAME_LEN).unwrap_or(key));
        let filter = if words.iter().any(|word| contains_word(SETTING_WORDS, word)) {
            return None;
        } else if words.iter().all(|word| contains_word(ENCODING_WORDS, word)) {
            let filter = match self.filter {
                ValueFilter::NotObjectName => ValueFilter::Literal,
                filter => filter,
            };
            return Some(Self { filter, is_collection: filter != ValueFilter::Random });
        } else if self.is_collection {
            ValueFilter::NotQuantity
        } else if [ValueFilter::Random, ValueFilter::NotAuthMechanism].contains(&self.filter) {
            return None;
        } else {
            ValueFilter::Random
        };
        Some(Self { filter, is_collection: false })
    }
}

/// Returns the index and type of the name's head noun: `key` in `passwordKey`.
fn find_last_noun(words: &[String]) -> Option<(usize, Noun)> {
    let nouns =
        words.iter().enumerate().filter_map(|(index, word)| Some((index, parse_noun(word)?)));
    // `SECRET_SALT` and `TOKEN_SIGNATURE` use the unambiguous noun.
    nouns.max_by_key(|(index, noun)| (*noun != Noun::Ambiguous, *index))
}

/// Classifies `word`, which may be a compound with no separator, such as `pgpassword`.
fn parse_noun(word: &str) -> Option<Noun> {
    let singular = word.strip_suffix('s').filter(|_| !word.ends_with("ss")).unwrap_or(word);
    let has_suffix = |suffixes: &str| suffixes.split(' ').any(|suffix| singular.ends_with(suffix));
    let is_unrelated = contains_word("bypass compass multipass oldpwd overpass surpass", singular);
    Some(match singular {
        _ if is_unrelated => return None,
        "pw" | "rootpw" | "bindpw" | "psk" => Noun::Password,
        _ if has_suffix("password passwd passphrase passcode passkey pass pwd") => Noun::Password,
        _ if has_suffix("secret") => Noun::Secret,
        "cred" | "pepper" | "salt" => Noun::Token,
        _ if has_suffix("token credential") => Noun::Token,
        "auth" | "authorization" | "basicauth" | "masterauth" => Noun::Auth,
        "key" => Noun::Key,
        _ if word == "jks" => Noun::Ambiguous,
        "cookie" | "jwt" | "keystore" | "keytab" | "p12" | "pfx" | "sig" | "signature" => {
            Noun::Ambiguous
        }
        _ if contains_word(KEY_QUALIFIERS, singular.strip_suffix("key")?) => Noun::Token,
        _ => return None,
    })
}

/// Whether the words `before` the noun `key` make the name a credential. `passwordSecretKey` is only
/// the key under which a Secret holds the password.
fn is_key_qualified(before: &[String]) -> bool {
    match before {
        [.., noun, qualifier] if qualifier == "secret" && parse_noun(noun).is_some() => false,
        [.., qualifier] => contains_word(KEY_QUALIFIERS, qualifier),
        [] => false,
    }
}

/// Whether `qualifier` can name the service that a key is for, as in `STRIPE_KEY`.
fn is_vendor(qualifier: &str) -> bool {
    let is_listed = |list| contains_word(list, qualifier);
    let is_known = is_listed(LOOKUP_KEY_QUALIFIERS) || is_listed(KEY_QUALIFIERS);
    !qualifier.is_empty() && !is_known && parse_noun(qualifier).is_none()
}

/// Whether `name` denotes an upstream server. nginx's `proxy_pass` does, and `PROXY_PASS` is a
/// password.
fn is_upstream(name: &str, qualifier: &str) -> bool {
    name == "proxy_pass" || name == "ProxyPass" || contains_word(UPSTREAM_QUALIFIERS, qualifier)
}

fn contains_word(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// Splits at punctuation and at changes of case, in lower case and without trailing digits.
fn split_words(name: &str) -> Vec<String> {
    let bytes = name.as_bytes();
    let mut spaced = String::with_capacity(name.len() * 2);
    for (index, byte) in bytes.iter().enumerate() {
        let follows_upper_case = index > 0 && bytes[index - 1].is_ascii_uppercase();
        let precedes_lower_case = bytes.get(index + 1).is_some_and(u8::is_ascii_lowercase);
        if byte.is_ascii_uppercase() && (!follows_upper_case || precedes_lower_case) {
            spaced.push(' ');
        }
        spaced.push(
            if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b' ' }.into(),
        );
    }
    let words = spaced.split(' ').map(|word| match word {
        "b64" | "base64" | "p12" => word,
        _ => word.trim_end_matches(|character: char| character.is_ascii_digit()),
    });
    words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}
