//! The HTTP routes, and the steps that turn a request's body into jobs for the engine.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use dsc_engine::Generation;
use dsc_images::Image;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::{Caller, cors};
use crate::body::{BodyReader, Received};
use crate::capacity::Capacity;
use crate::endpoints::{ENDPOINTS, Reader};
use crate::error::{ApiError, Result, Vendor, json_response};
use crate::job::Job;
use crate::json::Node;
use crate::log::LogLine;
use crate::metrics::{self, Metrics};
use crate::prepare::{Encoded, Prepared, ServedModel};
use crate::respond::Responder;
use crate::settings::Settings;
use crate::transcript::Transcript;
use crate::{page, tokens};

/// The path for health checks. It tells nothing and does no work, so it needs no key.
const HEALTH: &str = "/health";
const METRICS: &str = "/metrics";
/// The size above which bodies are prepared one at a time, so that they take neither all cores nor all memory.
const LARGE_BODY_BYTES: usize = 1 << 18;

/// The state that all handlers share.
pub(crate) struct App {
    pub(crate) served: Arc<ServedModel>,
    pub(crate) settings: Settings,
    /// The time at which the server started, in seconds since the Unix epoch.
    pub(crate) started: u64,
    pub(crate) jobs: mpsc::Sender<(Generation, Job)>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) bodies: BodyReader,
    /// The one permit to work on a large body.
    pub(crate) large_body: Arc<Semaphore>,
    /// The one permit to decode an image.
    pub(crate) decoding: Arc<Semaphore>,
}

pub(crate) fn router(app: Arc<App>) -> Router {
    let api = |read: Reader| {
        post(move |State(app): State<Arc<App>>, Extension(caller), Extension(log), request: Request| async move {
            let vendor = vendor(&request);
            app.generate(request.into_body(), read, caller, log).await.unwrap_or_else(|error| error.respond(vendor))
        })
    };
    // These routes run no model, so they take no place in the queue.
    let service = |work: fn(&ServedModel, &Node) -> Result<Value>| {
        post(move |State(app): State<Arc<App>>, request: Request| async move {
            let vendor = vendor(&request);
            let answer = async {
                let body = app.bodies.read(request.into_body()).await?;
                app.work_on(body, move |served, root| work(served, root).map(|json| json_response(&json))).await
            };
            answer.await.unwrap_or_else(|error| error.respond(vendor))
        })
    };
    let router = ENDPOINTS.into_iter().fold(Router::new(), |router, (path, read)| router.route(path, api(read)));
    page::FILES
        .iter()
        .fold(router, |router, file| router.route(file.path, get(async || file.response())))
        .route(page::MARKDOWN, service(|_, root| page::render_markdown(root)))
        .route("/v1/messages/count_tokens", service(tokens::count))
        .route("/tokenize", service(tokens::tokenize))
        .route("/detokenize", service(tokens::detokenize))
        .route("/tokenizer_info", get(tokenizer_info))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route(HEALTH, get(async || json_response(&json!({"status": "ok"}))))
        .route(METRICS, get(metrics))
        .fallback(async |request: Request| unserved(StatusCode::NOT_FOUND, request))
        .method_not_allowed_fallback(async |request: Request| unserved(StatusCode::METHOD_NOT_ALLOWED, request))
        // A request meets the last layer first. A preflight has no key, and a page must be able to read a 401.
        .layer(middleware::from_fn_with_state(Arc::clone(&app), check_key))
        .layer(cors())
        .layer(middleware::from_fn_with_state(Arc::clone(&app), check_site))
        .with_state(app)
}

fn vendor(request: &Request) -> Vendor {
    let is_anthropic =
        request.uri().path().contains("/messages") || request.headers().contains_key("anthropic-version");
    if is_anthropic { Vendor::Anthropic } else { Vendor::OpenAi }
}

/// Checks the host and the origin, and counts and logs the response.
async fn check_site(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_probe = path == HEALTH && !request.headers().contains_key(header::ORIGIN);
    let log = LogLine::new(&request, [HEALTH, METRICS, page::MARKDOWN].contains(&path));
    request.extensions_mut().insert(log.clone());
    let response = match app.settings.access.check_site(request.headers()) {
        Err(error) if !is_probe => error.respond(vendor(&request)),
        _ => next.run(request).await,
    };
    app.metrics.count_status(response.status().as_u16());
    log.note_response(&response);
    response
}

/// Checks the key, and tells the handler whose it is. The chat page needs none, as it is where a user enters one.
async fn check_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_public = path == HEALTH || page::FILES.iter().any(|file| file.path == path);
    match app.settings.access.identify(request.headers()) {
        Ok(caller) => _ = request.extensions_mut().insert(caller),
        Err(_) if is_public => {}
        Err(error) => return error.respond(vendor(&request)),
    }
    next.run(request).await
}

fn unserved(status: StatusCode, request: Request) -> Response {
    let message = format!(
        "{} {} is not served; POST to /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
        request.method(),
        request.uri().path()
    );
    ApiError::new(status, message).respond(vendor(&request))
}

async fn metrics(State(app): State<Arc<App>>) -> Response {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], app.metrics.encode()).into_response()
}

/// Lists the model, with the keys of both vendors.
async fn models(State(app): State<Arc<App>>) -> Response {
    let name = &app.served.model.name;
    let models = [app.describe(name)];
    json_response(&json!({"object": "list", "data": models, "has_more": false, "first_id": name, "last_id": name}))
}

