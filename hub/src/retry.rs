//! Decides which failures are worth another attempt, and how long to wait before it.

use crate::HubError;
use crate::client::{Client, LONGEST_WAIT};

/// The most retries of one request. With the default delay, the pauses before them add up to 96 seconds.
const RETRIES_IN_AN_OUTAGE: u32 = 16;
/// The most retries for a hub that has never answered, or for a signed link that is refused. Waiting seldom mends
/// either.
const RETRIES_OTHERWISE: u32 = 4;
const MAX_DOUBLINGS: u32 = 5;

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

/// Calls `request` until it succeeds, or fails in a way that is not worth another attempt.
pub(crate) fn with_retries<T>(client: &Client, request: impl Fn() -> Result<T, HubError>) -> Result<T, HubError> {
    let mut retries = Retries::new(client);
    loop {
        match request() {
            Ok(answer) => return Ok(answer),
            Err(error) => retries.absorb(error)?,
        }
    }
}
