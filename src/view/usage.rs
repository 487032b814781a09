//! A `GpuUsage`: written from a snapshot, and read back so that a dead site's bill outlives restarts.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{own_row, stranded_share};
use crate::api::{
    FoldedUsage, GpuUsageStatus, LocalUsage, MonthUsage, QueueUsage, SiteUsage, parse_quantity,
};
use crate::protocol::{
    Backlog, Bill, Epoch, GpuTime, Gpus, Hasher, Member, Month, News, PnCounter, QuotaName, Row,
    RowKey, Second, Snapshot,
};

pub fn usage(quota: &QuotaName, snapshot: &Snapshot) -> GpuUsageStatus {
    let mut months = BTreeMap::<Month, GpuTime>::new();
    for (month, time) in snapshot.table.rows().flat_map(|row| row.time.iter()) {
        *months.entry(*month).or_default() += time;
    }
    let months = months
        .iter()
        .skip(months.len().saturating_sub(Bill::MONTHS_KEPT));
    let here = |amount: fn(&Row) -> Gpus| {
        own_row(snapshot)
            .map(amount)
            .unwrap_or_default()
            .to_string()
    };
    let listed: Vec<_> = snapshot
        .config
        .sites
        .iter()
        .filter(|(_, listing)| !listing.retired)
        .map(|(site, _)| site)
        .collect();
    let in_contact = listed
        .iter()
        .filter(|site| ***site == snapshot.member.site || snapshot.contact.reaches_site(site));
    let seconds = snapshot.table.time().units();
    GpuUsageStatus {
        limit: snapshot
            .table
            .charter()
            .map(|charter| charter.limit.to_string()),
        in_use: snapshot.in_use().to_string(),
        stranded: stranded_share(snapshot).to_string(),
        overdraft: snapshot
            .current()
            .map(Row::overdraft)
            .sum::<Gpus>()
            .to_string(),
        queued: snapshot
            .current()
            .map(|row| i64::from(row.gauges.backlog.pods))
            .sum(),
        gpu_seconds: seconds,
        gpu_hours: format!("{:.2}", seconds as f64 / 3600.0),
        sites_in_contact: format!("{}/{}", in_contact.count(), listed.len()),
        here: LocalUsage {
            name: snapshot.member.site.to_string(),
            in_use: here(Row::in_use),
            share: here(Row::share),
            free: here(Row::free),
        },
        months: months
            .map(|(month, time)| MonthUsage {
                month: month.to_string(),
                gpu_seconds: time.units(),
            })
            .collect(),
        sites: snapshot
            .table
            .rows()
            .map(|row| entry(quota, row, snapshot))
            .collect(),
    }
}

/// The rows that `status` vouches for.
pub fn recall(quota: &QuotaName, status: &GpuUsageStatus) -> News {
    let rows = status
        .sites
        .iter()
        .filter_map(|entry| read_entry(entry).filter(|row| checksum(quota, row) == entry.checksum));
    News {
        rows: rows.map(Arc::new).collect(),
        charter: None,
    }
}

fn entry(quota: &QuotaName, row: &Row, snapshot: &Snapshot) -> SiteUsage {
    let retired = snapshot.is_retired(&row.key);
    let shown = |gpus: Gpus| (gpus.is_positive() && !retired).then(|| gpus.to_string());
    SiteUsage {
        name: row.key.site().to_string(),
        cluster_id: row.key.member.cluster.to_string(),
        epoch: row.key.epoch.0.cast_signed(),
        retired,
        silent: !retired && !snapshot.reaches(&row.key.member),
        started: row.pods.up.to_string(),
        ended: row.pods.down.to_string(),
        in_use: row.in_use().to_string(),
        reserved: row.gauges.reserved.to_string(),
        running: shown(row.gauges.running),
        min: shown(row.gauges.policy.unwrap_or_default().min),
        queue: queue(row).filter(|_| !retired),
        share: shown_share(row, retired).to_string(),
        overdraft: if retired { Gpus::ZERO } else { row.overdraft() }.to_string(),
        gpu_seconds: row.time.total().units(),
        milli_gpu_seconds: row
            .time
            .iter()
            .map(|(month, time)| (month.to_string(), time.milli()))
            .collect(),
        earlier: (row.time.folded()).map(|(month, time)| FoldedUsage {
            through: month.to_string(),
            milli_gpu_seconds: time.milli(),
        }),
        as_of: time(row.gauges.as_of),
        checksum: checksum(quota, row),
    }
}

fn queue(row: &Row) -> Option<QueueUsage> {
    let Backlog {
        pods,
        gpus,
        since_millis,
    } = row.gauges.backlog;
    let next = row
        .gauges
        .claims
        .iter()
        .filter(|claim| claim.queued)
        .map(|claim| claim.gpus.to_string())
        .collect();
    (pods > 0).then(|| QueueUsage {
        pods: pods.into(),
        gpus: gpus.to_string(),
        since: time(since_millis / 1000),
        next,
    })
}

fn time(second: Second) -> Time {
    Time(Timestamp::from_second(second).unwrap_or_default())
}

/// A retired row's share is void, or has been minted again elsewhere.
fn shown_share(row: &Row, retired: bool) -> Gpus {
    if retired {
        Gpus::ZERO
    } else {
        row.share().max(Gpus::ZERO)
    }
}

pub(super) fn read_entry(entry: &SiteUsage) -> Option<Row> {
    let member = Member {
        site: entry.name.as_str().into(),
        cluster: entry.cluster_id.as_str().into(),
    };
    let mut row = Row::new(RowKey {
        member,
        epoch: Epoch(entry.epoch.cast_unsigned()),
    });
    row.pods = PnCounter {
        up: parse_quantity(&entry.started).ok()?,
        down: parse_quantity(&entry.ended).ok()?,
    };
    if let Some(FoldedUsage {
        through,
        milli_gpu_seconds,
    }) = &entry.earlier
    {
        row.time = Bill::folded_at(Some((
            through.parse().ok()?,
            GpuTime::from_milli(*milli_gpu_seconds),
        )));
    }
    for (month, milli) in &entry.milli_gpu_seconds {
        row.time
            .raise(month.parse().ok()?, GpuTime::from_milli(*milli));
    }
    row.gauges.as_of = entry.as_of.0.as_second();
    row.gauges.reserved = parse_quantity(&entry.reserved).ok()?;
    row.gauges.running = parse_quantity(entry.running.as_deref().unwrap_or("0")).ok()?;
    row.gauges.recalled_share = Some(parse_quantity(&entry.share).ok()?);
    Some(row)
}

/// Covers what would spread to other sites for good: the key and the counters.
fn checksum(quota: &QuotaName, row: &Row) -> String {
    let mut hash = Hasher::default();
    hash.text(quota.as_str())
        .key(&row.key)
        .gpus(row.pods.up)
        .gpus(row.pods.down);
    for (month, time) in row
        .time
        .iter()
        .map(|(month, time)| (*month, time))
        .chain(row.time.folded())
    {
        hash.signed(month.ordinal()).signed(time.milli());
    }
    format!("{:08x}", hash.finish().0 as u32)
}
