//! Request encoding, response parsing, retries, deduplication and caching.

use std::{future::pending, sync::Arc};

use bytes::Bytes;
use futures::{future::join_all, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{Response, Version, body::Frame};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
    sync::Notify,
};

use crate::{server::*, *};

fn build_streamed_reply(chunks: impl Iterator<Item = Bytes> + Send + Sync + 'static) -> Reply {
    Response::new(StreamBody::new(stream::iter(chunks.map(|chunk| Ok(Frame::data(chunk))))).boxed())
}

#[tokio::test]
async fn posts_json_and_reads_chunked_reply() {
    let handler = |_, _| async {
        build_streamed_reply(["\u{feff}{\"a\"", ": [1, ", "2]}\r\n"].map(Bytes::from).into_iter())
    };
    let server = Server::start(None, handler).await;
    let build_header = |value: &str| ("x-team".parse().unwrap(), value.parse().unwrap());
    let headers = vec![build_header("a"), build_header("b")];
    let post = Call {
        method: Method::Post,
        body: Some("{}".into()),
        headers,
        ..build_get_call(server.get_loopback_url("/p?q=1"))
    };
    assert_eq!(send_call(&build_client(), post).await, r#"{"a":[1,2]}"#);

    let (request, _) = &server.get_requests()[0];
    assert_eq!(format!("{} {}", request.method(), request.uri()), "POST /p?q=1");
    assert_eq!(request.body(), "{}");
    assert_eq!(request.headers()["content-type"], "application/json");
    assert_eq!(Vec::from_iter(request.headers().get_all("x-team")), ["a", "b"]);
}

#[tokio::test]
async fn errors_name_their_cause_and_omit_the_body() {
    let server = Server::start(None, |path, _| async move {
        match &*path {
            "/broken" => build_reply(500, "private"),
            "/text" => build_reply(200, "private"),
            "/deep" => build_reply(200, "[".repeat(100_000)),
            "/large" => build_reply(200, vec![b' '; (4 << 20) + 1]),
            "/endless" => build_streamed_reply(std::iter::repeat(vec![b' '; 1 << 16].into())),
            "/redirect" => {
                let mut redirect = build_reply(307, "");
                redirect.headers_mut().insert("location", "/elsewhere".parse().unwrap());
                redirect
            }
            _ => build_reply(200, [&b"1"[..], &vec![b' '; (4 << 20) - 1]].concat()),
        }
    })
    .await;
    for (path, expected) in [
        ("/broken", "status 500"),
        ("/text", "the reply is not JSON (line 1, column 1)"),
        ("/deep", "the reply is not JSON (line 1, column 128)"),
        ("/large", "the reply is larger than 4 MiB"),
        ("/endless", "the reply is larger than 4 MiB"),
        ("/redirect", "status 307, and redirects are not followed"),
        ("/largest", "1"),
    ] {
        assert_eq!(
            send_call(&build_client(), build_get_call(server.get_loopback_url(path))).await,
            expected
        );
    }
    assert_eq!(server.get_requests().len(), 7);

    // Bound, so that no other process can use the port, but not listening.
    let unlistened_socket = TcpSocket::new_v4().unwrap();
    unlistened_socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let call = build_get_call(format!("http://{}/", unlistened_socket.local_addr().unwrap()));
    assert_eq!(send_call(&build_client(), call).await, "cannot connect: connection refused");
}

#[tokio::test]
async fn slow_call_times_out_without_blocking_others() {
    let server = Server::start(None, |path, _| async move {
        if path == "/slow" { pending().await } else { build_reply(200, "true") }
    })
    .await;
    let (client, slow, short_timeout) = (
        build_client(),
        build_get_call(server.get_loopback_url("/slow")),
        Duration::from_millis(50),
    );
    let other_calls = async {
        let short_call = Call { timeout: short_timeout, ..slow.clone() };
        assert_eq!(send_call(&client, short_call).await, "timed out after 50ms");
        let result = client.call(slow.clone(), Instant::now() + short_timeout).await;
        assert_eq!(result.unwrap_err().0, "timed out at the webhook's deadline");
        assert_eq!(
            send_call(&client, build_get_call(server.get_loopback_url("/fast"))).await,
            "true"
        );
    };
    tokio::select! {
        output = send_call(&client, slow.clone()) => panic!("the slow call ended with {output}"),
        () = other_calls => {}
    }
}

#[tokio::test]
async fn retries_only_transient_failures_up_to_limit() {
    for (status, retries, expected, attempt_count) in [
        (503, 2, "2", 3),
        (503, 1, "status 503", 2),
        (429, 0, "status 429", 1),
        (404, 2, "status 404", 1),
    ] {
        let handler = move |_, request_index: usize| async move {
            build_reply(if request_index < 2 { status } else { 200 }, request_index.to_string())
        };
        let server = Server::start(None, handler).await;
        assert_eq!(
            send_call(
                &build_client(),
                Call { retries, ..build_get_call(server.get_loopback_url("/")) }
            )
            .await,
            expected
        );
        assert_eq!(server.get_requests().len(), attempt_count);
    }
}

#[tokio::test]
async fn resends_call_when_connection_closes() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let call = build_get_call(format!("http://{}/", listener.local_addr().unwrap()));
    tokio::spawn(async move {
        for response in ["", "HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ntrue"] {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert_ne!(stream.read(&mut [0; 4096]).await.unwrap(), 0);
            stream.write_all(response.as_bytes()).await.unwrap();
        }
    });
    assert_eq!(send_call(&build_client(), call).await, "true");
}

