//! Steers the API server's calls to the accountant, so that a ledger has one writer.
//!
//! Two replicas that write one ledger conflict, and the loser must read and write again. The
//! accountant has to write anyway, to count. The API server keeps its connections for as long as we
//! do, and the Service picks a replica for each new one. So any other replica answers a call as
//! ever, and then closes that connection, until only those to the accountant are left.
//!
//! No verdict depends on this. It could do harm in two ways, and each has its bound:
//!
//! - The accountant hangs, and the Service still lists it. Connections must then gather at the
//!   replica that works, so it steers only while the Lease shows that the count moves on.
//! - The Service never picks the accountant, as with session affinity, or when it is not ready. Each
//!   call would then pay for a handshake to no end, so closes are rationed.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;

use crate::cluster::{Leadership, LeaseNews};
use crate::protocol::{Instant, Now};
use crate::sync::lock;

/// A sound accountant's progress can be this old when it is read here: it is noted twice a second in
/// whole seconds, goes into the Lease every two, and that is read every second.
const FRESH_SECONDS: u64 = 5;
/// In the long run, one connection is closed in this time.
const CLOSE_INTERVAL: Duration = Duration::from_millis(20);
/// So many may be closed at once. An API server keeps 25 idle ones.
const BURST: u32 = 100;

pub struct Steering {
    leadership: watch::Receiver<Leadership>,
    lease: watch::Receiver<LeaseNews>,
    /// Each close moves this on by its interval, and it may run ahead of the clock by a burst.
    ration_used_until: Mutex<Instant>,
}

impl Steering {
    pub fn new(leadership: watch::Receiver<Leadership>, lease: watch::Receiver<LeaseNews>) -> Self {
        Self {
            leadership,
            lease,
            ration_used_until: Mutex::default(),
        }
    }

    /// Whether to close the connection of a call that may have written. A yes uses up some of the ration.
    pub(super) fn take_close(&self, now: Now) -> bool {
        if !self.is_another_counting(now) {
            return false;
        }
        let mut used_until = lock(&self.ration_used_until);
        if used_until.since(now.mono) >= CLOSE_INTERVAL * BURST {
            return false;
        }
        *used_until = now.mono.max(*used_until) + CLOSE_INTERVAL;
        true
    }

    fn is_another_counting(&self, now: Now) -> bool {
        let counted_until = self.lease.borrow().progress.counted_until;
        !self.leadership.borrow().leading
            && counted_until.is_some_and(|at| at.abs_diff(now.second()) <= FRESH_SECONDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Second;

    fn steering(leading: bool, counted_until: Option<Second>) -> Steering {
        let leadership = Leadership {
            leading,
            ..Leadership::default()
        };
        let mut lease = LeaseNews::default();
        lease.progress.counted_until = counted_until;
        Steering::new(watch::channel(leadership).1, watch::channel(lease).1)
    }

    fn at(second: Second) -> Now {
        Now {
            mono: Instant(Duration::from_secs(second.unsigned_abs())),
            unix_millis: second * 1000,
        }
    }

    #[test]
    fn calls_are_sent_on_only_to_another_replica_whose_count_moves_on() {
        assert!(steering(false, Some(100)).take_close(at(103)));
        assert!(!steering(true, Some(100)).take_close(at(103)));
        assert!(!steering(false, Some(100)).take_close(at(106)));
        assert!(!steering(false, None).take_close(at(103)));
    }

    #[test]
    fn calls_that_keep_coming_back_cost_fifty_handshakes_a_second() {
        let steering = steering(false, Some(100));
        let closes = |second| {
            (0..1000)
                .filter(|_| steering.take_close(at(second)))
                .count()
        };
        assert_eq!([100, 101, 102].map(closes), [100, 50, 50]);
    }
}
