//! An engine that runs on a thread of its own, so that any number of threads can use it at once.
//!
//! Callers ready their requests themselves, and send them through a channel. Events come back through channels that
//! never block, so a slow reader holds no other up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, mem, process};

use dsc_engine::Generation;

use crate::frontend::{Frontend, scoring};
use crate::{Completion, Conversation, Error, Event, Request, RequestId, Result, Tokenizer};

/// A thread's default stack is smaller than a main thread's, on which the command line runs its engine.
const STACK_BYTES: usize = 8 << 20;

/// A loaded model that threads share. It comes from [`Engine::into_shared`](crate::Engine::into_shared).
///
/// Requests run together whichever threads they come from, and whether or not their events are being read.
///
/// ```no_run
/// use dsc::{Conversation, Model, Options, Request};
/// use std::time::Duration;
///
/// let engine = Model::open("smollm2-135m", Options::default())?.load()?.into_shared()?;
/// let question = engine.prepare_chat(&Conversation::from_prompt(None, "Hello"), &Request::default())?;
/// let mut replies = engine.submit(vec![question]);
/// while !replies.have_ended() {
///     replies.next_event(Duration::MAX)?;
/// }
/// println!("{}", replies.completions()[0].message.content);
/// # Ok::<(), dsc::Error>(())
/// ```
pub struct SharedEngine {
    frontend: Frontend,
    device_name: String,
    thread: Arc<EngineThread>,
}

/// A request that has been checked, and is ready for [`SharedEngine::submit`].
pub struct Prepared {
    prompt: Vec<u32>,
    generation: Generation,
}

/// The replies to requests that were submitted together. Dropping this cancels those that have not ended.
pub struct Replies {
    events: Receiver<(usize, Result<Event>)>,
    completions: Vec<Completion>,
    unfinished: usize,
    is_cancelled: Arc<AtomicBool>,
    /// The engine lives on for as long as any of its replies do.
    thread: Arc<EngineThread>,
}

impl SharedEngine {
    pub(crate) fn start(frontend: Frontend, engine: dsc_engine::Engine) -> Result<Self> {
        let (device_name, (commands, received)) = (engine.session().device_name(), mpsc::channel());
        let builder = thread::Builder::new().name("dsc-engine".into()).stack_size(STACK_BYTES);
        let handle = builder.spawn(move || run(engine, &received));
        let handle = handle.map_err(|cause| dsc_runtime::Error::ThreadsRefused { threads: 1, cause })?;
        let (handle, is_closed) = (Mutex::new(Some(handle)), AtomicBool::new(false));
        let thread = Arc::new(EngineThread { commands, handle, is_closed, process: process::id() });
        Ok(Self { frontend, device_name, thread })
    }

    /// The name that the model was opened by.
    pub fn name(&self) -> &str {
        &self.frontend.name
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn max_context(&self) -> usize {
        self.frontend.input.max_context()
    }

    /// The name that the GPU's driver or the CPU reports.
    pub fn device_name(&self) -> &str {
        &self.device_name
    }

    /// The tokenizer, or the reason why there is none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.frontend.tokenizer()
    }

    /// The prompt that asks for `text` to be continued.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.frontend.encode_raw(text)
    }

    /// Readies the request that [`Engine::generate`](crate::Engine::generate) would run.
    pub fn prepare(&self, prompt: Vec<u32>, request: &Request) -> Result<Prepared> {
        Ok(Prepared { generation: self.frontend.process(&prompt, request)?, prompt })
    }

    /// Readies the request that [`Engine::chat`](crate::Engine::chat) would run.
    pub fn prepare_chat(&self, conversation: &Conversation, request: &Request) -> Result<Prepared> {
        let (prompt, request) = self.frontend.chat(conversation, request)?;
        self.prepare(prompt, &request)
    }

    /// Readies the request that [`Engine::score`](crate::Engine::score) would run. Its results are the
    /// [`Completion::prompt_logprobs`].
    pub fn prepare_score(&self, tokens: Vec<u32>, top: usize) -> Result<Prepared> {
        self.prepare(tokens, &scoring(top))
    }

    /// Queues `requests`, and returns at once.
    pub fn submit(&self, requests: Vec<Prepared>) -> Replies {
        let ((sender, events), is_cancelled) = (mpsc::channel(), Arc::default());
        let unfinished = requests.len();
        let with_listener = |(index, request): (usize, Prepared)| {
            (request.generation, Listener { index, events: sender.clone(), is_cancelled: Arc::clone(&is_cancelled) })
        };
        self.thread.send(Command::Submit(requests.into_iter().enumerate().map(with_listener).collect()));
        let completions = vec![Completion::default(); unfinished];
        Replies { events, completions, unfinished, is_cancelled, thread: Arc::clone(&self.thread) }
    }

    /// Waits for the step in progress, and frees the model's memory. Replies that have not ended then fail, and so do
    /// later ones.
    pub fn close(&self) {
        self.thread.stop();
    }
}

