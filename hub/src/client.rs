//! The HTTP client, which makes single requests and follows their redirects.
//!
//! Redirects are followed here and not by ureq, because the hub describes a file in the headers of the redirect that
//! leads to it.

use std::env;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant, SystemTime};

use ureq::http::{Method, Request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::config::origin;
use crate::progress::note;

use crate::workers::lock;
use crate::{HubConfig, HubError, proxy};

/// How many transfers a download runs at once. The hub's storage limits the rate of each connection.
pub(crate) const CONNECTIONS: usize = 16;
const MAX_REDIRECTS: usize = 10;
const NOTE_INTERVAL: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// The longest wait that a server may ask for. The hub counts requests in windows of five minutes, so a much longer
/// wait is left to the user.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

pub(crate) type Response = ureq::http::Response<Body>;

/// A connection pool to a hub. Clones share it.
#[derive(Clone)]
pub(crate) struct Client {
    agent: Agent,
    pub(crate) config: Arc<HubConfig>,
    history: Arc<History>,
}

/// The state that requests on all threads share, so that they back off and report together.
struct History {
    has_had_answer: AtomicBool,
    /// The time before which the server has asked not to get requests.
    quiet_until: Mutex<Instant>,
    next_retry_note: Mutex<Instant>,
    token_note: Once,
}

impl Client {
    pub(crate) fn new(mut config: HubConfig) -> Client {
        config.endpoint.truncate(config.endpoint.trim_end_matches('/').len());
        // The system's root certificates are used, so that a company's mirror or proxy is trusted as it is by other
        // programs.
        #[expect(deprecated, reason = "dsc links ring anyway, and the other provider is a second C library to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .tls_config(tls.build())
            // A download keeps its connections both to the hub and to the storage that it redirects to.
            .max_idle_connections(2 * CONNECTIONS)
            .max_idle_connections_per_host(CONNECTIONS)
            .user_agent(concat!("dsc/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(config.read_timeout))
            .build()
            .new_agent();
        let history = History {
            has_had_answer: AtomicBool::new(false),
            quiet_until: Mutex::new(Instant::now()),
            next_retry_note: Mutex::new(Instant::now()),
            token_note: Once::new(),
        };
        Client { agent, config: Arc::new(config), history: Arc::new(history) }
    }

    /// Requests `url` or a range of it, and follows redirects until a response is final or satisfies `is_enough`.
    ///
    /// Errors name `url` and never a redirect's target, whose query may be a signature.
    pub(crate) fn send(
        &self,
        method: Method,
        url: &str,
        range: Option<Range<u64>>,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, HubError> {
        let bad = |problem: &str| HubError::BadResponse { url: url.to_owned(), problem: problem.to_owned() };
        let hub = origin(&self.config.endpoint);
        let mut target = url.to_owned();
        let mut token = self.config.token.as_deref();
        let mut is_token_rejected = false;
        for _ in 0..=MAX_REDIRECTS {
            let target_origin = origin(&target).ok_or_else(|| bad("it leads to an invalid address"))?;
            let is_hub = hub.as_ref() == Some(&target_origin);
            let response = self.exchange(&method, url, &target, range.as_ref(), token.filter(|_| is_hub))?;
            let (status, has_code) = (response.status(), header(&response, "x-error-code").is_some());

            if status == 401 && is_hub && token.is_some() {
                // The token of a browser login expires, and a public model needs none.
                (token, is_token_rejected) = (None, !has_code || blames_token(&response));
                continue;
            }
            if status == 401 && is_token_rejected {
                return Err(HubError::RejectedToken { endpoint: self.config.endpoint.clone() });
            }
            if status == 403 && !has_code && (!is_hub || target.contains('?')) {
                return Err(HubError::LinkRefused { url: url.to_owned(), storage: target_origin });
            }
            if is_enough(&response) || !status.is_redirection() {
                if is_token_rejected && !status.is_client_error() {
                    let line =
                        format!("{} does not accept the access token, so going without it", self.config.endpoint);
                    self.history.token_note.call_once(|| note(&line));
                }
                return Ok(response);
            }
            target = resolve(&target, header(&response, "location").ok_or_else(|| bad("a redirect leads nowhere"))?);
        }
        Err(bad("the redirects do not end"))
    }

    /// Whether any request has got an answer, which tells an outage from a wrong address or a machine with no network.
    pub(crate) fn has_had_answer(&self) -> bool {
        self.history.has_had_answer.load(Ordering::Relaxed)
    }

    /// Tells the user why the download stands still. All connections fail together, so this prints at most one note in
    /// each [`NOTE_INTERVAL`].
    pub(crate) fn announce_retry(&self, error: &HubError) {
        let mut due = lock(&self.history.next_retry_note);
        if self.config.show_progress && Instant::now() >= *due {
            *due = Instant::now() + NOTE_INTERVAL;
            note(&format!("{error}; dsc will try again"));
        }
    }

    /// Makes one request to `target` on the way to `url`. An answer that says to try again is an error.
    fn exchange(
        &self,
        method: &Method,
        url: &str,
        target: &str,
        range: Option<&Range<u64>>,
        token: Option<&str>,
    ) -> Result<Response, HubError> {
        let failed = |cause: String| HubError::Network { url: url.to_owned(), cause };
        // Sizes and ranges must count the file's own bytes.
        let mut request = Request::builder().method(method).uri(target).header("accept-encoding", "identity");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        let request = request.body(()).map_err(|error| failed(error.to_string()))?;
        let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        let proxy = if self.config.use_proxy { proxy::choose(request.uri(), variable)? } else { None };
        let route = proxy.as_ref().map(|it| format!(", through the proxy {}:{}", it.host(), it.port()));

        let quiet = lock(&self.history.quiet_until).saturating_duration_since(Instant::now());
        if !quiet.is_zero() {
            (self.config.pause)(quiet);
        }
        let response = self.agent.run(self.agent.configure_request(request).proxy(proxy).build());
        let response = response.map_err(|error| failed(format!("{}{}", error.into_io(), route.unwrap_or_default())))?;
        self.history.has_had_answer.store(true, Ordering::Relaxed);

        let status = response.status();
        if !matches!(status.as_u16(), 408 | 429 | 500..) {
            return Ok(response);
        }
        let wait = requested_wait(&response).ok_or_else(|| failed(format!("the server answers {status}")))?;
        if wait <= LONGEST_WAIT {
            let mut until = lock(&self.history.quiet_until);
            *until = (*until).max(Instant::now() + wait);
        }
        Err(HubError::Busy { url: url.to_owned(), status: status.as_u16(), wait })
    }
}

/// How long the server asks to be left alone, in `Retry-After` or in the hub's `RateLimit: "api";r=0;t=55`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until =
        |date: &str| Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    header(response, "retry-after").and_then(|value| seconds(value).or_else(|| until(value))).or_else(|| {
        // The hub sends this header with every answer, but it means a wait only once the limit is reached.
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split([';', ',']).find_map(|field| seconds(field.trim().strip_prefix("t=")?))
    })
}

pub(crate) fn blames_token(response: &Response) -> bool {
    header(response, "x-error-message").is_some_and(|message| message.starts_with("Invalid credentials"))
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The address that a `Location` header means, in a response to `base` (RFC 3986, section 5.2).
fn resolve(base: &str, location: &str) -> String {
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    let rest = rest.split('?').next().unwrap_or_default();
    let (host, base_path) = rest.split_once('/').unwrap_or((rest, ""));
    let (path, query) = location.split_at(location.find('?').unwrap_or(location.len()));

    if path.split('/').next().is_some_and(|first| first.contains(':')) {
        return location.to_owned();
    }
    match path.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{host}{location}"),
        [] => format!("{scheme}://{host}/{base_path}{query}"),
        _ => {
            let mut segments: Vec<&str> = base_path.split('/').collect();
            segments.pop();
            for segment in path.split('/').filter(|segment| *segment != ".") {
                if segment == ".." {
                    segments.pop();
                } else {
                    segments.push(segment);
                }
            }
            format!("{scheme}://{host}/{}{query}", segments.join("/"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_against_their_request() {
        for (location, expected) in [
            ("http://cdn.test/x?sig=a/b", "http://cdn.test/x?sig=a/b"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x?to=http://y", "https://hub.test/x?to=http://y"),
            ("./x", "https://hub.test/a/b/x"),
            ("../x?q=../y", "https://hub.test/a/x?q=../y"),
            ("../../../x", "https://hub.test/x"),
            ("?q", "https://hub.test/a/b/c?q"),
        ] {
            assert_eq!(resolve("https://hub.test/a/b/c?old=1/2", location), expected);
        }
    }

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let hub = origin("https://hub.test");
        assert_eq!(origin("https://HUB.test:443/a"), hub);
        for other in ["http://hub.test", "https://hub.test:8", "https://cdn.hub.test", "https://hub.test@cdn.test"] {
            assert_ne!(origin(other), hub);
        }
    }
}
