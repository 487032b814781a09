//! The validating webhook.

mod admit;
pub mod review;
mod server;

pub(crate) use admit::Admitter;
pub(crate) use server::{MAX_CONNECTIONS, serve};
