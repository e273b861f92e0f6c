//! Access control: which API keys, web pages and host names may call the server.
//!
//! A browser lets any page send a request to a loopback address, and marks that request with the page's `Origin`. A
//! page can also point its own name at the address (DNS rebinding), and then only the `Host` header gives it away.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};

/// The value of an [`Origin`] or a [`HostName`] that allows all.
const ANY: &str = "*";
/// How long a browser may remember the answer to a preflight request.
const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

/// The rules for who may call a server. The default needs no key, and refuses web pages that are not on this machine.
#[derive(Default)]
pub struct Access {
    /// The API keys. A request must have one of them, unless there are none.
    pub api_keys: Vec<String>,
    /// The origins that are allowed beside loopback ones and the server's own.
    pub origins: Vec<Origin>,
    /// The names that are allowed beside `localhost` and IP addresses.
    pub hosts: Vec<HostName>,
}

/// The identity of a client, which is the hash of its API key, or zeros if it sent none. Callers share no prefixes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Caller([u8; 32]);

/// The origin of a web page as browsers write it, or `*`.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin(String);

/// A host's name in lower case and with no port, or `*`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostName(String);

impl Access {
    /// Refuses a request that a foreign web page may have sent.
    pub(crate) fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let refusal = |message: String, code| Err(ApiError::new(StatusCode::FORBIDDEN, message).coded(code));
        let host = text(header::HOST);
        if let Some(host) = host.as_deref().filter(|host| !self.allows_host(host)) {
            let message = format!("the host `{host}` is not allowed; start the server with --allowed-host to allow it");
            return refusal(message, "host_not_allowed");
        }
        match text(header::ORIGIN) {
            Some(origin) if !self.allows_origin(&origin, host.as_deref()) => refusal(
                format!("the origin `{origin}` is not allowed; start the server with --cors-origin to allow it"),
                "origin_not_allowed",
            ),
            _ => Ok(()),
        }
    }

    /// Finds the request's key. A server that needs none still tells callers apart by the keys that they send.
    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<Caller> {
        let bearer =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, token)| token);
        let mut offered =
            bearer.into_iter().chain(headers.get("x-api-key").map(|value| value.as_bytes())).map(blake3::hash);
        if self.api_keys.is_empty() {
            return Ok(offered.next().map_or_else(Caller::default, |hash| Caller(hash.into())));
        }
        // Comparing `blake3::Hash`es takes constant time, so timing gives no key away.
        let known = offered.find(|hash| self.api_keys.iter().any(|key| *hash == blake3::hash(key.as_bytes())));
        known.map(|hash| Caller(hash.into())).ok_or_else(|| {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
            ApiError::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key")
        })
    }

    fn allows_host(&self, host: &str) -> bool {
        // Any IP address is safe, since DNS rebinding needs a name.
        let is_allowed = |name: HostName| name.address().is_some() || name.is_loopback() || self.hosts.contains(&name);
        self.hosts.iter().any(|allowed| allowed.0 == ANY) || host.parse().is_ok_and(is_allowed)
    }

    fn allows_origin(&self, origin: &str, host: Option<&str>) -> bool {
        let is_near = |(_, authority): (&str, &str)| {
            host.is_some_and(|host| host.eq_ignore_ascii_case(authority))
                || authority.parse::<HostName>().is_ok_and(|name| name.is_loopback())
        };
        self.origins.iter().any(|allowed| allowed.0 == ANY || allowed.0.eq_ignore_ascii_case(origin))
            || origin.split_once("://").is_some_and(is_near)
    }
}

/// The layer that answers preflight requests and lets pages read responses. It allows any origin, so
/// [`Access::check_site`] must run first.
pub(crate) fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_private_network(true)
        .expose_headers([header::RETRY_AFTER])
        .max_age(PREFLIGHT_LIFETIME)
}

impl Caller {
    /// The salt of this caller's prefix cache for a request's `cache_salt`.
    pub(crate) fn salt(self, cache_salt: &str) -> [u8; 32] {
        blake3::keyed_hash(&self.0, cache_salt.as_bytes()).into()
    }
}

impl HostName {
    fn address(&self) -> Option<IpAddr> {
        self.0.trim_matches(['[', ']']).parse().ok()
    }

    fn is_loopback(&self) -> bool {
        self.0.rsplit('.').next() == Some("localhost")
            || self.address().is_some_and(|address| address.to_canonical().is_loopback())
    }
}

impl FromStr for HostName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == ANY {
            return Ok(Self(ANY.into()));
        }
        let authority = text.parse::<Authority>().ok().filter(|_| !text.contains(['*', '@', ',']));
        let name = authority.map(|authority| authority.host().trim_end_matches('.').to_ascii_lowercase());
        name.filter(|name| !name.is_empty()).map(Self).ok_or("it must be one name, such as llm.example.com, or *")
    }
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "it must be a scheme and a host with no path, such as https://chat.example.com, or *";
        if text == ANY {
            return Ok(Self(ANY.into()));
        }
        let uri: Uri = text.to_ascii_lowercase().parse().map_err(|_| EXPECTED)?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or(EXPECTED)?;
        if uri.path() != "/" || uri.query().is_some() || authority.as_str().parse::<HostName>().is_err() {
            return Err(EXPECTED);
        }
        // Browsers leave out a scheme's default port.
        Ok(Self(match (scheme, authority.port_u16()) {
            ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{}", authority.host()),
            _ => format!("{scheme}://{authority}"),
        }))
    }
}
