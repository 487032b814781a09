//! The validating webhook.

mod admit;
mod namespaces;
pub mod review;
mod server;

pub(crate) use admit::Admitter;
pub(crate) use namespaces::Namespaces;
pub(crate) use server::{MAX_CONNECTIONS, serve};
