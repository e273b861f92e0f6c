//! The chat page. Its files are part of the program, and it fetches nothing from anywhere else.

mod colours;
mod markdown;

use axum::http::header;
use axum::response::{IntoResponse, Response};

pub(crate) use self::markdown::render_markdown;

/// The path at which the page has Markdown parsed.
pub(crate) const MARKDOWN: &str = "/page/markdown";

/// The content security policy. It lets the page talk only to this server, and take no string for markup or script.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// A file of the page, with its URL path and its media type.
pub(crate) struct File {
    pub(crate) path: &'static str,
    kind: &'static str,
    text: &'static str,
}

pub(crate) static FILES: [File; 7] = [
    File { path: "/", kind: "text/html; charset=utf-8", text: include_str!("page/index.html") },
    File { path: "/page/style.css", kind: "text/css; charset=utf-8", text: include_str!("page/style.css") },
    File { path: "/page/main.js", kind: SCRIPT, text: include_str!("page/main.js") },
    File { path: "/page/api.js", kind: SCRIPT, text: include_str!("page/api.js") },
    File { path: "/page/store.js", kind: SCRIPT, text: include_str!("page/store.js") },
    File { path: "/page/message.js", kind: SCRIPT, text: include_str!("page/message.js") },
    File { path: "/page/images.js", kind: SCRIPT, text: include_str!("page/images.js") },
];

impl File {
    pub(crate) fn response(&self) -> Response {
        let headers = [
            (header::CONTENT_TYPE, self.kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, self.text).into_response()
    }
}
