//! Drives the site's [`Queue`]: shows it the pods and the turns, and does what each round says.

mod notices;
mod release;

use std::convert::Infallible;
use std::sync::Mutex;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use notices::Notices;
use release::release;

use super::Accountant;
use super::index::Index;
use crate::clock;
use crate::protocol::queue::{Orders, Queue};
use crate::protocol::{Event, Instant};
use crate::sync::lock;

/// A round is followed by a pause of so many times its length, so a long queue takes a bounded part
/// of a core.
const PAUSE_FACTOR: u32 = 10;

pub(super) async fn run(accountant: &Accountant, index: &Mutex<Index>) -> Infallible {
    let mut queue = Queue::new(accountant.reservation_ttl);
    let mut notices = Notices::default();
    let mut releases = FuturesUnordered::new();
    let mut pause_until = Instant::default();
    loop {
        let began = clock::mono();
        let mut wake_at = None;
        if began < pause_until {
            wake_at = Some(pause_until);
        } else if let Some(round) = hold_round(accountant, index, &mut queue) {
            for party in round.leaving {
                releases.push(release(accountant, party));
            }
            let next_notice = notices.send(accountant, &round.waiting);
            wake_at = [round.wake_at, next_notice].into_iter().flatten().min();
            pause_until = clock::mono() + clock::mono().since(began) * PAUSE_FACTOR;
        }
        tokio::select! {
            () = accountant.queue_change.notified() => {}
            () = clock::sleep_until(wake_at) => {}
            Some(pods) = releases.next() => queue.take_note(pods, clock::mono()),
        }
    }
}

/// Holds a round and sends its lines. There is none while the picture is partial.
fn hold_round(accountant: &Accountant, index: &Mutex<Index>, queue: &mut Queue) -> Option<Orders> {
    let namespaces = lock(index).queued_namespaces()?;
    let ledgers = accountant.ledgers.all();
    let turns = ledgers
        .iter()
        .map(|ledger| (ledger.name.clone(), ledger.turn()));
    let round = queue.round(namespaces, turns.collect(), clock::mono());
    for (quota, line) in &round.lines {
        accountant.ledgers.send(quota, Event::Line(line.clone()));
    }
    Some(round)
}