#[tokio::test]
async fn reuses_connections_over_http1_and_http2() {
    let ca = TestCa::new();
    for (protocol, version) in [("h2", Version::HTTP_2), ("http/1.1", Version::HTTP_11)] {
        let server = Server::start_counter(ca.build_acceptor("127.0.0.1", protocol, false)).await;
        let call = build_call_with(
            server.get_loopback_url("/"),
            Trust::Bundle(ca.pem().into()),
            Auth::None,
        );
        let client = build_client();
        for request_index in 0..20 {
            assert_eq!(send_call(&client, call.clone()).await, request_index.to_string());
        }
        let requests = server.get_requests();
        assert!(requests.iter().all(|(request, _)| request.version() == version));
        // An HTTP/1 connection returns to the pool asynchronously, after its reply.
        let peers =
            std::collections::HashSet::<_>::from_iter(requests.iter().map(|(_, peer)| peer));
        assert!(peers.len() < requests.len() / 2, "{peers:?}");
    }
}

#[tokio::test]
async fn deduplicates_calls_in_flight_even_if_first_caller_times_out() {
    let release = Arc::new(Notify::new());
    let server = Server::start(None, {
        let release = release.clone();
        move |_, request_index: usize| {
            let release = release.clone();
            async move {
                if request_index == 0 {
                    release.notified().await;
                }
                build_reply(200, request_index.to_string())
            }
        }
    })
    .await;
    let (client, call) = (build_client(), build_get_call(server.get_loopback_url("/")));
    let first = async {
        let deadline = Instant::now() + Duration::from_millis(20);
        assert!(client.call(call.clone(), deadline).await.is_err());
        release.notify_one();
    };
    let (_, others) =
        futures::join!(first, join_all((0..8).map(|_| send_call(&client, call.clone()))));
    assert_eq!(others, ["0"; 8]);
    assert_eq!(send_call(&client, call).await, "1");
}

#[tokio::test]
async fn caches_only_successful_replies_of_identical_calls() {
    let handler = |_, request_index: usize| async move {
        build_reply(if request_index == 0 { 500 } else { 200 }, request_index.to_string())
    };
    let (server, client) = (Server::start(None, handler).await, build_client());
    for (body, expected) in [("1", "status 500"), ("1", "1"), ("1", "1"), ("2", "2"), ("1", "1")] {
        let call = Call {
            method: Method::Post,
            body: Some(body.into()),
            cache_ttl: LONG_TIMEOUT,
            ..build_get_call(server.get_loopback_url("/"))
        };
        assert_eq!(send_call(&client, call).await, expected);
    }
}

#[test]
fn deduplicates_calls_started_by_concurrent_threads() {
    const THREAD_COUNT: usize = 8;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (server, client) = (runtime.block_on(Server::start_counter(None)), build_client());
    let barrier = std::sync::Barrier::new(THREAD_COUNT);
    for iteration in 0..20 {
        // The runtime is idle until every thread has polled its call, so no call completes early.
        let start_call = || {
            let _runtime_guard = runtime.enter();
            let call = build_get_call(server.get_loopback_url("/"));
            let mut future = Box::pin(send_call(&client, call));
            barrier.wait();
            assert!(futures::FutureExt::now_or_never(&mut future).is_none());
            future
        };
        let calls = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..THREAD_COUNT).map(|_| scope.spawn(start_call)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        });
        assert_eq!(runtime.block_on(join_all(calls)), vec![iteration.to_string(); THREAD_COUNT]);
    }
}
