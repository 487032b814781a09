//! The protocol, with no I/O, no clock and no Kubernetes: `docs/design.md` in code.
//!
//! [`Machine`] is one replica's part in one quota. [`Relay`] is its part in the gossip. The
//! controller and the simulator drive these same two.

mod base;
pub mod bounds;
mod config;
mod counting;
mod gossip;
mod home;
mod machine;
mod queue;
mod records;
mod share;
mod snapshot;

pub use base::counter::{GrowOnly, PnCounter};
pub use base::digest::{Digest, Hasher};
pub use base::gpus::{GpuTime, Gpus};
pub use base::names::{
    ClusterId, Epoch, Member, PodName, PodUid, QuotaName, ReplicaId, RowKey, SiteName, Ticket,
};
pub use base::time::{Instant, Month, Now, Second};
pub use config::{Config, Listing, Policy, Quota, Settings};
pub use counting::meter::{Census, Handover, Life, Pod};
pub use gossip::contact::{Beat, Contact, LinkId, PULSE_INTERVAL, SILENCE};
pub use gossip::message::{Dialect, Message, Receipt};
pub use gossip::note::BillNote;
pub use gossip::relay::{Overflow, Relay};
pub use home::charter::{Charter, CharterId, Enrolment, Roster};
pub use home::duties::{Awaited, Recount};
pub use machine::{Effect, Event, Found, Machine, Refusal, Request, Verdict};
pub use queue::line::{Backlog, Entrant, Line, Party, Turn};
pub use records::bill::Bill;
pub use records::ledger::{ConfigStamp, Fence, Ledger, Reservation};
pub use records::row::{Claim, Echo, Gauges, RecentUse, Row, Urgency, Want};
pub use records::table::{News, Table};
pub use snapshot::Snapshot;
