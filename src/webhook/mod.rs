//! The webhooks: one that admits pods and claims, and one that puts pods behind our gate.

mod admit;
mod bodies;
mod charges;
mod claims;
mod namespaces;
mod pods;
mod quotas;
pub mod review;
mod server;
mod shared_read;
mod steering;
mod verdicts;

pub(crate) use admit::Admitter;
pub(crate) use server::{CONNECTIONS, serve};
pub(crate) use steering::Steering;
