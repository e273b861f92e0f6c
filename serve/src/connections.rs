//! Accepts connections, and closes idle ones so that they cannot lock others out.

use std::iter;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use hyper::Request;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;

/// How long a client may read none of its response before it is cut off and its buffers are freed.
const READER_PATIENCE: Duration = Duration::from_secs(120);
/// The most that is buffered for a connection, and so the longest head of a request.
const BUFFER_BYTES: usize = 64 << 10;
/// How many connections may be open beside those of the requests in hand. It bounds the memory of their buffers.
const SPARE_CONNECTIONS: usize = 4096;
/// The descriptors that are left for the model's files, its devices and the workers that render templates.
const RESERVED_DESCRIPTORS: usize = 128;
/// How long a new connection has to send its request before it may be closed to make room for another.
const GRACE: Duration = Duration::from_secs(1);
/// How long to wait for a connection to close before asking another to.
const EVICTION_INTERVAL: Duration = Duration::from_millis(2);

/// Serves up to `requests` at once until `stopping` changes or closes, and then until those in hand are answered.
pub(crate) async fn serve(
    listener: TcpListener,
    router: Router,
    requests: usize,
    read_timeout: Duration,
    mut stopping: watch::Receiver<()>,
) {
    let descriptors = raise_descriptor_limit();
    let most = (descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2)).min(requests + SPARE_CONNECTIONS);
    let mut http = http1::Builder::new();
    // This timeout also covers the wait between one request and the next.
    http.timer(TokioTimer::new()).header_read_timeout(read_timeout).max_buf_size(BUFFER_BYTES);
    let shared = Arc::new(Shared { http, router, crowded: Notify::new(), stopping: stopping.clone() });
    let mut open = JoinSet::new();
    let accepting = async {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                // Either the client has gone already, or something else has used up the descriptors.
                shared.crowded.notify_one();
                sleep(EVICTION_INTERVAL).await;
                continue;
            };
            while open.try_join_next().is_some() {}
            while open.len() >= most {
                shared.crowded.notify_one();
                let _ = timeout(EVICTION_INTERVAL, open.join_next()).await;
            }
            open.spawn(serve_connection(socket, Arc::clone(&shared)));
        }
    };
    tokio::select! {
        _ = accepting => {}
        _ = stopping.changed() => {}
    }
    drop(listener);
    while open.join_next().await.is_some() {}
}

/// The state that the tasks of all connections share.
struct Shared {
    http: http1::Builder,
    router: Router,
    /// The signal for the oldest connection to close. Tokio wakes waiters in the order in which they came.
    crowded: Notify,
    stopping: watch::Receiver<()>,
}

/// Serves one connection. When it is asked to close, it first answers the request that it has.
async fn serve_connection(socket: TcpStream, shared: Arc<Shared>) {
    // A connection works without these, only less well.
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(&socket).set_tcp_user_timeout(Some(READER_PATIENCE));
    let (routes, has_asked) = (TowerToHyperService::new(shared.router.clone()), AtomicBool::new(false));
    let has_whole_request = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request: Request<Incoming>| {
        has_asked.store(true, Ordering::Relaxed);
        has_whole_request.store(request.body().is_end_stream(), Ordering::Relaxed);
        routes.call(request.map(|body| noting_end(body, Arc::clone(&has_whole_request))))
    });
    let mut connection = pin!(shared.http.serve_connection(TokioIo::new(socket), service));
    let mut stopping = shared.stopping.clone();
    let evicted = async {
        sleep(GRACE).await;
        shared.crowded.notified().await;
    };
    // The connection is polled first, so that a request which has arrived is not taken for silence.
    let is_owed_an_answer = tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        // A body that never ends would keep its place from others.
        () = evicted => &*has_whole_request,
        _ = stopping.changed() => &has_asked,
    };
    // Hyper would wait for the rest of a first request whose head has begun.
    if is_owed_an_answer.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        // A connection that fails concerns only its client.
        let _ = connection.await;
    }
}

/// Wraps `body`, so that it sets `has_ended` once it has been read to its end.
fn noting_end(body: Incoming, has_ended: Arc<AtomicBool>) -> Body {
    let end = iter::from_fn(move || {
        has_ended.store(true, Ordering::Relaxed);
        None
    });
    Body::from_stream(Body::new(body).into_data_stream().chain(tokio_stream::iter(end)))
}

/// Raises the limit on open files as far as the system allows, and returns it. Most shells start with 1,024.
fn raise_descriptor_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
    // SAFETY: each call is given a valid `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
    }
    usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
}
