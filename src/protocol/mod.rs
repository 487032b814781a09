//! The protocol, with no I/O, no clock and no Kubernetes: `docs/design.md` in code.
//!
//! [`Machine`] is one replica's part in one quota. [`Relay`] is its part in the gossip. The
//! controller and the simulator drive these same two.

mod bill;
pub mod bounds;
mod charter;
mod config;
mod contact;
mod contest;
mod counter;
mod digest;
mod epoch;
mod gpus;
mod home;
mod ledger;
mod lending;
mod line;
mod machine;
mod meter;
mod names;
mod pool;
mod relay;
mod resting;
mod row;
mod snapshot;
mod table;
mod time;
mod trickle;

pub use bill::Bill;
pub use charter::{Charter, CharterId, Enrolment, Roster};
pub use config::{Config, Listing, Policy, Quota, Settings};
pub use contact::{Beat, Contact, LinkId, PULSE_INTERVAL, SILENCE};
pub use counter::{GrowOnly, PnCounter};
pub use digest::{Digest, Hasher};
pub use gpus::{GpuTime, Gpus};
pub use home::{Awaited, Recount};
pub use ledger::{ConfigStamp, Fence, Ledger, Reservation};
pub use line::{Backlog, Entrant, Line, Party, Turn};
pub use machine::{Effect, Event, Found, Machine, Refusal, Request, Verdict};
pub use meter::{Census, Handover, Life, Pod};
pub use names::{
    ClusterId, Epoch, Member, PodName, PodUid, QuotaName, ReplicaId, RowKey, SiteName, Ticket,
};
pub use relay::{Message, Overflow, Relay};
pub use row::{Claim, Echo, Gauges, RecentUse, Row, Urgency, Want};
pub use snapshot::Snapshot;
pub use table::{News, Table};
pub use time::{Instant, Month, Now, Second};
