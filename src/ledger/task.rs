//! One quota's machine, and the task that carries out its effects.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::store::{Store, StoreError};
use super::{Ledgers, look_up};
use crate::api::GpuLedger;
use crate::protocol::{
    Effect, Entrant, Event, GpuTime, Gpus, Instant, Machine, PodUid, QuotaName, Refusal, Request,
    RowKey, Snapshot, Ticket, Turn,
};
use crate::sync::lock;
use crate::{clock, view};

/// How long to leave a ledger of a later release alone before looking again.
const NEWER_RETRY: Duration = Duration::from_secs(5);
/// A machine that still has something to write asks again within this time of its next read.
const RETRY_WINDOW: Duration = Duration::from_millis(500);

pub struct Handle {
    pub name: QuotaName,
    state: Mutex<State>,
    wake: Notify,
}

struct State {
    machine: Machine,
    waiters: HashMap<Ticket, oneshot::Sender<Result<(), Refused>>>,
    turn: Turn,
    /// What the watch last showed, if the task has not looked at it yet.
    watched: Option<Watched>,
    /// Why the last read or write failed, and whether trying again could help.
    problem: Option<(String, bool)>,
    /// Since when this replica does not count the quota's pods, or cannot store its count.
    uncounted_since: Option<Instant>,
}

enum Watched {
    Stored(Box<GpuLedger>),
    /// The ledger was deleted, or the watch has had a gap.
    Unknown,
}

pub enum Refused {
    /// With what the machine knew when it refused.
    Judged(Refusal, Box<Snapshot>),
    Unavailable(String),
}

/// A request that may hold share. Unless it is kept, dropping it gives the share back.
pub struct Reserved {
    handle: Arc<Handle>,
    ticket: Option<Ticket>,
}

impl Reserved {
    /// Call before the allow leaves.
    pub fn keep(mut self) {
        self.ticket = None;
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            lock(&self.handle.state).waiters.remove(&ticket);
            self.handle.send(Event::Withdraw(ticket));
        }
    }
}

impl Handle {
    pub(super) fn new(name: QuotaName, machine: Machine) -> Self {
        Self {
            name,
            state: Mutex::new(State {
                machine,
                waiters: HashMap::new(),
                turn: Turn::default(),
                watched: None,
                problem: None,
                uncounted_since: Some(clock::mono()),
            }),
            wake: Notify::new(),
        }
    }

    pub fn send(&self, event: Event) {
        let mut state = lock(&self.state);
        // The time before this replica became the accountant is not its to answer for.
        if matches!(event, Event::Leading(_)) {
            state.uncounted_since = None;
        }
        state.machine.handle(event, clock::now());
        let counts = state.machine.is_counting() && state.problem.is_none();
        state.uncounted_since =
            (!counts).then(|| state.uncounted_since.unwrap_or_else(clock::mono));
        self.wake.notify_one();
    }

    pub fn uncounted_since(&self) -> Option<Instant> {
        lock(&self.state).uncounted_since
    }

