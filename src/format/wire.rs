//! What peers say to each other: one JSON object in each frame, a [`Hello`] first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Malformed;
use super::record::{self, at_most};
use crate::protocol::{Beat, Digest, Member, Message, News, bounds};

/// The newest and the oldest version of the wire format that this release speaks.
pub const VERSION: u32 = 1;
pub const OLDEST_VERSION: u32 = 1;

pub const MAX_FRAME: usize = 2 * 1024 * 1024;

/// The first frame in each direction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub member: Member,
    pub version: u32,
    pub oldest_version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Greeting {
    member: String,
    version: u32,
    oldest_version: u32,
}

/// Has one field set. A frame with none is of a later release, and is skipped.
#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
struct Frame {
    /// For each `site/cluster`, its beat's count and age in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pulse: Option<BTreeMap<String, (u64, u32)>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<BTreeMap<String, u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    inventory: Option<Inventory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    update: Option<Update>,
}

#[derive(Serialize, Deserialize)]
struct Inventory {
    quota: String,
    digests: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct Update {
    quota: String,
    rows: Vec<record::Row>,
    #[serde(skip_serializing_if = "Option::is_none")]
    charter: Option<record::Charter>,
}

impl Hello {
    pub fn new(member: Member) -> Self {
        Self { member, version: VERSION, oldest_version: OLDEST_VERSION }
    }

    /// Whether some version is spoken by both sides.
    pub fn is_compatible(&self) -> bool {
        self.oldest_version <= VERSION && OLDEST_VERSION <= self.version
    }

    pub fn encode(&self) -> Vec<u8> {
        to_json(&Greeting {
            member: self.member.to_string(),
            version: self.version,
            oldest_version: self.oldest_version,
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let Greeting { member, version, oldest_version } = serde_json::from_slice(bytes)?;
        Ok(Self { member: record::member(&member)?, version, oldest_version })
    }
}

pub fn encode(message: &Message) -> Vec<u8> {
    let mut frame = Frame::default();
    match message {
        Message::Pulse(beats) => {
            let age = |beat: &Beat| u32::try_from(beat.age.as_millis()).unwrap_or(u32::MAX);
            frame.pulse = Some(beats.iter().map(|beat| (beat.member.to_string(), (beat.count, age(beat)))).collect());
        }
        Message::Summary(quotas) => {
            frame.summary = Some(quotas.iter().map(|(quota, digest)| (quota.to_string(), digest.0)).collect());
        }
        Message::Inventory(quota, digests) => {
            let digests = digests.iter().map(|digest| digest.0).collect();
            frame.inventory = Some(Inventory { quota: quota.to_string(), digests });
        }
        Message::Update(quota, news) => {
            let rows = news.rows.iter().map(|row| record::Row::of(row)).collect();
            let charter = news.charter.as_ref().map(record::Charter::of);
            frame.update = Some(Update { quota: quota.to_string(), rows, charter });
        }
    }
    to_json(&frame)
}

pub fn decode(bytes: &[u8]) -> Result<Option<Message>, Malformed> {
    let frame: Frame = serde_json::from_slice(bytes)?;
    // Each side's own rows and quotas come on top of what it accepts from others.
    let (most_rows, most_quotas) = (2 * bounds::ROWS, 2 * bounds::QUOTAS);
    Ok(Some(if let Some(beats) = frame.pulse {
        at_most("beats", most_rows, beats.len())?;
        let beats = beats.iter().map(|(member, (count, age))| {
            Ok(Beat { member: record::member(member)?, count: *count, age: Duration::from_millis((*age).into()) })
        });
        Message::Pulse(beats.collect::<Result<_, Malformed>>()?)
    } else if let Some(quotas) = frame.summary {
        at_most("quotas", most_quotas, quotas.len())?;
        let quotas = quotas.iter().map(|(quota, digest)| Ok((record::name(quota)?, Digest(*digest))));
        Message::Summary(quotas.collect::<Result<_, Malformed>>()?)
    } else if let Some(Inventory { quota, digests }) = frame.inventory {
        at_most("digests", most_rows, digests.len())?;
        Message::Inventory(record::name(&quota)?, digests.into_iter().map(Digest).collect())
    } else if let Some(Update { quota, rows, charter }) = frame.update {
        at_most("rows", bounds::ROWS, rows.len())?;
        let rows = rows.into_iter().map(|row| row.read().map(Arc::new)).collect::<Result<_, _>>()?;
        Message::Update(record::name(&quota)?, News { rows, charter: charter.map(record::Charter::read).transpose()? })
    } else {
        return Ok(None);
    }))
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    // Only a map with keys that are not strings could fail, and there is none.
    serde_json::to_vec(value).unwrap_or_default()
}
