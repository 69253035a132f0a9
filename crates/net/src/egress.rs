//! SSRF protection: the hosts and addresses that Palisade may connect to.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;

/// A Service of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Service {
    /// The Service's name.
    pub name: String,
    /// The Service's namespace.
    pub namespace: String,
}

impl Service {
    /// Parses `name.namespace`, optionally followed by `.svc` and the cluster domain.
    pub fn from_host(host: &str) -> Option<Self> {
        let host = host.to_ascii_lowercase();
        let mut labels = host.trim_end_matches('.').split('.');
        let (name, namespace) = (labels.next()?, labels.next()?);
        let is_valid = name.starts_with(|character: char| character.is_ascii_lowercase())
            && !namespace.is_empty();
        (is_valid && labels.next().is_none_or(|label| label == "svc"))
            .then(|| Self { name: name.to_owned(), namespace: namespace.to_owned() })
    }
}

/// Allows the cluster's Services and the hosts that the operator lists.
#[derive(Clone, Debug)]
pub struct EgressPolicy {
    /// The cluster's DNS domain, such as `cluster.local`.
    pub cluster_domain: String,
    /// The entries of the chart's `gate.allowedHosts`.
    pub allowed: Vec<AllowedHost>,
}

/// An entry of `gate.allowedHosts`.
#[derive(Clone, Debug, PartialEq)]
pub enum AllowedHost {
    /// An exact host name, in lower case.
    Name(String),
    /// `*.example.com`, stored as `.example.com`.
    Subdomains(String),
    /// A CIDR range or a single IP address.
    Range(IpNet),
}

/// The classification of an allowed URL host.
#[derive(Debug, PartialEq)]
pub enum Host<'a> {
    /// A name of the form `name.namespace`. `example.com` has this form too, so the caller must
    /// confirm with the API server that the Service exists.
    Service(Service),
    /// A name that an [`AllowedHost`] matches.
    Listed(&'a str),
    /// An IP address in an allowed range.
    Address(IpAddr),
}

/// The reason that a host or an address is denied.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum EgressError {
    /// The host is neither a Service nor an allowed host.
    #[error(
        "{0} is neither a Service of the cluster (name.namespace) nor listed in the chart's \
         gate.allowedHosts"
    )]
    NotAllowed(String),
    /// The address is restricted, and no allowed range contains it.
    #[error("{0} is a local or metadata address, which only a range in gate.allowedHosts allows")]
    RestrictedAddress(IpAddr),
}

/// The cloud metadata addresses outside the link-local ranges: Alibaba, Azure, AWS and Google.
const METADATA_ADDRESSES: [&str; 4] =
    ["100.100.100.200", "168.63.129.16", "fd00:ec2::254", "fd20:ce::254"];

/// An entry of `gate.allowedHosts` that cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a host or range such as scanner.example.com, *.example.com or 10.20.0.0/16; \
     omit the scheme, port and path"
)]
pub struct InvalidHostError(String);

impl FromStr for AllowedHost {
    type Err = InvalidHostError;

    fn from_str(entry: &str) -> Result<Self, InvalidHostError> {
        if let Ok(range) = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Range(range));
        }
        let name = entry.trim_end_matches('.').to_ascii_lowercase();
        match name.strip_prefix("*.") {
            Some(domain) if is_dns_name(domain) => Ok(Self::Subdomains(format!(".{domain}"))),
            None if is_dns_name(&name) => Ok(Self::Name(name)),
            _ => Err(InvalidHostError(entry.to_owned())),
        }
    }
}

impl AllowedHost {
    /// Whether this entry matches `host`, which must be in lower case without a trailing dot.
    pub fn matches_name(&self, host: &str) -> bool {
        match self {
            Self::Name(name) => name == host,
            Self::Subdomains(suffix) => host.ends_with(suffix),
            Self::Range(_) => false,
        }
    }
}

impl EgressPolicy {
    /// Classifies `host`, or denies it. `host` must be in lower case. An IPv6 address may be in
    /// brackets.
    pub fn classify_host<'a>(&self, host: &'a str) -> Result<Host<'a>, EgressError> {
        let name = host.strip_suffix('.').unwrap_or(host);
        let classified = match host.trim_matches(['[', ']']).parse() {
            Ok(address) => self.is_in_range(address).then_some(Host::Address(address)),
            Err(_) if !is_dns_name(name) => None,
            Err(_) if self.is_listed(name) => Some(Host::Listed(name)),
            Err(_) => Service::from_host(name).map(Host::Service),
        };
        classified.ok_or_else(|| EgressError::NotAllowed(host.to_owned()))
    }

    /// Checks an address that an allowed name resolved to.
    pub fn check_address(&self, address: IpAddr) -> Result<(), EgressError> {
        if is_restricted_address(address) && !self.is_in_range(address) {
            return Err(EgressError::RestrictedAddress(address));
        }
        Ok(())
    }

    fn is_listed(&self, host: &str) -> bool {
        self.allowed.iter().any(|allowed| allowed.matches_name(host))
    }

    fn is_in_range(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.allowed
            .iter()
            .any(|allowed| matches!(allowed, AllowedHost::Range(range) if range.contains(&address)))
    }
}

