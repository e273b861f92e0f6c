//! The error for a request that cannot be answered, and its JSON in each vendor's form.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use miette::Diagnostic;
use serde_json::{Value, json};

/// The error code for a prompt that does not fit the context.
pub(crate) const TOO_LONG: &str = "context_length_exceeded";

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// An error response: its status, its message and what OpenAI's errors add to those.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    /// The text that the log gets in place of the message, if the message quotes the request.
    unquoted: Option<String>,
    /// The field at fault.
    param: Option<String>,
    /// OpenAI's name for the cause, where clients act on one.
    code: Option<&'static str>,
}

/// Why a request was refused or failed, in words that the log may have.
#[derive(Clone)]
pub(crate) struct Reason(pub(crate) String);

/// The vendor whose form of error a client expects.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Vendor {
    OpenAi,
    Anthropic,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), unquoted: None, param: None, code: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// The error for a request that the server has no room for now, and that the client should retry.
    pub(crate) fn busy(cause: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{cause}; try again shortly")).coded("rate_limit_exceeded")
    }

    /// Names the field at fault.
    pub(crate) fn about(self, param: &str) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    /// Sets OpenAI's error code.
    pub(crate) fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Gives the log `reason` in place of the message, which quotes the request.
    pub(crate) fn logged_as(self, reason: impl Into<String>) -> Self {
        Self { unquoted: Some(reason.into()), ..self }
    }

    /// Names `field` as the one at fault, unless the error names one already.
    pub(crate) fn within(self, field: &str) -> Self {
        if self.param.is_some() {
            return self;
        }
        let placed = |text| format!("{field}: {text}");
        Self { message: placed(self.message), unquoted: self.unquoted.map(placed), param: Some(field.into()), ..self }
    }

    pub(crate) fn has_code(&self, code: &str) -> bool {
        self.code == Some(code)
    }

    /// The cause, with nothing of any prompt in it.
    pub(crate) fn reason(&self) -> Reason {
        Reason(self.unquoted.as_ref().unwrap_or(&self.message).clone())
    }

    pub(crate) fn json(&self, vendor: Vendor) -> Value {
        let kind = match (self.status.as_u16(), vendor) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, Vendor::Anthropic) => "not_found_error",
            (413, Vendor::Anthropic) => "request_too_large",
            (429, _) => "rate_limit_error",
            (500.., Vendor::Anthropic) => "api_error",
            (500.., Vendor::OpenAi) => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        match vendor {
            Vendor::OpenAi => json!({"error": {"message": message, "type": kind, "param": param, "code": code}}),
            Vendor::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        }
    }

    pub(crate) fn respond(&self, vendor: Vendor) -> Response {
        let mut response = (self.status, json_response(&self.json(vendor))).into_response();
        response.extensions_mut().insert(self.reason());
        match self.status {
            StatusCode::TOO_MANY_REQUESTS => response.headers_mut().insert(header::RETRY_AFTER, 1.into()),
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        response
    }
}

/// The messages are reworded, because a client has no use for advice about flags and must not see the server's paths.
impl From<dsc_text::Error> for ApiError {
    fn from(error: dsc_text::Error) -> Self {
        use dsc_text::Error::*;
        let quoting = |reason: &str, detail: &str| Self::invalid(format!("{reason}: {detail}")).logged_as(reason);
        let advised =
            || Self::invalid(format!("{error}; {}", error.help().map(|help| help.to_string()).unwrap_or_default()));
        let bad_field = |field: &str, found: &str, expected: &str| {
            let message = format!("{field} is {found}; it must be {expected}");
            Self::invalid(message).about(field).logged_as(format!("{field} must be {expected}"))
        };
        match &error {
            Field { field, found, expected, .. } => bad_field(field, found, expected),
            ConversationField { field, found, expected } => bad_field(field, found, expected),
            Image(dsc_images::Error { image, .. }) => advised().about(image).coded("invalid_image"),
            NoVision { image } => Self::invalid(error.to_string()).about(image).coded("unsupported_parameter"),
            NoChatTemplate { .. } => Self::invalid("this model has no chat template; use /v1/completions"),
            Template { problem, .. } => quoting("the chat template fails on these messages", problem),
            ConversationRefused { reason, .. } => quoting("the chat template refuses these messages", reason),
            CannotContinue { .. } => Self::invalid("the chat template cannot continue a final assistant message"),
            Tokenizer { problem, .. } => quoting("the tokenizer cannot encode this prompt", problem),
            Grammar { problem } => {
                quoting("the schema cannot be enforced", &format!("{problem}; correct or simplify it"))
            }
            EmptyPrompt | PrivateLetters | CannotContinueReasoning => advised(),
            _ => Self::invalid(error.to_string()),
        }
    }
}

impl From<dsc_engine::Error> for ApiError {
    fn from(error: dsc_engine::Error) -> Self {
        match error {
            dsc_engine::Error::NoSuchTool => Self::invalid(error.to_string()).about("tool_choice"),
            dsc_engine::Error::Text(error) => error.into(),
            dsc_engine::Error::UnmatchedImages { .. } => {
                Self::invalid(format!("{error}; send images as parts of a chat's messages")).about("prompt")
            }
            // Clients that see this code drop their oldest turns, which also drops images.
            dsc_engine::Error::TooManyImages { .. } => Self::invalid(error.to_string()).coded(TOO_LONG),
            other => Self::invalid(other.to_string()),
        }
    }
}

pub(crate) fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