    /// Nothing until the ledger has been read: not knowing must never be shown as nothing in use.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let state = lock(&self.state);
        state.machine.is_loaded().then(|| state.machine.snapshot())
    }

    pub fn free(&self) -> Gpus {
        lock(&self.state).machine.free()
    }

    pub fn lacks_share_for(&self, pod: &Entrant) -> bool {
        let machine = &lock(&self.state).machine;
        pod.gpus > machine.free() && !machine.has_reserved_for(&pod.uid)
    }

    pub fn turn(&self) -> Turn {
        lock(&self.state).turn.clone()
    }

    /// This month's GPU time over all sites, and the budget for it, if there is one.
    pub fn budget(&self) -> Option<(GpuTime, GpuTime)> {
        lock(&self.state).machine.budget(clock::now())
    }

    /// Why the ledger cannot be used, if it cannot.
    pub fn problem(&self) -> Option<String> {
        lock(&self.state)
            .problem
            .as_ref()
            .map(|(problem, _)| problem.clone())
    }

    /// Succeeds once the reservation is stored. Gives up at `give_up`, whatever the store is doing.
    pub async fn admit(
        self: &Arc<Self>,
        request: Request,
        give_up: Instant,
    ) -> Result<Reserved, Refused> {
        self.reserve(request.ticket, Event::Admit(request), give_up)
            .await
    }

    /// The same for a party of the line.
    pub async fn release(
        self: &Arc<Self>,
        party: PodUid,
        give_up: Instant,
    ) -> Result<Reserved, Refused> {
        let ticket = Ticket(rand::random());
        self.reserve(ticket, Event::Release { party, ticket }, give_up)
            .await
    }

    async fn reserve(
        self: &Arc<Self>,
        ticket: Ticket,
        event: Event,
        give_up: Instant,
    ) -> Result<Reserved, Refused> {
        let (answer, verdict) = oneshot::channel();
        let reserved = Reserved {
            handle: self.clone(),
            ticket: Some(ticket),
        };
        {
            let mut state = lock(&self.state);
            state.check_usable()?;
            state.waiters.insert(ticket, answer);
        }
        self.send(event);
        tokio::select! {
            Ok(verdict) = verdict => verdict.map(|()| reserved),
            () = clock::sleep_until(Some(give_up)) => {
                Err(Refused::Unavailable(self.problem().unwrap_or_else(|| view::LEDGER_SLOW.to_owned())))
            }
        }
    }

    /// For a dry run.
    pub fn judge(&self, gpus: Gpus) -> Result<(), Refused> {
        let state = lock(&self.state);
        state.check_usable()?;
        state
            .machine
            .snapshot()
            .judge(gpus, clock::now())
            .map_err(|refusal| state.refused(refusal))
    }

    /// What the watch shows. `None` is a deletion or a gap, and forces a read whatever follows it.
    pub(super) fn saw(&self, ledger: Option<GpuLedger>) {
        let watched = &mut lock(&self.state).watched;
        let is_known = !matches!(watched, Some(Watched::Unknown));
        *watched = Some(
            ledger
                .filter(|_| is_known)
                .map_or(Watched::Unknown, |ledger| Watched::Stored(Box::new(ledger))),
        );
        self.wake.notify_one();
    }

    /// While there is a problem the watch does not do, as only a call that succeeds ends it.
    fn take_watched(&self) -> Option<Watched> {
        let mut state = lock(&self.state);
        state.watched.take().map(|watched| {
            if state.problem.is_none() {
                watched
            } else {
                Watched::Unknown
            }
        })
    }
}

impl State {
    fn check_usable(&self) -> Result<(), Refused> {
        match &self.problem {
            Some((problem, false)) => Err(Refused::Unavailable(problem.clone())),
            _ => Ok(()),
        }
    }

    fn refused(&self, refusal: Refusal) -> Refused {
        match &self.problem {
            // A site that cannot store a ledger cannot be enrolled.
            Some((problem, _)) if refusal == Refusal::NotEnrolled => {
                Refused::Unavailable(problem.clone())
            }
            _ => Refused::Judged(refusal, Box::new(self.machine.snapshot())),
        }
    }
}

