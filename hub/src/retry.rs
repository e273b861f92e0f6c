//! Which failures are worth another attempt, and how long to wait before it.

use std::time::{Duration, SystemTime};

use crate::HubError;
use crate::client::{Client, Response, header};

/// With the default delay, the pauses before these retries add up to 96 seconds.
const RETRIES_IN_AN_OUTAGE: u32 = 16;
/// A hub that has never answered, or a link that is refused each time it is signed, is seldom mended by waiting.
const RETRIES_OTHERWISE: u32 = 4;
const MAX_DOUBLINGS: u32 = 5;
/// The hub counts requests in windows of five minutes. A much longer wait is left to the user.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// The allowance of further attempts at one request.
pub(crate) struct Retries<'a> {
    client: &'a Client,
    used: u32,
    refused_links: u32,
}

impl Retries<'_> {
    pub(crate) fn new(client: &Client) -> Retries<'_> {
        Retries { client, used: 0, refused_links: 0 }
    }

    /// Pauses if `error` is worth another attempt, and otherwise returns it.
    pub(crate) fn absorb(&mut self, error: HubError) -> Result<(), HubError> {
        let (may_retry, wait) = match error {
            HubError::Network { .. } if !self.client.has_had_answer() => (self.used < RETRIES_OTHERWISE, None),
            HubError::Network { .. } => (true, None),
            HubError::Busy { wait, .. } => (wait <= LONGEST_WAIT, Some(wait)),
            HubError::LinkRefused { .. } => {
                self.refused_links += 1;
                (self.refused_links <= RETRIES_OTHERWISE, None)
            }
            _ => (false, None),
        };
        if !may_retry || self.used == RETRIES_IN_AN_OUTAGE {
            return Err(error);
        }
        if wait.is_some() || self.used >= RETRIES_OTHERWISE {
            self.client.announce_retry(&error);
        }
        let backoff = self.client.config.retry_delay.saturating_mul(1 << self.used.min(MAX_DOUBLINGS));
        (self.client.config.pause)(backoff.max(wait.unwrap_or_default()));
        self.used += 1;
        Ok(())
    }
}

/// How long the server asks to be left alone, in `Retry-After` or in the hub's `RateLimit: "api";r=0;t=55`.
pub(crate) fn requested_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until =
        |date: &str| Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    header(response, "retry-after").and_then(|value| seconds(value).or_else(|| until(value))).or_else(|| {
        // The hub sends this header with every answer, but it means a wait only once the limit is reached.
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split([';', ',']).find_map(|field| seconds(field.trim().strip_prefix("t=")?))
    })
}
