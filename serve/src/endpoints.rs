//! The paths that generate, and the protocol that each speaks.

use crate::error::Result;
use crate::json::Node;
use crate::request::ApiRequest;
use crate::respond::Protocol;
use crate::{chat, completions, messages, responses};

/// A function that reads a request's body, and returns the writer of its response with it.
pub(crate) type Reader = fn(&Node) -> Result<(ApiRequest, Box<dyn Protocol>)>;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const MESSAGES: &str = "/v1/messages";

pub(crate) const ENDPOINTS: [(&str, Reader); 4] =
    [(CHAT, chat::read), (COMPLETIONS, completions::read), (RESPONSES, responses::read), (MESSAGES, messages::read)];
