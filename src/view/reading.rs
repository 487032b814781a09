//! What the controller knows, as far as the objects that it writes tell it. The plugin judges from
//! this with the webhook's own code, and needs no right to create a pod.

use std::sync::Arc;
use std::time::Duration;

use super::usage::read_entry;
use crate::api::{GpuSite, GpuUsageStatus, SiteUsage, parse_quantity};
use crate::protocol::{
    Claim, Config, Contact, Gpus, Instant, Ledger, News, Now, Policy, Row, Snapshot, Table,
};

pub fn snapshot_of(
    ledger: Arc<Ledger>,
    usage: &GpuUsageStatus,
    config: Config,
    sites: &[GpuSite],
    now: Now,
) -> Snapshot {
    let member = ledger.row.key.member.clone();
    let (mut rows, mut contact) = (Vec::new(), Contact::default());
    for entry in &usage.sites {
        let Some(row) = stand_in(entry).filter(|row| row.key != ledger.row.key) else {
            continue;
        };
        let site = sites
            .iter()
            .find(|site| site.metadata.name.as_ref() == Some(&entry.name));
        let last_heard = site
            .and_then(|site| site.status.as_ref()?.last_heard.as_ref())
            .map(|time| {
                let silence = now
                    .second()
                    .saturating_sub(time.0.as_second())
                    .max(0)
                    .unsigned_abs();
                Instant(now.mono.0.saturating_sub(Duration::from_secs(silence)))
            });
        if !entry.retired && (!entry.silent || last_heard.is_some()) {
            contact
                .silent_since
                .insert(row.key.member.clone(), last_heard.filter(|_| entry.silent));
        }
        rows.push(Arc::new(row));
    }
    // Moves of share are already in each stand-in's figure, so the ledger's own must not be set against them.
    let mut own = Row {
        given: Default::default(),
        taken: Default::default(),
        ..ledger.row.clone()
    };
    (own.issued.up, own.issued.down) = (ledger.row.share(), Gpus::ZERO);
    rows.push(Arc::new(own.clone()));
    let mut table = Table::default();
    table.merge(&News {
        rows,
        charter: ledger.charter.clone(),
    });
    let ledger = Some(Arc::new(Ledger {
        row: own,
        ..Ledger::clone(&ledger)
    }));
    Snapshot {
        member,
        config,
        contact: Arc::new(contact),
        table,
        ledger,
    }
}

/// A row with the entry's share, use and queue.
fn stand_in(entry: &SiteUsage) -> Option<Row> {
    let mut row = read_entry(entry)?;
    row.issued.up = row.gauges.recalled_share.take()?;
    row.gauges.seq = 1;
    let min = parse_quantity(entry.min.as_deref().unwrap_or("0")).ok()?;
    row.gauges.policy = Some(Policy {
        min,
        ..Policy::default()
    });
    if let Some(queue) = &entry.queue {
        let since_millis = queue.since.0.as_millisecond();
        let claim = |gpus: &String| {
            Some(Claim {
                since_millis,
                gpus: parse_quantity(gpus).ok()?,
                queued: true,
            })
        };
        row.gauges.claims = queue.next.iter().filter_map(claim).collect();
    }
    Some(row)
}
