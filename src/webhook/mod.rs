//! The webhooks: one that admits pods and claims, and one that puts pods behind our gate.

mod admit;
mod claims;
mod namespaces;
mod pods;
mod quotas;
pub mod review;
mod server;

pub(crate) use admit::Admitter;
pub(crate) use server::{CONNECTIONS, serve};
