//! `dsc serve`: joins the HTTP server to an engine, which runs on this thread.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;
use std::{env, io};

use clap::builder::NonEmptyStringValueParser;
use dsc::{Options, Workload};
use dsc_abi::PAGE_POSITIONS;
use dsc_driver::load::{Instance, Loaded, load};
use dsc_engine::Engine;
use dsc_serve::{Access, HostName, Listener, Model, Origin, Server, Settings};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::flags::ModelFlags;
use super::output::{counted, status};
use super::{Failure, Outcome};

/// The default limit on the bytes of a request's body.
const MAX_BODY: usize = 16 << 20;
/// The default limit for a model with a vision tower. An agent sends all its screenshots again in each turn.
const MAX_BODY_WITH_IMAGES: usize = 64 << 20;
/// The environment variable for the API key. Unlike a flag, it is not shown to other users of the machine.
const KEY_VARIABLE: &str = "DSC_API_KEY";
/// How many lines of the log may wait to be written.
const WAITING_LINES: usize = 8192;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any that is free
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Refuse requests without this key; repeat it for more, each with a prefix cache of its own [default:
    /// $DSC_API_KEY, else none is needed]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// Let web pages of this origin call the server, beside those on loopback; may be repeated, and * allows all
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<Origin>,
    /// Answer under this host name, beside localhost and IP addresses; may be repeated, and * allows all
    #[arg(long, value_name = "NAME")]
    allowed_host: Vec<HostName>,
    /// Serve the model under this name, and refuse any other [default: any name is accepted]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_name: Option<String>,
    /// How many requests may wait beside those that run; more get status 429
    #[arg(long, value_name = "N", default_value_t = 8192)]
    max_queue: usize,
    /// Roughly the memory that requests may take while they wait or run, beside the KV cache; more get status 429
    #[arg(long, value_name = "BYTES", default_value = "2147483648")]
    queue_memory: NonZeroUsize,
    /// The largest body of a request [default: 16777216; with a vision tower: 67108864]
    #[arg(long, value_name = "BYTES")]
    max_body: Option<NonZeroUsize>,
    /// Tokens in the cache that all requests of a --dp group share [default: chosen from the free memory]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<NonZeroUsize>,
    /// The longest silence in a stream
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_interval)]
    keep_alive: Duration,
    /// How long a connection may stay silent before a request, or within one
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_interval)]
    read_timeout: Duration,
    /// Which requests get a line on standard error
    #[arg(long, value_name = "WHICH", default_value = "requests")]
    log: Log,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Log {
    None,
    /// Those that are refused, fail or are abandoned
    Failures,
    /// All but probes of health and metrics, and the chat page's Markdown
    Requests,
    All,
}

pub(super) fn main(args: Args) -> Outcome {
    let mut api_keys = args.api_key;
    if api_keys.is_empty() {
        api_keys.extend(env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned()));
    }
    if api_keys.iter().any(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
        Err(Failure::Usage("the API key must be printable ASCII, with no spaces, and not empty"))?;
    }
    let hosts = args.allowed_host.into_iter().chain(args.host.parse().ok()).collect();
    let access = Access { api_keys, origins: args.cors_origin, hosts };
    let workload = Workload::Server { cache_tokens: args.cache_tokens };
    let model = args.model.open_with_prefix_cache(Options { workload, ..Options::default() })?;
    // A port that is taken is found out before a download.
    let listener = Listener::bind(&args.host, args.port)?;
    let address = listener.address();
    exposure(address, !access.api_keys.is_empty()).into_iter().for_each(status);

    let Loaded { instance, text, .. } = load(&model)?;
    let (input, Instance { compiled, mut session, drafting }) = (text.input_processor(&instance), instance);
    text.tokenizer(model.name())?;
    session.warm_up()?;
    session.touch_caches();
    let (limits, device) = (compiled.limits(), session.device_name());
    let max_batch = limits.max_batch * compiled.definition().layout().dp;
    let mut engine = Engine::with_drafting(session, drafting);
    let usual_body = if input.image_format().is_some() { MAX_BODY_WITH_IMAGES } else { MAX_BODY };

    let name = args.served_name.clone().unwrap_or_else(|| public_name(model.name()));
    let served = Model { name: name.clone(), requires_name: args.served_name.is_some(), input };
    let settings = Settings {
        access,
        max_batch,
        max_queue: args.max_queue,
        queue_bytes: args.queue_memory.get(),
        max_body_bytes: args.max_body.map_or(usual_body, NonZeroUsize::get),
        read_timeout: args.read_timeout,
        keep_alive: args.keep_alive,
    };
    let _log = start_log(args.log);
    let server = Server::start(listener, served, &engine, settings)?;
    status(format_args!(
        "{name} on {device}: {} at a time, a context of {} tokens, a cache of {}\nlistening on http://{address}",
        counted(max_batch, "request"),
        limits.max_context,
        engine.load().pages * PAGE_POSITIONS,
    ));
    Ok(server.run(&mut engine)?)
}

/// Has a thread write the log to standard error until the guard is dropped. If nobody reads that, lines are lost and the
/// server goes on.
fn start_log(which: Log) -> WorkerGuard {
    let level = match which {
        Log::None => LevelFilter::OFF,
        Log::Failures => LevelFilter::WARN,
        Log::Requests => LevelFilter::INFO,
        Log::All => LevelFilter::DEBUG,
    };
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(WAITING_LINES).finish(io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    // The events of libraries are left out, as they may quote a prompt.
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("dsc_serve", level)).init();
    guard
}

fn exposure(address: SocketAddr, has_key: bool) -> Option<String> {
    let is_open = !has_key && !address.ip().to_canonical().is_loopback();
    is_open.then(|| format!("warning: anyone who can reach {address} can use the model; set --api-key"))
}

/// The model's name as clients see it. A path gives only its last part, as they need not learn where the files are.
pub(super) fn public_name(name: &str) -> String {
    let local = Path::new(name).canonicalize().ok();
    local.and_then(|path| Some(path.file_name()?.to_str()?.to_owned())).unwrap_or_else(|| name.to_owned())
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number from 0.001 to 3600")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_beyond_loopback_with_no_key_is_warned_of() {
        let warns = |address: &str, has_key| exposure(address.parse().unwrap(), has_key).is_some();
        assert!(warns("0.0.0.0:1", false) && warns("[::]:1", false) && !warns("0.0.0.0:1", true));
        assert!(!warns("127.0.0.2:1", false) && !warns("[::1]:1", false) && !warns("[::ffff:127.0.0.1]:1", false));
    }
}