fn is_dns_name(name: &str) -> bool {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    name.split('.').all(|label| !label.is_empty() && label.bytes().all(is_allowed))
}

/// Whether `address` is a loopback, link-local, unspecified, broadcast, multicast or cloud metadata
/// address, including its IPv4-mapped and NAT64 forms.
pub fn is_restricted_address(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let is_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 translates to the IPv4 address in the last 32 bits.
            [0x64, 0xff9b, ..] => is_restricted_address(IpAddr::V4((v6.to_bits() as u32).into())),
            _ => v6.is_unicast_link_local() || v6.is_unspecified(),
        },
    };
    is_local
        || address.is_loopback()
        || address.is_multicast()
        || METADATA_ADDRESSES.iter().any(|metadata| metadata.parse() == Ok(address))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn build_policy(allowed: &[&str]) -> EgressPolicy {
        let allowed = allowed.iter().map(|entry| entry.parse().unwrap()).collect();
        EgressPolicy { cluster_domain: "cluster.local".into(), allowed }
    }

    #[test]
    fn default_policy_allows_only_service_names() {
        let policy = build_policy(&[]);
        for host in ["a.b", "a.b.", "a.b.svc", "a.b.svc.cluster.local", "a.b.svc.cluster.local."] {
            assert_eq!(
                policy.classify_host(host),
                Ok(Host::Service(Service { name: "a".into(), namespace: "b".into() }))
            );
        }
        for host in [
            "a",
            "localhost",
            "a.b.c",
            "127.1",
            "a..svc",
            "a%2fb.c",
            "10.96.0.1",
            "169.254.169.254",
            "2130706433",
            "[::1]",
            "",
        ] {
            assert_eq!(policy.classify_host(host), Err(EgressError::NotAllowed(host.into())));
        }
    }

    #[test]
    fn entry_allows_matching_hosts_only() {
        let policy =
            build_policy(&["Example.com", "*.corp.example.org", "10.20.0.0/16", "2001:db8::1"]);
        for host in ["example.com", "a.corp.example.org", "a.b.corp.example.org"] {
            assert_eq!(policy.classify_host(host), Ok(Host::Listed(host)));
        }
        for host in ["10.20.3.4", "[::ffff:10.20.3.4]", "[2001:db8::1]"] {
            assert!(matches!(policy.classify_host(host), Ok(Host::Address(_))), "{host}");
        }
        for host in ["www.example.com", "corp.example.org", "a.xcorp.example.org", "10.21.0.1"] {
            assert!(policy.classify_host(host).is_err(), "{host}");
        }
    }

    #[test]
    fn denies_restricted_address_unless_range_is_listed() {
        let restricted = "127.0.0.1 127.9.9.9 0.0.0.0 169.254.169.254 224.0.0.1 255.255.255.255 ::1 :: \
                       fe80::1 ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe";
        for address in
            restricted.split(' ').chain(METADATA_ADDRESSES).map(|text| text.parse().unwrap())
        {
            assert_eq!(
                build_policy(&["example.com"]).check_address(address),
                Err(EgressError::RestrictedAddress(address))
            );
            assert_eq!(build_policy(&["0.0.0.0/0", "::/0"]).check_address(address), Ok(()));
        }
        for address in ["10.96.0.10", "192.0.2.1", "fd00:10:96::1", "64:ff9b::c000:201"] {
            assert_eq!(build_policy(&[]).check_address(address.parse().unwrap()), Ok(()));
        }
    }

    #[test]
    fn rejects_malformed_entry() {
        for entry in ["https://example.com", "example.com:443", "*", "a.*.com", "", "10.0.0.0/33"] {
            assert!(entry.parse::<AllowedHost>().is_err(), "{entry}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn host_allowed_by_default_has_two_alphanumeric_labels(host in "([a-c0-1.:/%@\\[\\]]|\\.svc){0,9}") {
            match build_policy(&[]).classify_host(&host) {
                Ok(Host::Service(Service { name, namespace })) => {
                    prop_assert!(host.starts_with(&[&*name, &*namespace].join(".")));
                    prop_assert!([name, namespace].concat().chars().all(char::is_alphanumeric));
                }
                other => prop_assert!(other.is_err()),
            }
        }
    }
}
