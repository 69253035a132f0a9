//! Opens TCP connections. The egress check runs on the resolved addresses and the connection is
//! made to those same addresses, so a second DNS answer cannot bypass the check.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::{TcpStream, lookup_host},
    time,
};

use crate::egress::{EgressError, EgressPolicy};

/// How long an attempt may be pending before the next address is tried too. See RFC 8305.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// The host to connect to.
pub enum Destination {
    /// A name to resolve, or an IP address without brackets.
    Name(String),
    /// Addresses that are already known, in order of preference.
    Addresses(Vec<IpAddr>),
}

/// The egress check for the addresses of a [`Destination`].
pub enum AddressCheck<'a> {
    /// Every address is allowed.
    AllowAll,
    /// Skips the addresses for which the function returns false. The function receives an
    /// IPv4-mapped address in its IPv4 form.
    Filter(fn(IpAddr) -> bool),
    /// Fails without any connection attempt if the policy denies one of the addresses.
    Policy(&'a EgressPolicy),
}

/// The reason that no connection was established.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The DNS lookup failed.
    #[error("{0}")]
    Resolve(io::Error),
    /// [`AddressCheck::Policy`] denied an address.
    #[error(transparent)]
    Denied(#[from] EgressError),
    /// The destination has no address, or [`AddressCheck::Filter`] skipped all of them.
    #[error("the host's addresses are not permitted")]
    NoAddress,
    /// Every attempt failed. The value is the last error.
    #[error("{0}")]
    Io(io::Error),
    /// The lookup and the attempts together exceeded this timeout.
    #[error("timed out after {0:?}")]
    Timeout(Duration),
}

/// Connects to `port` on the first allowed address of `destination` that accepts, and sets
/// `TCP_NODELAY`. `timeout` covers the DNS lookup and all attempts.
pub async fn connect_tcp(
    destination: Destination,
    port: u16,
    check: AddressCheck<'_>,
    timeout: Duration,
) -> Result<TcpStream, ConnectError> {
    let connecting = async {
        let mut addresses: Vec<SocketAddr> = match destination {
            Destination::Name(name) => {
                lookup_host((name, port)).await.map_err(ConnectError::Resolve)?.collect()
            }
            Destination::Addresses(addresses) => {
                addresses.into_iter().map(|address| (address, port).into()).collect()
            }
        };
        match check {
            AddressCheck::AllowAll => {}
            AddressCheck::Filter(is_allowed) => {
                addresses.retain(|address| is_allowed(address.ip().to_canonical()));
            }
            AddressCheck::Policy(policy) => {
                addresses.iter().try_for_each(|address| policy.check_address(address.ip()))?;
            }
        }
        race_attempts(addresses.into_iter().map(async |address| {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true).map(|()| stream)
        }))
        .await
    };
    time::timeout(timeout, connecting).await.map_err(|_| ConnectError::Timeout(timeout))?
}