impl Prepared {
    /// The tokens of the prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }
}

impl Replies {
    /// Gives the next event and the index of its request, unless none comes within `timeout` or all replies have ended.
    /// An error ends all of them.
    pub fn next_event(&mut self, timeout: Duration) -> Result<Option<(usize, Event)>> {
        if self.have_ended() {
            return Ok(None);
        }
        let received = self.receive(timeout).inspect_err(|_| self.cancel())?;
        if let Some((index, event)) = &received {
            self.completions[*index].record(event);
            self.unfinished -= usize::from(is_last(event));
        }
        Ok(received)
    }

    /// Whether no more events will be given.
    pub fn have_ended(&self) -> bool {
        self.unfinished == 0
    }

    /// The sum of the events that have been given, for each request in its order.
    pub fn completions(&self) -> &[Completion] {
        &self.completions
    }

    /// Ends the replies. Their memory is freed before the engine's next step.
    pub fn cancel(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        self.unfinished = 0;
    }

    fn receive(&self, timeout: Duration) -> Result<Option<(usize, Event)>> {
        let reason = match self.thread.is_in_this_process().then(|| self.events.recv_timeout(timeout)) {
            Some(Ok((index, event))) => return Ok(Some((index, event?))),
            Some(Err(RecvTimeoutError::Timeout)) => return Ok(None),
            Some(Err(_)) if self.thread.is_closed.load(Ordering::Acquire) => "it was closed",
            Some(Err(_)) => "its thread has panicked, which is a bug in dsc",
            None => "this process is a fork, which has none of its threads",
        };
        Err(Error::EngineStopped { reason })
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// A handle on the thread that runs the engine. Dropping it stops that thread.
struct EngineThread {
    commands: Sender<Command>,
    handle: Mutex<Option<JoinHandle<()>>>,
    is_closed: AtomicBool,
    /// The id of the process that has the thread.
    process: u32,
}

enum Command {
    Submit(Vec<(Generation, Listener)>),
    Stop,
}

/// Where the events of one request go.
struct Listener {
    index: usize,
    events: Sender<(usize, Result<Event>)>,
    is_cancelled: Arc<AtomicBool>,
}

impl EngineThread {
    fn is_in_this_process(&self) -> bool {
        self.process == process::id()
    }

    /// If the thread has ended, the command is dropped with its listeners, and that is how their replies find out.
    fn send(&self, command: Command) {
        if self.is_in_this_process() {
            let _ = self.commands.send(command);
        }
    }

    fn stop(&self) {
        self.is_closed.store(true, Ordering::Release);
        self.send(Command::Stop);
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner).take();
        match handle {
            // A panic has been reported to each reply already.
            Some(handle) if self.is_in_this_process() => drop(handle.join()),
            other => mem::forget(other),
        }
    }
}

impl Drop for EngineThread {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Steps `engine` for as long as it has work, and sleeps until the next command otherwise.
fn run(mut engine: dsc_engine::Engine, commands: &Receiver<Command>) {
    let mut listeners = BTreeMap::<RequestId, Listener>::new();
    loop {
        let awaited = engine.is_idle().then(|| commands.recv().unwrap_or(Command::Stop));
        for command in awaited.into_iter().chain(commands.try_iter()) {
            let Command::Submit(requests) = command else { return };
            listeners.extend(requests.into_iter().map(|(generation, listener)| (engine.submit(generation), listener)));
        }
        let cancelled = listeners.extract_if(.., |_, listener| listener.is_cancelled.load(Ordering::Relaxed));
        cancelled.for_each(|(id, _)| engine.cancel(id));
        engine.step(None);
        for (id, event) in engine.take_events() {
            let Some(listener) = listeners.get(&id) else { continue };
            let has_ended = event.as_ref().map_or(true, is_last);
            // Nobody listens to a request that was cancelled during the step.
            let _ = listener.events.send((listener.index, event.map_err(Error::from)));
            if has_ended {
                listeners.remove(&id);
            }
        }
    }
}

fn is_last(event: &Event) -> bool {
    matches!(event, Event::Updated(update) if update.finish_reason.is_some())
}

impl fmt::Debug for SharedEngine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SharedEngine").field("name", &self.name()).finish_non_exhaustive()
    }
}
