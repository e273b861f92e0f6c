//! The paths that are served, and the way from a request's bytes to its jobs.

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
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::{Caller, cors};
use crate::ask::{Ask, Input};
use crate::body::BodyReader;
use crate::endpoints::{ENDPOINTS, Reader};
use crate::error::{ApiError, Result, Vendor, json_response};
use crate::field::Field;
use crate::job::Job;
use crate::messages;
use crate::metrics::Metrics;
use crate::prepare::Served;
use crate::respond::Responder;
use crate::server::Settings;
use crate::transcript::Transcript;

/// This path tells nothing and does no work, so any probe may ask for it.
const HEALTH: &str = "/health";
/// Larger bodies are prepared one at a time, so that they take neither all cores nor all memory.
const LARGE_BODY_BYTES: usize = 1 << 18;

pub(crate) struct App {
    pub(crate) served: Arc<Served>,
    pub(crate) settings: Settings,
    pub(crate) started: u64,
    pub(crate) jobs: mpsc::Sender<(Generation, Job)>,
    pub(crate) metrics: Arc<Metrics>,
    /// One for each reply that is being prepared, is waiting or is running.
    pub(crate) places: Arc<Semaphore>,
    pub(crate) bodies: BodyReader,
    pub(crate) large_body: Arc<Semaphore>,
}

pub(crate) fn router(app: Arc<App>) -> Router {
    let api = |read: Reader| {
        post(move |State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, request: Request| async move {
            let vendor = vendor(&request);
            app.generate(request.into_body(), read, caller).await.unwrap_or_else(|refusal| refusal.respond(vendor))
        })
    };
    ENDPOINTS
        .into_iter()
        .fold(Router::new(), |router, (path, read)| router.route(path, api(read)))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route(HEALTH, get(async || json_response(&json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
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

/// Checks the host and the origin, and counts the response.
async fn check_site(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let is_probe = request.uri().path() == HEALTH && !request.headers().contains_key(header::ORIGIN);
    let response = match app.settings.access.check_site(request.headers()) {
        Err(refusal) if !is_probe => refusal.respond(vendor(&request)),
        _ => next.run(request).await,
    };
    app.metrics.count_status(response.status().as_u16());
    response
}

/// Checks the key, and tells the handler whose it is.
async fn check_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    match app.settings.access.identify(request.headers()) {
        Ok(caller) => _ = request.extensions_mut().insert(caller),
        Err(_) if request.uri().path() == HEALTH => {}
        Err(refusal) => return refusal.respond(vendor(&request)),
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
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], app.metrics.to_string()).into_response()
}

/// With the keys of both vendors.
async fn models(State(app): State<Arc<App>>) -> Response {
    let name = &app.served.model.name;
    let models = [app.describe(name)];
    json_response(&json!({"object": "list", "data": models, "has_more": false, "first_id": name, "last_id": name}))
}

async fn model(State(app): State<Arc<App>>, Path(name): Path<String>, request: Request) -> Response {
    match app.served.check_name(Some(&name)) {
        Ok(()) => json_response(&app.describe(&name)),
        Err(refusal) => refusal.respond(vendor(&request)),
    }
}

async fn count_tokens(State(app): State<Arc<App>>, body: Body) -> Response {
    let count = |served: &Served, root: &Field, _place| {
        let (Ask { input: Input::Chat(chat), model, .. }, _) = messages::read(root)? else {
            unreachable!("messages are a chat");
        };
        served.check_name(model.as_deref())?;
        served.count_tokens(&chat)
    };
    match app.prepare(body, count).await {
        Ok(tokens) => json_response(&json!({"input_tokens": tokens})),
        Err(refusal) => refusal.respond(Vendor::Anthropic),
    }
}

impl App {
    fn describe(&self, name: &str) -> Value {
        let created_at = chrono::DateTime::from_timestamp(self.started.cast_signed(), 0).map(|time| time.to_rfc3339());
        json!({
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "dsc",
            "max_model_len": self.served.model.input.max_context(),
            "type": "model",
            "display_name": name,
            "created_at": created_at,
        })
    }

    async fn generate(&self, body: Body, read: Reader, caller: Caller) -> Result<Response> {
        let (arrival, capacity) = (Instant::now(), self.settings.capacity());
        let prepare = move |served: &Served, root: &Field, mut places: OwnedSemaphorePermit| {
            let (ask, protocol) = read(root)?;
            served.check_name(ask.model.as_deref())?;
            let replies = ask.replies();
            if replies > capacity {
                let message = format!("n and prompt ask for {replies} replies; this server takes {capacity} at a time");
                return Err(ApiError::invalid(message).about("n"));
            }
            places.merge(take_places(places.semaphore(), replies - 1)?);
            Ok((served.prepare(&ask, caller)?, ask, protocol, places))
        };
        let (generations, ask, protocol, mut places) = self.prepare(body, prepare).await?;

        let prompts: Vec<usize> = generations.iter().map(Generation::prompt_length).collect();
        let (sender, events) = tokio::sync::mpsc::unbounded_channel();
        for (choice, generation) in generations.into_iter().enumerate() {
            let job = Job {
                choice,
                prompt_tokens: prompts[choice],
                events: sender.clone(),
                place: Some(places.split(1).expect("each choice has a place")),
                metrics: Arc::clone(&self.metrics),
                arrival,
                has_updated: false,
            };
            // If nobody takes jobs any more, the channel of their events closes, and the response says so.
            let _ = self.jobs.send((generation, job));
        }
        drop(sender);
        let model = ask.model.unwrap_or_else(|| self.served.model.name.clone());
        let transcript = Transcript::new(model, Arc::clone(&self.served.tokenizer), &prompts, ask.choices);
        let responder = Responder { protocol, transcript, events, keep_alive: self.settings.keep_alive };
        if ask.stream { Ok(responder.streamed()) } else { responder.whole().await }
    }

    /// Has another thread parse the body and do `work`, with a place in the queue that it keeps if the client leaves.
    async fn prepare<T: Send + 'static>(
        &self,
        body: Body,
        work: impl FnOnce(&Served, &Field, OwnedSemaphorePermit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let body = self.bodies.read(body).await?;
        let place = take_places(&self.places, 1)?;
        let turn = match body.size() > LARGE_BODY_BYTES {
            true => Arc::clone(&self.large_body).acquire_owned().await.ok(),
            false => None,
        };
        let served = Arc::clone(&self.served);
        let prepared = tokio::task::spawn_blocking(move || {
            let done = body.parse().and_then(|json| work(&served, &Field::root(&json)?, place));
            if turn.is_some() {
                release_free_memory();
            }
            done
        });
        prepared.await.unwrap_or_else(|_| Err(ApiError::internal("preparing the request failed; this is a bug in dsc")))
    }
}

/// glibc would keep the gigabyte that one large prompt can take to encode.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}

fn take_places(places: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit> {
    let taken = u32::try_from(count).ok().and_then(|count| Arc::clone(places).try_acquire_many_owned(count).ok());
    taken.ok_or_else(|| ApiError::busy("the queue is full"))
}