/// Returns the first successful attempt. Starts the next attempt when one fails, or after
/// `CONNECTION_ATTEMPT_DELAY`.
async fn race_attempts<T>(
    mut attempts: impl Iterator<Item: Future<Output = io::Result<T>>>,
) -> Result<T, ConnectError> {
    let (mut pending, mut last_error) = (FuturesUnordered::new(), ConnectError::NoAddress);
    loop {
        pending.extend(attempts.next());
        match time::timeout(CONNECTION_ATTEMPT_DELAY, pending.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => last_error = ConnectError::Io(error),
            Ok(None) => return Err(last_error),
            Err(_elapsed) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use tokio::net::TcpSocket;

    use super::*;

    const LONG_TIMEOUT: Duration = Duration::from_secs(60);
    const FIRST: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 1));
    const SECOND: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

    /// Listens on one port of both `FIRST` and `SECOND`.
    fn listen_on_both_addresses() -> ([TcpListener; 2], u16) {
        let try_listen = || {
            let first = TcpListener::bind((FIRST, 0)).unwrap();
            let port = first.local_addr().unwrap().port();
            Some(([first, TcpListener::bind((SECOND, port)).ok()?], port))
        };
        (0..100).find_map(|_| try_listen()).expect("no port is free on both addresses")
    }

    /// Connects to `[FIRST, SECOND]`, and returns the peer's address or the error message.
    async fn connect_with_check(port: u16, check: AddressCheck<'_>) -> Result<IpAddr, String> {
        let destination = Destination::Addresses(vec![FIRST, SECOND]);
        let result = connect_tcp(destination, port, check, LONG_TIMEOUT).await;
        let stream = result.map_err(|error| error.to_string())?;
        assert!(stream.nodelay().unwrap());
        Ok(stream.peer_addr().unwrap().ip())
    }

    /// Races attempts that each take a number of milliseconds and then succeed or fail. Returns the
    /// index of the successful attempt or the error message, and the elapsed milliseconds.
    async fn race_simulated(attempts: &[(u64, bool)]) -> (Result<usize, String>, u128) {
        let start_time = time::Instant::now();
        let attempts = attempts.iter().enumerate().map(async |(index, &(millis, succeeds))| {
            time::sleep(Duration::from_millis(millis)).await;
            succeeds.then_some(index).ok_or(io::Error::other(format!("attempt {index}")))
        });
        let result = race_attempts(attempts).await.map_err(|error| error.to_string());
        (result, start_time.elapsed().as_millis())
    }

    #[tokio::test]
    async fn filter_skips_denied_addresses() {
        let (_listeners, port) = listen_on_both_addresses();
        let only_second = AddressCheck::Filter(|address| address == SECOND);
        assert_eq!(connect_with_check(port, only_second).await, Ok(SECOND));
        let error = connect_with_check(port, AddressCheck::Filter(|_| false)).await.unwrap_err();
        assert_eq!(error, "the host's addresses are not permitted");
    }

    #[tokio::test]
    async fn policy_denies_destination_if_any_address_is_denied() {
        let (_listeners, port) = listen_on_both_addresses();
        let build_policy = |range: &str| EgressPolicy {
            cluster_domain: String::new(),
            allowed: vec![range.parse().unwrap()],
        };
        let (only_first, both) = (build_policy("127.0.0.1"), build_policy("127.0.0.0/8"));
        let expected = EgressError::RestrictedAddress(SECOND).to_string();
        assert_eq!(
            connect_with_check(port, AddressCheck::Policy(&only_first)).await,
            Err(expected)
        );
        connect_with_check(port, AddressCheck::Policy(&both)).await.unwrap();
    }

    #[tokio::test]
    async fn times_out_when_listener_drops_connection_attempts() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((FIRST, 0).into()).unwrap();
        let listener = socket.listen(1).unwrap();
        let (port, timeout) = (listener.local_addr().unwrap().port(), Duration::from_millis(100));
        // The kernel drops SYN packets once the accept queue is full.
        let mut streams = Vec::new();
        let error = loop {
            assert!(streams.len() < 100, "the accept queue did not fill up");
            let destination = Destination::Name(FIRST.to_string());
            match connect_tcp(destination, port, AddressCheck::AllowAll, timeout).await {
                Ok(stream) => streams.push(stream),
                Err(error) => break error,
            }
        };
        assert_eq!(error.to_string(), "timed out after 100ms");
    }

    #[tokio::test(start_paused = true)]
    async fn starts_next_attempt_after_failure_or_delay() {
        assert_eq!(race_simulated(&[(100, true), (10, true)]).await, (Ok(0), 100));
        assert_eq!(race_simulated(&[(20, false), (10, true)]).await, (Ok(1), 30));
        assert_eq!(race_simulated(&[(9000, true), (10, true)]).await, (Ok(1), 260));
        assert_eq!(race_simulated(&[(900, true), (10, false)]).await, (Ok(0), 900));
        let expected = (Err("attempt 1".into()), 30);
        assert_eq!(race_simulated(&[(20, false), (10, false)]).await, expected);
    }
}
