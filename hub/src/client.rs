//! HTTP: single requests, redirects and retries.
//!
//! Redirects are followed here and not by ureq, because the hub describes a file in the headers of the redirect that
//! leads to it.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::{HubConfig, HubError};

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) type Response = ureq::http::Response<Body>;

#[derive(Clone)]
pub(crate) struct Client {
    agent: Agent,
    pub(crate) config: Arc<HubConfig>,
}

impl Client {
    pub(crate) fn new(mut config: HubConfig) -> Client {
        config.endpoint.truncate(config.endpoint.trim_end_matches('/').len());
        let agent = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            // The system's roots, so that a company's mirror or proxy is trusted as it is by other programs.
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(config.use_proxy.then(Proxy::try_from_env).flatten())
            .user_agent(concat!("dsc/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(config.read_timeout))
            .build()
            .new_agent();
        Client { agent, config: Arc::new(config) }
    }

    /// Asks for `url` from byte `offset` on, and follows redirects until one `is_enough`.
    ///
    /// Errors name `url` and never a redirect's target, whose query may be a signature.
    pub(crate) fn send(
        &self,
        method: Method,
        url: &str,
        offset: u64,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, HubError> {
        let bad = |problem: &str| HubError::BadResponse { url: url.to_owned(), problem: problem.to_owned() };
        let failed = |cause: String| HubError::Network { url: url.to_owned(), cause };
        let mut target = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let target_origin = origin(&target).ok_or_else(|| bad("it leads to an invalid address"))?;
            // Sizes and ranges must count the file's own bytes.
            let mut request = Request::builder().method(&method).uri(&target).header("accept-encoding", "identity");
            if let Some(token) = &self.config.token
                && origin(&self.config.endpoint) == Some(target_origin)
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let request = request.body(()).map_err(|error| failed(error.to_string()))?;
            let response = self.agent.run(request).map_err(|error| failed(error.into_io().to_string()))?;

            let status = response.status();
            if matches!(status.as_u16(), 408 | 429 | 500..) {
                return Err(failed(format!("the server answers {status}")));
            }
            if is_enough(&response) || !status.is_redirection() {
                return Ok(response);
            }
            target = resolve(&target, header(&response, "location").ok_or_else(|| bad("a redirect leads nowhere"))?);
        }
        Err(bad("the redirects do not end"))
    }

    pub(crate) fn retries(&self) -> Retries {
        Retries { first_delay: self.config.retry_delay, used: 0 }
    }
}

/// The allowance of further attempts after network failures.
pub(crate) struct Retries {
    first_delay: Duration,
    used: u32,
}

impl Retries {
    /// Pauses if `error` is worth another attempt, and otherwise returns it.
    pub(crate) fn absorb(&mut self, error: HubError) -> Result<(), HubError> {
        if !matches!(error, HubError::Network { .. }) || self.used == MAX_RETRIES {
            return Err(error);
        }
        thread::sleep(self.first_delay * (1 << self.used));
        self.used += 1;
        Ok(())
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of a valid HTTP address.
pub(crate) fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?;
    let default_port = match scheme {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    Some(format!("{scheme}://{}:{}", uri.host()?.to_ascii_lowercase(), uri.port_u16().unwrap_or(default_port)))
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
