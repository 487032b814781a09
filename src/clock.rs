//! The process's clocks, in the protocol's terms.

use std::sync::LazyLock;
use std::time::Duration;

use crate::protocol::{Instant, Now};

static START: LazyLock<tokio::time::Instant> = LazyLock::new(tokio::time::Instant::now);

/// Readings begin here, so that there is room for moments before the process started.
const ORIGIN: Duration = Duration::from_secs(100 * 86_400);

pub fn mono() -> Instant {
    Instant(ORIGIN + START.elapsed())
}

pub fn now() -> Now {
    Now {
        mono: mono(),
        unix_millis: jiff::Timestamp::now().as_millisecond(),
    }
}

/// Sleeps until `at`, or for ever if there is none.
pub async fn sleep_until(at: Option<Instant>) {
    match at {
        Some(at) => tokio::time::sleep(at.since(mono())).await,
        None => std::future::pending().await,
    }
}
