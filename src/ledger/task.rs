//! The task that carries out one machine's effects.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::Notify;

use super::handle::{Problem, Watched};
use super::store::{Store, StoreError};
use super::{Changes, Exchange, Handle, look_up};
use crate::clock;
use crate::cluster::Resync;
use crate::protocol::{Effect, Event, Instant, Member, RowKey};
use crate::sync::lock;

/// How long to leave a ledger of a later release alone before looking again.
const NEWER_RETRY: Duration = Duration::from_secs(5);
/// A machine that still has something to write asks again within this time of its next read.
const RETRY_WINDOW: Duration = Duration::from_millis(500);

/// Where the machines' effects go, but for reads and writes. Each has one part at its other end.
#[derive(Clone)]
pub struct Outlets {
    /// To the gossip.
    pub exchange: Arc<Exchange>,
    /// To the reconciler.
    pub changes: Arc<Changes>,
    /// To the catalog.
    pub config_resync: Resync,
    /// To the accountant.
    pub pod_resync: Resync,
    /// To the queue: a turn, or a pod that waits, has changed.
    pub queue_change: Arc<Notify>,
}

impl Outlets {
    pub fn new(member: Member) -> Self {
        Self {
            exchange: Arc::new(Exchange::new(member)),
            changes: Arc::default(),
            config_resync: Resync::default(),
            pod_resync: Resync::default(),
            queue_change: Arc::default(),
        }
    }
}

pub(super) async fn drive(client: Client, outlets: Outlets, handle: Arc<Handle>) {
    let mut store = Store::new(client.clone(), handle.name.clone());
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
        outlets.changes.mark(&handle.name);

        // The machine asks for at most one read or write, and nothing else may wait behind it.
        let mut call = None;
        for effect in effects {
            call = perform(&client, &outlets, &handle, effect).or(call);
        }
        let is_write = matches!(call, Some(Effect::Write { .. }));
        let outcome = match call {
            Some(Effect::Write { ledger, gated }) => match look_up::ungated(&client, gated).await {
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
            outcome => report(&outlets, &handle, outcome).await,
        }

        // The pods that waited for this write have their answers before the next is planned.
        let effects = lock(&handle.state).machine.take_effects();
        effects
            .into_iter()
            .for_each(|effect| _ = perform(&client, &outlets, &handle, effect));
        tokio::task::yield_now().await;
    }
}

/// Hands back the effects that need the store.
fn perform(
    client: &Client,
    outlets: &Outlets,
    handle: &Arc<Handle>,
    effect: Effect,
) -> Option<Effect> {
    match effect {
        Effect::Read | Effect::Write { .. } => return Some(effect),
        Effect::Answer(ticket, verdict) => handle.answer(ticket, verdict),
        Effect::Turn(turn) => {
            lock(&handle.state).turn = turn;
            outlets.queue_change.notify_one();
        }
        Effect::Publish(news) => outlets
            .exchange
            .with_relay_then_wake(|relay| relay.publish(&handle.name, &news)),
        Effect::ReadConfig { after } => outlets.config_resync.after(after),
        Effect::ListPods { after } => outlets.pod_resync.after(after),
        Effect::LookUp { uid, ticket, name } => {
            _ = tokio::spawn(look_up::overdue(
                client.clone(),
                handle.clone(),
                uid,
                ticket,
                name,
            ))
        }
    }
    None
}

async fn report(outlets: &Outlets, handle: &Handle, outcome: Result<Event, StoreError>) {
    let newer = matches!(outcome, Err(StoreError::Newer(_)));
    let (event, problem) = match outcome {
        Ok(event) => (event, None),
        Err(StoreError::Conflict) => (Event::Conflict, None),
        Err(error) => (
            Event::Failed,
            Some(Problem {
                message: error.to_string(),
                lasting: newer,
            }),
        ),
    };
    if std::mem::replace(&mut lock(&handle.state).problem, problem.clone()) != problem
        && let Some(Problem {
            message: problem, ..
        }) = problem
    {
        tracing::warn!(quota = %handle.name, problem, "the quota cannot admit pods");
    }
    if newer {
        outlets.changes.mark(&handle.name);
        tokio::time::sleep(NEWER_RETRY).await;
    }
    handle.send(event);
}
