//! Picks the accountant. It only has to be right most of the time: the ledgers fence a wrong one.

use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{CallError, Progress, call};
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

/// What the Lease has shown, beyond who holds it.
#[derive(Clone, Debug, Default)]
pub struct LeaseNews {
    /// Of the other replica that holds it, or of the accountant before this one.
    pub progress: Progress,
    /// Why this replica's last call for it failed.
    pub problem: Option<String>,
    /// By how many seconds the API server's clock differed from ours when we last wrote it.
    pub clock_error: Option<u64>,
}

pub struct Election {
    news: watch::Sender<LeaseNews>,
    /// What to say in the Lease while this replica holds it.
    progress: watch::Receiver<Progress>,
    api: Api<Lease>,
    identity: String,
    address: Option<SocketAddr>,
    /// The Lease's version, and since when it has had it. Clocks of other machines are not trusted.
    unchanged: (Option<String>, Instant),
}

impl Election {
    /// A restart under the same `identity` gets the Lease back without waiting for it to run out.
    pub fn new(
        api: Api<Lease>,
        identity: String,
        address: Option<SocketAddr>,
        news: watch::Sender<LeaseNews>,
        progress: watch::Receiver<Progress>,
    ) -> Self {
        Self {
            news,
            progress,
            api,
            identity,
            address,
            unchanged: (None, clock::mono()),
        }
    }

    /// Runs until `resign`, and then gives the Lease up.
    pub async fn run(mut self, state: watch::Sender<Leadership>, resign: CancellationToken) {
        let mut held_until = Instant::default();
        while !resign.is_cancelled() {
            let began = clock::mono();
            let was = state.borrow().clone();
            let outcome = self.contend(was.leading).await;
            self.news
                .send_modify(|news| news.problem = outcome.as_ref().err().map(ToString::to_string));
            let leadership = match outcome {
                Ok(leadership) => {
                    held_until = began + DURATION;
                    leadership
                }
                Err(error) => {
                    if !error.has_code(409) {
                        tracing::warn!(%error, "cannot read or renew the Lease");
                    }
                    let stranded =
                        !matches!(&error, CallError::Refused(status) if status.code < 500);
                    Leadership {
                        leading: was.leading && clock::mono() < held_until,
                        stranded,
                        ..was.clone()
                    }
                }
            };
            if leadership.leading != was.leading {
                tracing::info!(
                    accountant = leadership.leading,
                    "this replica's role has changed"
                );
            }
            let pause = if leadership.leading {
                RENEW_INTERVAL
            } else {
                POLL_INTERVAL
            };
            sync::set(&state, leadership);
            resign.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
        let was_leading = state.borrow().leading;
        state.send_modify(|state| state.leading = false);
        if was_leading && let Err(error) = self.release().await {
            tracing::warn!(%error, "cannot release the Lease; it will run out");
        }
    }

    async fn contend(&mut self, was_leading: bool) -> Result<Leadership, CallError> {
        let mut lease = call(self.api.get_opt(LEASE)).await?.unwrap_or_default();
        if lease.resource_version() != self.unchanged.0 {
            self.unchanged = (lease.resource_version(), clock::mono());
        }
        // A new accountant has counted nothing yet, so it passes on what the one before it said.
        let progress = if was_leading {
            self.progress.borrow().clone()
        } else {
            Progress::read(&lease)
        };
        if !was_leading {
            self.news
                .send_modify(|news| news.progress = progress.clone());
        }
        let spec = lease.spec.get_or_insert_default();
        let ours = spec.holder_identity.as_ref() == Some(&self.identity);
        if !ours
            && spec.holder_identity.is_some()
            && clock::mono().since(self.unchanged.1) < DURATION
        {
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
            Some(address) => lease
                .annotations_mut()
                .insert(ADDRESS.to_owned(), address.to_string()),
            None => lease.annotations_mut().remove(ADDRESS),
        };
        progress.write(&mut lease);
        let written = match lease.metadata.name.replace(LEASE.to_owned()) {
            Some(_) => call(self.api.replace(LEASE, &PostParams::default(), &lease)).await?,
            None => call(self.api.create(&PostParams::default(), &lease)).await?,
        };
        // The API server dates each write by its own clock.
        let dated = written
            .managed_fields()
            .iter()
            .filter_map(|entry| Some(entry.time.as_ref()?.0.as_second()))
            .max();
        self.news.send_modify(|news| {
            news.clock_error = dated.map(|at| at.abs_diff(clock::now().second()))
        });
        Ok(Leadership {
            leading: true,
            leader: None,
            stranded: false,
        })
    }

    async fn release(&self) -> Result<(), CallError> {
        let mut lease = call(self.api.get(LEASE)).await?;
        if lease
            .spec
            .get_or_insert_default()
            .holder_identity
            .take_if(|holder| *holder == self.identity)
            .is_some()
        {
            call(self.api.replace(LEASE, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }
}
