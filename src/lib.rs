//! One GPU quota across many Kubernetes clusters, with no hub.
//!
//! The binaries are the product. This library exists for them and their tests, and promises
//! nothing.

#![doc(hidden)]
#![forbid(unsafe_code)]

pub mod api;
pub mod bill;
pub mod cluster;
pub mod controller;
pub mod format;
pub mod plugin;
pub mod protocol;
pub mod replay;
pub mod sheets;
pub mod view;
pub mod webhook;
pub mod workload;

mod accountant;
mod agreement;
mod allowance;
mod archive;
mod catalog;
mod clock;
mod connect;
mod gossip;
mod health;
mod ledger;
mod metrics;
mod net;
mod pki;
mod reconciler;
mod registration;
mod seal;
mod source;
mod sync;
