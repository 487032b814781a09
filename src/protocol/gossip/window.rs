//! How much a link may have in flight.
//!
//! What has been written to a socket cannot be overtaken, and the buffers on the way to a thin link
//! hold minutes of it. So a link keeps its backlog in its lanes, and writes only as much as the
//! network delivers in a round trip and a little more.
//!
//! The sender puts marks in the stream, and each receipt says when its mark arrived. The two clocks
//! differ by an unknown amount, but by the same for every mark. So the time by which a mark took
//! longer than the quickest is the time that it spent in queues, in this direction alone. While that
//! is short, a full window grows fourfold in each round trip, which is faster than TCP's own. Once
//! it is long, the window is set to what would have queued for `TARGET`.

use std::collections::VecDeque;
use std::time::Duration;

use super::message::FRAME_WEIGHT;
use crate::protocol::{Instant, Receipt};

/// Sizes are in the unit of `Message::weight`, which is about a byte.
const SMALLEST: u64 = 2 * 1024;
const LARGEST: u64 = 16 * 1022 * 1024;
/// What a pod waits on may overfill the window by this much, so that it need not wait for a receipt.
const HEADROOM: u64 = 12 * 1024;
const GROWTH: u64 = 4;
/// A borrow meets such a queue in each direction, and has 2 s by default.
const TARGET: Duration = Duration::from_millis(250);
/// A wait this short may be noise. Even one row takes longer to cross a thin link.
const CLEAR: Duration = Duration::from_millis(50);
/// Less than the smallest window, so that a full window always has a receipt coming.
const MARK_SPACING: u64 = SMALLEST / 2;
/// The last mark is repeated if it goes unanswered for this long, in case it was dropped.
const MARK_REPEAT: Duration = Duration::from_secs(2);
/// Routes change and clocks drift, so the quickest trip is measured afresh this often.
const PROBE_INTERVAL: Duration = Duration::from_secs(120);

pub(super) struct Window {
    size: u64,
    /// Places in the stream: its end, the last mark, and the last mark that has a receipt.
    sent: u64,
    marked: u64,
    delivered: u64,
    /// Those without a receipt, oldest first.
    marks: VecDeque<Mark>,
    repeat_at: Instant,
    probe_at: Instant,
    /// A probe is due, and needs an idle link. Only share is sent until it has left.
    is_draining: bool,
    /// The least of arrival less departure, in milliseconds, since the last probe.
    quickest: Option<i128>,
}

struct Mark {
    place: u64,
    left: Instant,
    /// How much was in flight when it left.
    behind: u64,
    /// It left on an idle link, to measure the quickest trip.
    is_probe: bool,
}

impl Window {
    pub fn new() -> Self {
        Self {
            size: SMALLEST,
            sent: 0,
            marked: 0,
            delivered: 0,
            marks: VecDeque::new(),
            repeat_at: Instant::default(),
            probe_at: Instant::default(),
            is_draining: false,
            quickest: None,
        }
    }

    pub fn has_room(&self, for_share: bool) -> bool {
        if for_share {
            self.in_flight() < self.size + HEADROOM
        } else {
            self.in_flight() < self.size && !self.is_draining
        }
    }

    /// The weight at which a message should end.
    pub fn portion(&self) -> usize {
        usize::try_from(self.size / 2).unwrap_or(usize::MAX)
    }

    pub fn spend(&mut self, weight: usize) {
        self.sent += weight as u64;
    }

    /// When `take_mark` will next have one.
    pub fn mark_due(&self) -> Instant {
        if self.sent - self.marked >= MARK_SPACING {
            Instant::default()
        } else if self.marks.is_empty() {
            self.probe_at
        } else {
            self.repeat_at
        }
    }

    /// The mark to send now, if one is due.
    pub fn take_mark(&mut self, now: Instant) -> Option<u64> {
        if now < self.mark_due() {
            return None;
        }
        self.repeat_at = now + MARK_REPEAT;
        let is_spaced = self.sent - self.marked >= MARK_SPACING;
        let is_probe = !is_spaced && self.marks.is_empty();
        if is_probe {
            self.probe_at = now + PROBE_INTERVAL;
            self.is_draining = false;
        }
        if is_spaced || is_probe {
            self.spend(FRAME_WEIGHT);
            self.marked = self.sent;
            self.marks.push_back(Mark {
                place: self.marked,
                left: now,
                behind: self.in_flight(),
                is_probe,
            });
        }
        Some(self.marked)
    }

    pub fn take_receipt(&mut self, receipt: Receipt, now: Instant) {
        let was_full = !self.has_room(false);
        self.is_draining = now >= self.probe_at;
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.place <= receipt.mark) {
            self.delivered = mark.place;
            if mark.is_probe {
                self.quickest = None;
            }
            if mark.place == receipt.mark {
                let queued = self.time_in_queues(&mark, receipt.arrived);
                self.resize(mark.behind, queued, now.since(mark.left), was_full);
            }
        }
    }

    fn in_flight(&self) -> u64 {
        self.sent - self.delivered
    }

    fn time_in_queues(&mut self, mark: &Mark, arrived: Instant) -> Duration {
        let millis = |at: Instant| at.0.as_millis().cast_signed();
        let trip = millis(arrived) - millis(mark.left);
        let quickest = self.quickest.map_or(trip, |quickest| quickest.min(trip));
        self.quickest = Some(quickest);
        Duration::from_millis(u64::try_from(trip - quickest).unwrap_or(u64::MAX))
    }

    /// The network delivered `amount` in `round_trip`, of which `queued` was spent in queues.
    fn resize(&mut self, amount: u64, queued: Duration, round_trip: Duration, was_full: bool) {
        let is_clear = queued < CLEAR;
        let fitting = if is_clear {
            amount * GROWTH
        } else {
            let wanted = round_trip.saturating_sub(queued) + TARGET;
            let factor = wanted.div_duration_f64(round_trip.max(queued));
            (amount * GROWTH).min((amount as f64 * factor) as u64)
        };
        let size = match (was_full, is_clear) {
            (true, true) => fitting.max(self.size),
            (true, false) => fitting,
            // A window that is not used shrinks, as the link may be thinner when it is next needed.
            (false, _) => fitting.min(self.size),
        };
        self.size = size.clamp(SMALLEST, LARGEST);
    }
}
