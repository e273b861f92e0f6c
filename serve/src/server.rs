//! Starts and stops a server. One thread speaks HTTP, while the caller's thread runs the engine.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use dsc_engine::{Engine, Generation};
use miette::Diagnostic;
use socket2::SockRef;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, watch};

use crate::body::BodyReader;
use crate::capacity::Capacity;
use crate::connections;
use crate::job::Job;
use crate::metrics::Metrics;
use crate::prepare::ServedModel;
use crate::queue::Queue;
use crate::routes::{App, router};
use crate::settings::{Model, Settings};
use crate::transcript::now;

/// How many connections may wait to be accepted. Beyond that, a client stalls for a second before it tries again.
const BACKLOG: i32 = 4096;
/// How long clients get to read their responses, once the server is stopping and all replies have been written.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// The most threads that prepare requests. A few slow requests must leave some for the rest, but each thread keeps
/// memory of its own.
const PREPARING_THREADS: usize = 8;
/// The stack of those threads. Compiling a schema recurses, so this is well above the stack on which a worker process
/// has tried it.
const STACK_BYTES: usize = 4 << 20;

/// Why a server could not start, or could not go on.
#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum Error {
    #[error("cannot listen on {host}, port {port}: {cause}")]
    #[diagnostic(help("choose a free port with --port, and an address of this machine with --host"))]
    Listen { host: String, port: u16, cause: io::Error },

    #[error("cannot start the server: {0}")]
    #[diagnostic(help("check the limits on threads and open files"))]
    Start(#[from] io::Error),

    #[error(transparent)]
    #[diagnostic(transparent)]
    Engine(#[from] dsc_engine::Error),
}

/// A port that has been claimed. Clients that connect wait until a [`Server`] starts on it.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    /// Claims a port. Port 0 stands for any that is free.
    pub fn bind(host: &str, port: u16) -> Result<Self, Error> {
        let bound = TcpListener::bind((host.trim_matches(['[', ']']), port)).and_then(|socket| {
            socket.set_nonblocking(true)?;
            SockRef::from(&socket).listen(BACKLOG)?;
            Ok(Self { address: socket.local_addr()?, socket })
        });
        bound.map_err(|cause| Error::Listen { host: host.into(), port, cause })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// The handle to a running server, which the thread that runs the model holds.
///
/// On SIGTERM or SIGINT the server takes no more connections, and stops when its requests have been answered. A second
/// signal stops it at once.
pub struct Server {
    jobs: mpsc::Receiver<(Generation, Job)>,
    metrics: Arc<Metrics>,
    max_batch: usize,
}

impl Server {
    /// Starts to take requests. The server logs through `tracing`, and waits for whatever writes that log.
    pub fn start(listener: Listener, model: Model, engine: &Engine, settings: Settings) -> Result<Self, Error> {
        let ((sender, jobs), metrics) = (mpsc::channel(), Arc::new(Metrics::new()));
        metrics.set_load(engine.load());
        let max_batch = settings.max_batch;
        let app = App {
            served: Arc::new(ServedModel::new(model)?),
            started: now(),
            jobs: sender,
            metrics: Arc::clone(&metrics),
            capacity: Arc::new(Capacity::new(settings.max_replies(), settings.queue_bytes)),
            bodies: BodyReader::new(settings.max_body_bytes, settings.read_timeout),
            large_body: Arc::new(Semaphore::new(1)),
            decoding: Arc::new(Semaphore::new(1)),
            settings,
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(PREPARING_THREADS)
            .thread_stack_size(STACK_BYTES)
            .build()?;
        let (socket, signals) = {
            let _entered = runtime.enter();
            let signals = Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
            (tokio::net::TcpListener::from_std(listener.socket)?, signals)
        };
        thread::Builder::new().name("dsc-http".into()).spawn(move || {
            runtime.block_on(serve(socket, Arc::new(app), signals));
            runtime.shutdown_background();
        })?;
        Ok(Self { jobs, metrics, max_batch })
    }

    /// Answers requests with `engine` until the server has stopped, or a rank has failed.
    pub fn run(self, engine: &mut Engine) -> Result<(), Error> {
        let mut queue = Queue::default();
        while let Ok(job) = self.jobs.recv() {
            queue.backlog.push_back(job);
            while !queue.is_empty() {
                queue.backlog.extend(self.jobs.try_iter());
                queue.submit(engine, self.max_batch);
                engine.step(None);
                // The metrics are updated before any client can learn that its reply is over, and ask for them.
                self.metrics.set_load(queue.load(engine));
                queue.report(engine);
                let _ended = queue.take_ended(engine);
                self.metrics.set_load(queue.load(engine));
                engine.session().check_ranks().map_err(dsc_engine::Error::from)?;
            }
        }
        Ok(())
    }
}

struct Signals([Signal; 2]);

impl Signals {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

async fn serve(socket: tokio::net::TcpListener, app: Arc<App>, mut signals: Signals) {
    let (stop, stopping) = watch::channel(());
    let (max_replies, read_timeout) = (app.settings.max_replies(), app.settings.read_timeout);
    let serving = connections::serve(socket, router(Arc::clone(&app)), max_replies, read_timeout, stopping);
    // Without this, a client that does not read would keep the server from stopping.
    let all_written = async {
        let mut quiet = Duration::ZERO;
        while quiet < DRAIN_TIME {
            tokio::time::sleep(DRAIN_TIME / 10).await;
            quiet = if app.capacity.is_empty() { quiet + DRAIN_TIME / 10 } else { Duration::ZERO };
        }
    };
    let stopped = async {
        signals.next().await;
        tracing::warn!("stopping once the requests in hand are answered; signal again to stop at once");
        drop(stop);
        tokio::select! {
            () = all_written => {}
            () = signals.next() => {}
        }
    };
    tokio::select! {
        () = serving => {}
        () = stopped => {}
    }
}
