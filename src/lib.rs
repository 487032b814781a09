//! One GPU quota across many Kubernetes clusters, with no hub.
//!
//! The binary is the product. This library exists for its tests, and promises nothing.

#![doc(hidden)]
#![forbid(unsafe_code)]

pub mod api;
pub mod controller;
pub mod format;
pub mod protocol;
pub mod view;
pub mod webhook;
pub mod workload;

mod accountant;
mod catalog;
mod clock;
mod cluster;
mod gossip;
mod ledger;
mod metrics;
mod net;
mod pki;
mod reconciler;
mod sync;