pub(super) async fn drive(ledgers: Arc<Ledgers>, handle: Arc<Handle>) {
    let mut store = Store::new(ledgers.client.clone(), handle.name.clone());
    let mut row: Option<RowKey> = None;
    // A read that succeeds says nothing of a write that failed. That problem ends with the next write that
    // lands, or at `moot_at` if the machine has asked for no other by then.
    let (mut write_failed, mut moot_at) = (false, None::<Instant>);
    loop {
        let event = handle.take_watched().and_then(|watched| match watched {
            Watched::Stored(object) => store.follow(*object),
            Watched::Unknown => Some(Event::Touched),
        });
        let (effects, wake_at) = {
            let mut state = lock(&handle.state);
            event
                .into_iter()
                .for_each(|event| state.machine.handle(event, clock::now()));
            (state.machine.poll(clock::now()), state.machine.wake_at())
        };
        ledgers.mark_changed(&handle.name);

        // The machine asks for at most one read or write, and nothing else may wait behind it.
        let mut call = None;
        for effect in effects {
            call = perform(&ledgers, &handle, effect).or(call);
        }
        let is_write = matches!(call, Some(Effect::Write { .. }));
        let outcome = match call {
            Some(Effect::Write { ledger, gated }) => match look_up::ungated(&ledgers.client, gated).await {
                Err(error) => Err(StoreError::Gated(error)),
                Ok(pods) if !pods.is_empty() => Ok(Event::Ungated(pods)),
                Ok(_) => store.write(&ledger).await.map(|()| {
                    let key = &ledger.row.key;
                    if ledger.counted.is_none() && row.replace(key.clone()).as_ref() != Some(key) {
                        tracing::info!(quota = %handle.name, epoch = key.epoch.0, "began a new ledger, with no share");
                    }
                    Event::Stored
                }),
            },
            Some(_) => store.read().await.map(Event::Loaded),
            None if moot_at.is_some_and(|at| at <= clock::mono()) => {
                write_failed = false;
                Ok(Event::Touched)
            }
            None => {
                let wake_at = wake_at.into_iter().chain(moot_at).min();
                tokio::select! { () = handle.wake.notified() => {}, () = clock::sleep_until(wake_at) => {} }
                continue;
            }
        };
        if is_write {
            write_failed = outcome
                .as_ref()
                .is_err_and(|error| !matches!(error, StoreError::Conflict));
        }
        if is_write && write_failed {
            // A checkpoint that failed would otherwise wait out its interval, and seem moot.
            handle.send(Event::Checkpoint);
        }
        moot_at = (write_failed && outcome.is_ok()).then(|| clock::mono() + RETRY_WINDOW);
        match outcome {
            Ok(loaded) if write_failed => handle.send(loaded),
            outcome => report(&ledgers, &handle, outcome).await,
        }

        // The pods that waited for this write have their answers before the next is planned.
        let effects = lock(&handle.state).machine.take_effects();
        effects
            .into_iter()
            .for_each(|effect| _ = perform(&ledgers, &handle, effect));
        tokio::task::yield_now().await;
    }
}

/// Hands back the effects that need the store.
fn perform(ledgers: &Arc<Ledgers>, handle: &Arc<Handle>, effect: Effect) -> Option<Effect> {
    match effect {
        Effect::Read | Effect::Write { .. } => return Some(effect),
        Effect::Answer(ticket, verdict) => {
            let mut state = lock(&handle.state);
            if let Some(waiter) = state.waiters.remove(&ticket) {
                _ = waiter.send(verdict.map_err(|refusal| state.refused(refusal)));
            }
        }
        Effect::Turn(turn) => {
            lock(&handle.state).turn = turn;
            ledgers.queue_change.notify_one();
        }
        Effect::Publish(news) => ledgers
            .exchange
            .change(|relay| relay.publish(&handle.name, &news)),
        Effect::ReadConfig { after } => ledgers.config_resync.after(after),
        Effect::ListPods { after } => ledgers.pod_resync.after(after),
        Effect::LookUp { uid, ticket, name } => {
            _ = tokio::spawn(look_up::overdue(
                ledgers.client.clone(),
                handle.clone(),
                uid,
                ticket,
                name,
            ))
        }
    }
    None
}

async fn report(ledgers: &Ledgers, handle: &Handle, outcome: Result<Event, StoreError>) {
    let newer = matches!(outcome, Err(StoreError::Newer(_)));
    let (event, problem) = match outcome {
        Ok(event) => (event, None),
        Err(StoreError::Conflict) => (Event::Conflict, None),
        Err(error) => (Event::Failed, Some((error.to_string(), !newer))),
    };
    if std::mem::replace(&mut lock(&handle.state).problem, problem.clone()) != problem
        && let Some((problem, _)) = problem
    {
        tracing::warn!(quota = %handle.name, problem, "the quota cannot admit pods");
    }
    if newer {
        ledgers.mark_changed(&handle.name);
        tokio::time::sleep(NEWER_RETRY).await;
    }
    handle.send(event);
}