async fn model(State(app): State<Arc<App>>, Path(name): Path<String>, request: Request) -> Response {
    match app.served.check_name(Some(&name)) {
        Ok(()) => json_response(&app.describe(&name)),
        Err(error) => error.respond(vendor(&request)),
    }
}

async fn tokenizer_info(State(app): State<Arc<App>>) -> Response {
    json_response(&tokens::describe(&app.served))
}

impl App {
    fn describe(&self, name: &str) -> Value {
        let created_at = chrono::DateTime::from_timestamp(self.started.cast_signed(), 0).map(|time| time.to_rfc3339());
        let context = self.served.model.input.max_context();
        json!({
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "dsc",
            "max_model_len": context,
            "type": "model",
            "display_name": name,
            "created_at": created_at,
            "lifecycle": "active",
            "max_input_tokens": context - 1,
            "max_tokens": context - 1,
            "input_modalities": Vec::from_iter(["text"].into_iter().chain(self.served.model.input.image_format().map(|_| "image"))),
        })
    }

    async fn generate(&self, body: Body, read: Reader, caller: Caller, log: LogLine) -> Result<Response> {
        let arrival = Instant::now();
        let body = self.bodies.read(body).await?;
        // The preparing thread keeps this reservation until it is done, even if the client leaves.
        let (mut reservation, capacity, body_bytes) = (self.capacity.enter()?, Arc::clone(&self.capacity), body.size());
        let encode = move |served: &ServedModel, root: &Node| {
            let (api_request, protocol) = read(root)?;
            served.check_name(api_request.model.as_deref())?;
            capacity.take_places(&mut reservation, api_request.replies())?;
            let mut encoded = served.encode(&api_request)?;
            // A response may repeat much of its request.
            let bytes = encoded.bytes(api_request.choices).saturating_add(body_bytes);
            capacity.take_memory(&mut reservation, bytes, encoded.writing_bytes(api_request.choices))?;
            let image = encoded.next_image(served, caller.salt(&api_request.cache_salt).as_ref());
            Ok((api_request, protocol, encoded, image, reservation))
        };
        let (api_request, protocol, encoded, image, reservation) = self.work_on(body, encode).await?;
        let encoded = self.decode_images(encoded, image, caller.salt(&api_request.cache_salt).as_ref()).await?;
        let prepare = move |served: &ServedModel| {
            let replies = served.prepare(&api_request, encoded, caller)?;
            Ok((Transcript::new(served, &api_request, &replies), replies, api_request.stream, reservation))
        };
        let (transcript, replies, is_streamed, mut reservation) =
            self.off_thread(self.permit_for(body_bytes).await, prepare).await?;

        let (sender, events) = tokio::sync::mpsc::unbounded_channel();
        for (choice, Prepared { generation, prompt, scores }) in replies.into_iter().enumerate() {
            let job = Job {
                choice,
                prompt_tokens: prompt.len(),
                events: sender.clone(),
                reservation: Some(reservation.split()),
                scores,
                metrics: Arc::clone(&self.metrics),
                arrival,
                has_updated: false,
            };
            // If nobody takes jobs any more, the channel of their events closes, and the response says so.
            let _ = self.jobs.send((generation, job));
        }
        drop((sender, reservation));
        let responder = Responder { protocol, transcript, events, keep_alive: self.settings.keep_alive, log };
        if is_streamed { Ok(responder.streamed()) } else { responder.whole().await }
    }

    /// Has another thread parse `body` and do `work` with it.
    async fn work_on<T: Send + 'static>(
        &self,
        body: Received,
        work: impl FnOnce(&ServedModel, &Node) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.permit_for(body.size()).await;
        self.off_thread(permit, move |served| body.parse().and_then(|json| work(served, &Node::root(&json)?))).await
    }

    /// Decodes the images of a request from `next` on. A small file may take seconds and gigabytes, so requests take
    /// turns image by image, and one whose client has left takes no further turn.
    async fn decode_images(&self, mut encoded: Encoded, mut next: Option<Image>, salt: &[u8]) -> Result<Encoded> {
        while let Some(image) = next {
            let (permit, salt) = (Arc::clone(&self.decoding).acquire_owned().await.ok(), salt.to_vec());
            let decode = move |served: &ServedModel| {
                encoded.decoded.push(served.model.input.decode_image(&image, &salt)?);
                Ok((encoded.next_image(served, &salt), encoded))
            };
            (next, encoded) = self.off_thread(permit, decode).await?;
        }
        Ok(encoded)
    }

    /// Waits for the permit that a large body needs. A small body needs none.
    async fn permit_for(&self, body_bytes: usize) -> Option<OwnedSemaphorePermit> {
        if body_bytes > LARGE_BODY_BYTES { Arc::clone(&self.large_body).acquire_owned().await.ok() } else { None }
    }

    /// Does `work` on a blocking thread, and holds any `permit` until it is done.
    async fn off_thread<T: Send + 'static>(
        &self,
        permit: Option<OwnedSemaphorePermit>,
        work: impl FnOnce(&ServedModel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let served = Arc::clone(&self.served);
        let prepared = tokio::task::spawn_blocking(move || {
            let done = work(&served);
            if permit.is_some() {
                release_free_memory();
            }
            done
        });
        prepared.await.unwrap_or_else(|_| Err(ApiError::internal("preparing the request failed; this is a bug in dsc")))
    }
}

/// Returns freed memory to the system. glibc would keep the gigabyte that one large prompt can take to encode.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}
