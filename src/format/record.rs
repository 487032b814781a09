//! Rows and charters as both formats write them. Amounts are thousandths.
//!
//! A later release may add top-level fields to a row or a charter: a relay keeps them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Malformed;
use crate::protocol::{self as p, bounds};

/// The most that the unknown fields of one record may take.
const UNKNOWN_BYTES: usize = 16 * 1024;

/// Whether `text` could name a `GpuSite` or a `GpuQuota`.
pub fn is_name(text: &str) -> bool {
    let label = |label: &str| {
        let plain = label
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    text.len() <= 63 && text.split('.').all(label)
}

pub fn is_cluster_id(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// `site/cluster/epoch`
type Key = String;

pub type Moves = BTreeMap<Key, i64>;

#[derive(Serialize, Deserialize, Default)]
#[serde(rename_all = "camelCase", default)]
pub struct Row {
    key: Key,
    seq: u64,
    #[serde(skip_serializing_if = "is_default")]
    started: i64,
    #[serde(skip_serializing_if = "is_default")]
    ended: i64,
    #[serde(skip_serializing_if = "is_default")]
    minted: i64,
    #[serde(skip_serializing_if = "is_default")]
    burned: i64,
    #[serde(skip_serializing_if = "is_default")]
    given: Moves,
    #[serde(skip_serializing_if = "is_default")]
    taken: Moves,
    #[serde(skip_serializing_if = "is_default")]
    gpu_seconds: BTreeMap<String, i64>,
    /// The last month that is not in `gpu_seconds`, and the sum up to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    folded: Option<(String, i64)>,
    as_of: i64,
    #[serde(skip_serializing_if = "is_default")]
    reserved: i64,
    #[serde(skip_serializing_if = "is_default")]
    running: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    policy: Option<Policy>,
    #[serde(skip_serializing_if = "is_default")]
    recent: (i64, i64),
    #[serde(skip_serializing_if = "is_default")]
    claims: Claims,
    /// Pods, their GPUs, and since when in milliseconds.
    #[serde(skip_serializing_if = "is_default")]
    backlog: (u32, i64, i64),
    #[serde(skip_serializing_if = "Option::is_none")]
    want: Option<Want>,
    #[serde(skip_serializing_if = "Option::is_none")]
    echo: Option<Echo>,
    #[serde(skip_serializing_if = "is_default")]
    waited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    recalled_share: Option<i64>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

pub type Claims = Vec<Claim>;

/// Since when in milliseconds, how much, and whether it waits in a queue.
#[derive(Serialize, Deserialize, PartialEq)]
pub struct Claim(
    i64,
    i64,
    #[serde(default, skip_serializing_if = "is_default")] bool,
);

#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
struct Policy {
    #[serde(skip_serializing_if = "is_default")]
    min: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resting: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct Want {
    urgency: Urgency,
    reach: i64,
    asks: Moves,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Urgency {
    Debt,
    Min,
    Pods,
    Rest,
}

#[derive(Serialize, Deserialize)]
struct Echo {
    term: u64,
    holder: Key,
    version: u64,
    roster: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Charter {
    term: u64,
    holder: Key,
    version: u64,
    home: String,
    limit: i64,
    circulation: i64,
    counted: bool,
    mixed: bool,
    enrolled: Vec<Key>,
    #[serde(default, skip_serializing_if = "is_default")]
    closed: Vec<Key>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Row {
    pub fn of(row: &p::Row) -> Self {
        let gauges = &row.gauges;
        Self {
            key: row.key.to_string(),
            seq: gauges.seq,
            started: row.pods.up.milli(),
            ended: row.pods.down.milli(),
            minted: row.issued.up.milli(),
            burned: row.issued.down.milli(),
            given: write_moves(row.given.iter()),
            taken: write_moves(row.taken.iter()),
            gpu_seconds: row
                .time
                .iter()
                .map(|(month, time)| (month.to_string(), time.milli()))
                .collect(),
            folded: row
                .time
                .folded()
                .map(|(month, time)| (month.to_string(), time.milli())),
            as_of: gauges.as_of,
            reserved: gauges.reserved.milli(),
            running: gauges.running.milli(),
            policy: gauges.policy.map(|policy| Policy {
                min: policy.min.milli(),
                max: policy.max.map(p::Gpus::milli),
                resting: policy.resting.map(p::Gpus::milli),
            }),
            recent: (gauges.recent.score.milli(), gauges.recent.at),
            claims: write_claims(&gauges.claims),
            backlog: (
                gauges.backlog.pods,
                gauges.backlog.gpus.milli(),
                gauges.backlog.since_millis,
            ),
            want: gauges.want.as_ref().map(Want::of),
            echo: gauges
                .echo
                .as_ref()
                .map(|p::Echo { charter, roster }| Echo {
                    term: charter.term,
                    holder: charter.holder.to_string(),
                    version: charter.version,
                    roster: roster.0,
                }),
            waited: gauges.waited,
            recalled_share: gauges.recalled_share.map(p::Gpus::milli),
            unknown: write_unknown(gauges.unknown.as_deref()),
        }
    }

    pub fn read(self) -> Result<p::Row, Malformed> {
        at_most("months", bounds::MONTHS, self.gpu_seconds.len())?;
        let month = |(month, time): (&String, &i64)| -> Result<(p::Month, p::GpuTime), Malformed> {
            let month = month
                .parse::<p::Month>()
                .map_err(|_| Malformed::Invalid("month"))?;
            Ok((month, p::GpuTime::from_milli(amount(*time)?.milli())))
        };
        let mut time = p::Bill::folded_at(
            self.folded
                .as_ref()
                .map(|(last, sum)| month((last, sum)))
                .transpose()?,
        );
        time.extend(
            self.gpu_seconds
                .iter()
                .map(month)
                .collect::<Result<Vec<_>, _>>()?,
        );
        let optional = |milli: Option<i64>| milli.map(amount).transpose();
        let policy = |policy: Policy| -> Result<p::Policy, Malformed> {
            Ok(p::Policy {
                min: amount(policy.min)?,
                max: optional(policy.max)?,
                resting: optional(policy.resting)?,
            })
        };
        let echo = |echo: Echo| -> Result<p::Echo, Malformed> {
            let charter = p::CharterId {
                term: echo.term,
                holder: key(&echo.holder)?,
                version: echo.version,
            };
            Ok(p::Echo {
                charter,
                roster: p::Digest(echo.roster),
            })
        };
        Ok(p::Row {
            key: key(&self.key)?,
            pods: p::PnCounter {
                up: amount(self.started)?,
                down: amount(self.ended)?,
            },
            issued: p::PnCounter {
                up: amount(self.minted)?,
                down: amount(self.burned)?,
            },
            given: read_moves(&self.given)?,
            taken: read_moves(&self.taken)?,
            time,
            gauges: p::Gauges {
                seq: self.seq,
                as_of: self.as_of,
                reserved: amount(self.reserved)?,
                running: amount(self.running)?,
                policy: self.policy.map(policy).transpose()?,
                recent: p::RecentUse {
                    score: amount(self.recent.0)?,
                    at: self.recent.1,
                },
                claims: read_claims(&self.claims)?,
                backlog: p::Backlog {
                    pods: self.backlog.0,
                    gpus: amount(self.backlog.1)?,
                    since_millis: self.backlog.2,
                },
                want: self.want.map(Want::read).transpose()?,
                echo: self.echo.map(echo).transpose()?,
                waited: self.waited,
                recalled_share: self.recalled_share.map(p::Gpus::from_milli),
                unknown: read_unknown(self.unknown)?,
            },
        })
    }
}

impl Want {
    fn of(want: &p::Want) -> Self {
        let urgency = match want.urgency {
            p::Urgency::Debt => Urgency::Debt,
            p::Urgency::Min => Urgency::Min,
            p::Urgency::Pods => Urgency::Pods,
            p::Urgency::Rest => Urgency::Rest,
        };
        Self {
            urgency,
            reach: want.reach.milli(),
            asks: write_moves(want.asks.iter().map(|(key, gpus)| (key, *gpus))),
        }
    }

    fn read(self) -> Result<p::Want, Malformed> {
        let urgency = match self.urgency {
            Urgency::Debt => p::Urgency::Debt,
            Urgency::Min => p::Urgency::Min,
            Urgency::Pods => p::Urgency::Pods,
            Urgency::Rest => p::Urgency::Rest,
        };
        Ok(p::Want {
            urgency,
            reach: amount(self.reach)?,
            asks: read_moves(&self.asks)?,
        })
    }
}

impl Charter {
    pub fn of(charter: &p::Charter) -> Self {
        let keys = |closed: bool| {
            let entries = charter
                .roster
                .entries()
                .iter()
                .filter(|(_, entry)| entry.closed == closed);
            entries
                .map(|(member, entry)| format!("{member}/{}", entry.epoch.0))
                .collect()
        };
        Self {
            term: charter.id.term,
            holder: charter.id.holder.to_string(),
            version: charter.id.version,
            home: charter.home.to_string(),
            limit: charter.limit.milli(),
            circulation: charter.circulation.milli(),
            counted: charter.counted,
            mixed: charter.roster.mixed(),
            enrolled: keys(false),
            closed: keys(true),
            unknown: write_unknown(charter.unknown.as_deref()),
        }
    }

    pub fn read(self) -> Result<p::Charter, Malformed> {
        at_most(
            "roster entries",
            bounds::ROWS,
            self.enrolled.len() + self.closed.len(),
        )?;
        let entries = self
            .enrolled
            .iter()
            .map(|text| (text, false))
            .chain(self.closed.iter().map(|text| (text, true)));
        let entries = entries.map(|(text, closed)| {
            key(text).map(|key| {
                (
                    key.member,
                    p::Enrolment {
                        epoch: key.epoch,
                        closed,
                    },
                )
            })
        });
        Ok(p::Charter {
            id: p::CharterId {
                term: self.term,
                holder: key(&self.holder)?,
                version: self.version,
            },
            home: name(&self.home)?,
            limit: amount(self.limit)?,
            circulation: amount(self.circulation)?,
            counted: self.counted,
            roster: p::Roster::new(entries.collect::<Result<_, _>>()?, self.mixed),
            unknown: read_unknown(self.unknown)?,
        })
    }
}

pub fn name<'a, N: From<&'a str>>(text: &'a str) -> Result<N, Malformed> {
    is_name(text)
        .then(|| text.into())
        .ok_or(Malformed::Invalid("name"))
}

/// `site/cluster`
pub fn member(text: &str) -> Result<p::Member, Malformed> {
    let (site, cluster) = text
        .split_once('/')
        .filter(|(_, id)| is_cluster_id(id))
        .ok_or(Malformed::Invalid("cluster ID"))?;
    Ok(p::Member {
        site: name(site)?,
        cluster: cluster.into(),
    })
}

pub fn amount(milli: i64) -> Result<p::Gpus, Malformed> {
    (milli >= 0)
        .then_some(p::Gpus::from_milli(milli))
        .ok_or(Malformed::Invalid("negative amount"))
}

pub fn at_most(what: &'static str, most: usize, count: usize) -> Result<(), Malformed> {
    if count <= most {
        Ok(())
    } else {
        Err(Malformed::TooMany(what, most))
    }
}

pub fn write_claims(claims: &[p::Claim]) -> Claims {
    claims
        .iter()
        .map(|claim| Claim(claim.since_millis, claim.gpus.milli(), claim.queued))
        .collect()
}

pub fn read_claims(claims: &Claims) -> Result<Vec<p::Claim>, Malformed> {
    at_most("claims", bounds::CLAIMS, claims.len())?;
    claims
        .iter()
        .map(|&Claim(since_millis, gpus, queued)| {
            Ok(p::Claim {
                since_millis,
                gpus: amount(gpus)?,
                queued,
            })
        })
        .collect()
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn key(text: &str) -> Result<p::RowKey, Malformed> {
    let (rest, epoch) = text.rsplit_once('/').ok_or(Malformed::Invalid("row key"))?;
    let epoch = epoch
        .parse()
        .ok()
        .filter(|epoch| *epoch < p::Epoch::END)
        .ok_or(Malformed::Invalid("epoch"))?;
    Ok(p::RowKey {
        member: member(rest)?,
        epoch: p::Epoch(epoch),
    })
}

pub fn write_moves<'a>(moves: impl Iterator<Item = (&'a p::RowKey, p::Gpus)>) -> Moves {
    moves
        .map(|(key, gpus)| (key.to_string(), gpus.milli()))
        .collect()
}

pub fn read_moves<M: FromIterator<(p::RowKey, p::Gpus)>>(moves: &Moves) -> Result<M, Malformed> {
    at_most("rows", bounds::ROWS, moves.len())?;
    moves
        .iter()
        .map(|(text, milli)| Ok((key(text)?, amount(*milli)?)))
        .collect()
}

fn write_unknown(fields: Option<&str>) -> Map<String, Value> {
    fields
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

fn read_unknown(mut fields: Map<String, Value>) -> Result<Option<Arc<str>>, Malformed> {
    if fields.is_empty() {
        return Ok(None);
    }
    fields.sort_keys();
    let text = Value::Object(fields).to_string();
    at_most("bytes of unknown fields", UNKNOWN_BYTES, text.len())?;
    Ok(Some(text.into()))
}
