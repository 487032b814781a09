//! Picks the accountant. It only has to be right most of the time: the ledgers fence a wrong one.

use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{CallError, call};
use crate::protocol::Instant;
use crate::{clock, sync};

pub const LEASE: &str = "gpupact-accountant";
/// Where the holder takes peer connections. Its siblings dial it there.
const ADDRESS: &str = "gpupact.internal/peer-address";
const DURATION: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub leading: bool,
    /// The holder's peer address, if it is another replica.
    pub leader: Option<String>,
    /// The API server did not serve the last call.
    pub stranded: bool,
}

pub struct Election {
    api: Api<Lease>,
    identity: String,
    address: Option<SocketAddr>,
    /// The Lease's version, and since when it has had it. Clocks of other machines are not trusted.
    unchanged: (Option<String>, Instant),
}

impl Election {
    /// A restart under the same `identity` gets the Lease back without waiting for it to run out.
    pub fn new(client: Client, namespace: &str, identity: String, address: Option<SocketAddr>) -> Self {
        Self { api: Api::namespaced(client, namespace), identity, address, unchanged: (None, clock::mono()) }
    }

    /// Runs until `resign`, and then gives the Lease up.
    pub async fn run(mut self, state: watch::Sender<Leadership>, resign: CancellationToken) {
        let mut held_until = Instant::default();
        while !resign.is_cancelled() {
            let began = clock::mono();
            let outcome = self.contend().await;
            let was = state.borrow().clone();
            let leadership = match outcome {
                Ok(leadership) => {
                    held_until = began + DURATION;
                    leadership
                }
                Err(error) => {
                    if !error.has_code(409) {
                        tracing::warn!(%error, "cannot read or renew the Lease");
                    }
                    let stranded = !matches!(&error, CallError::Refused(status) if status.code < 500);
                    Leadership { leading: was.leading && clock::mono() < held_until, stranded, ..was.clone() }
                }
            };
            if leadership.leading != was.leading {
                tracing::info!(accountant = leadership.leading, "this replica's role has changed");
            }
            let pause = if leadership.leading { RENEW_INTERVAL } else { POLL_INTERVAL };
            sync::set(&state, leadership);
            resign.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
        let was_leading = state.borrow().leading;
        state.send_modify(|state| state.leading = false);
        if was_leading && let Err(error) = self.release().await {
            tracing::warn!(%error, "cannot release the Lease; it will run out");
        }
    }

    async fn contend(&mut self) -> Result<Leadership, CallError> {
        let mut lease = call(self.api.get_opt(LEASE)).await?.unwrap_or_default();
        if lease.resource_version() != self.unchanged.0 {
            self.unchanged = (lease.resource_version(), clock::mono());
        }
        let spec = lease.spec.get_or_insert_default();
        let ours = spec.holder_identity.as_ref() == Some(&self.identity);
        if !ours && spec.holder_identity.is_some() && clock::mono().since(self.unchanged.1) < DURATION {
            return Ok(Leadership {
                leading: false,
                leader: lease.annotations().get(ADDRESS).cloned(),
                stranded: false,
            });
        }
        spec.renew_time = Some(MicroTime(jiff::Timestamp::now()));
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        if !ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&spec.renew_time);
        }
        match self.address {
            Some(address) => lease.annotations_mut().insert(ADDRESS.to_owned(), address.to_string()),
            None => lease.annotations_mut().remove(ADDRESS),
        };
        if lease.metadata.name.replace(LEASE.to_owned()).is_some() {
            call(self.api.replace(LEASE, &PostParams::default(), &lease)).await?;
        } else {
            call(self.api.create(&PostParams::default(), &lease)).await?;
        }
        Ok(Leadership { leading: true, leader: None, stranded: false })
    }

    async fn release(&self) -> Result<(), CallError> {
        let mut lease = call(self.api.get(LEASE)).await?;
        if lease.spec.get_or_insert_default().holder_identity.take_if(|holder| *holder == self.identity).is_some() {
            call(self.api.replace(LEASE, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }
}
