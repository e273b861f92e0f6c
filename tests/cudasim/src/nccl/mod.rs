//! The state behind NCCL's interface: communicators, and collectives that wait in a stream for their peers.

mod call;
mod rendezvous;
mod status;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use self::call::{Call, Kind, Type};
pub use self::rendezvous::UniqueId;
pub(crate) use self::rendezvous::{Departure, Rendezvous};
pub use self::status::NcclStatus;
pub(crate) use self::status::{Error, Result, describe};
use crate::memory::Memory;

/// How long a rank sleeps before it looks for its peers again.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// One rank's end of a communicator. Its lock is never held while waiting, so another thread can abort it.
pub(crate) struct Communicator {
    pub device: i32,
    pub rank: usize,
    pub ranks: usize,
    state: Mutex<State>,
}

struct State {
    /// The rank's rendezvous, or `None` once the communicator is destroyed or aborted.
    rendezvous: Option<Rendezvous>,
    /// How many collectives have started.
    started: u64,
    failure: Option<Error>,
}

impl Communicator {
    pub(crate) fn new(rendezvous: Rendezvous, device: i32) -> Self {
        let (rank, ranks) = (rendezvous.rank, rendezvous.ranks);
        Self {
            device,
            rank,
            ranks,
            state: Mutex::new(State { rendezvous: Some(rendezvous), started: 0, failure: None }),
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.state().failure.clone()
    }

    /// Leaves the communicator. From here on its pending collectives do nothing.
    pub(crate) fn leave(&self, how: Departure) {
        if let Some(rendezvous) = self.state().rendezvous.take() {
            rendezvous.leave(how);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A call in a stream.
pub(crate) struct Collective {
    pub communicator: Arc<Communicator>,
    call: Call,
    /// The addresses of the buffers to send and to receive, each of which is `None` if this rank does not use it.
    send: Option<u64>,
    receive: Option<u64>,
    stage: Stage,
}

enum Stage {
    Queued,
    /// The call has been posted. `parts` holds what the first few ranks have sent, and `own` this rank's part.
    Started {
        number: u64,
        own: Vec<u8>,
        parts: Vec<Vec<u8>>,
    },
    Done,
}

impl Collective {
    pub(crate) fn new(
        communicator: Arc<Communicator>,
        call: Call,
        [send, receive]: [u64; 2],
        memory: &Memory,
    ) -> Result<Self> {
        let Communicator { rank, ranks, .. } = *communicator;
        let refuse = |cause: String| NcclStatus::InvalidArgument.because(format!("rank {rank}, {call}: {cause}"));
        if call.root().is_some_and(|root| root >= ranks) {
            return Err(refuse(format!("there are {ranks} ranks")));
        }
        let (send, receive) = (call.sends(rank).then_some(send), call.receives(rank).then_some(receive));
        for (name, address) in [("sendbuff", send), ("recvbuff", receive)] {
            let Some(address) = address else { continue };
            memory.exactly(address, call.bytes()).map_err(|error| refuse(format!("{name}: {}", error.cause)))?;
            if !address.is_multiple_of(call.ty.bytes() as u64) {
                return Err(refuse(format!("{name}: {address:#x} is misaligned")));
            }
        }
        if send.zip(receive).is_some_and(|(send, receive)| (1..call.bytes() as u64).contains(&send.abs_diff(receive))) {
            return Err(refuse("the buffers overlap, and are not the same".into()));
        }
        Ok(Self { communicator, call, send, receive, stage: Stage::Queued })
    }

    /// Takes a group as far as it can go without waiting, and says whether it is over.
    pub(crate) fn advance_all(group: &mut [Self], memory: &Memory) -> Result<bool> {
        // All start before any ends, so none sees another's result, and all are announced even if one fails.
        let started: Vec<_> = group.iter_mut().map(|one| one.attempt(|one, state| one.start(state, memory))).collect();
        started.into_iter().collect::<Result<()>>()?;
        group.iter_mut().try_for_each(|one| one.attempt(|one, state| one.collect(state, memory)))?;
        Ok(group.iter().all(|one| matches!(one.stage, Stage::Done)))
    }

    /// Takes one `step` of the collective. A failure stays with the communicator, and holds up the stream, until the
    /// communicator is left.
    fn attempt(&mut self, step: impl FnOnce(&mut Self, &mut State) -> Result<()>) -> Result<()> {
        let communicator = self.communicator.clone();
        let mut state = communicator.state();
        match (&state.rendezvous, &state.failure) {
            (None, _) => self.stage = Stage::Done,
            (_, Some(failure)) => return Err(failure.clone()),
            _ => step(self, &mut state).inspect_err(|failure| state.failure = Some(failure.clone()))?,
        }
        Ok(())
    }

    fn start(&mut self, state: &mut State, memory: &Memory) -> Result<()> {
        let (Stage::Queued, Some(rendezvous)) = (&self.stage, &state.rendezvous) else { return Ok(()) };
        let own = self.send.map_or(Ok(Vec::new()), |address| memory.read(address, self.call.bytes()))?;
        state.started += 1;
        rendezvous.post(state.started, &self.call.to_string(), &own)?;
        self.stage = Stage::Started { number: state.started, own, parts: Vec::new() };
        Ok(())
    }

    fn collect(&mut self, state: &mut State, memory: &Memory) -> Result<()> {
        let (Stage::Started { number, own, parts }, Some(rendezvous)) = (&mut self.stage, &state.rendezvous) else {
            return Ok(());
        };
        for peer in parts.len()..rendezvous.ranks {
            let part = match peer == rendezvous.rank {
                true => Some(std::mem::take(own)),
                false => rendezvous.receive(*number, &self.call.to_string(), peer)?,
            };
            let Some(part) = part else { return Ok(()) };
            parts.push(part);
        }
        if let Some(address) = self.receive {
            memory.write(address, &self.call.result(parts))?;
        }
        self.stage = Stage::Done;
        Ok(())
    }
}
