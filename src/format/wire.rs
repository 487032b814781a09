//! What peers say to each other: one JSON object in each frame, a [`Hello`] first. A long frame is
//! deflated, and a heartbeat of the same sites as the one before leaves their names out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Malformed;
use super::deflate::{deflate, inflate};
use super::record::{self, at_most};
use crate::protocol::{Beat, Digest, Member, Message, News, bounds};

/// The newest and the oldest version of the wire format that this release speaks.
pub const VERSION: u32 = 1;
pub const OLDEST_VERSION: u32 = 1;

pub const MAX_FRAME: usize = 2 * 1024 * 1024;

/// Marks a deflated frame. No JSON begins with it.
const DEFLATED: u8 = 1;
/// A shorter frame is not worth deflating.
const SHORT_FRAME: usize = 768;
/// Names are sent again after this many heartbeats, so that a dropped frame does no lasting harm.
const NAMELESS_PULSES: u32 = 120;
/// The unit of an age in a heartbeat without names.
const AGE_UNIT: Duration = Duration::from_millis(100);

/// One direction of one link. It remembers the last heartbeat, so frames must pass in order.
#[derive(Default)]
pub struct Codec {
    /// Each site's count, in the order of site, then cluster.
    counts: Vec<(Member, u64)>,
    nameless: u32,
}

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

/// Has one kind of content. A frame with none is of a later release, and is skipped.
#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
struct Frame {
    /// For each `site/cluster`, its beat's count and age in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pulse: Option<BTreeMap<String, (u64, u32)>>,
    /// For the sites of the heartbeat before, in its order: how far each count has moved, and each age.
    #[serde(skip_serializing_if = "Option::is_none")]
    beats: Option<(Vec<i64>, Vec<u32>)>,
    /// Beside either kind of heartbeat: since when each `site/cluster` that is not counting is not.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    uncounted: BTreeMap<String, i64>,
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
        Self {
            member,
            version: VERSION,
            oldest_version: OLDEST_VERSION,
        }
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
        let Greeting {
            member,
            version,
            oldest_version,
        } = serde_json::from_slice(bytes)?;
        Ok(Self {
            member: record::member(&member)?,
            version,
            oldest_version,
        })
    }
}

impl Codec {
    pub fn encode(&mut self, message: &Message) -> Vec<u8> {
        let mut frame = Frame::default();
        match message {
            Message::Pulse(beats) => self.write_pulse(beats, &mut frame),
            Message::Summary(quotas) => {
                frame.summary = Some(
                    quotas
                        .iter()
                        .map(|(quota, digest)| (quota.to_string(), digest.0))
                        .collect(),
                );
            }
            Message::Inventory(quota, digests) => {
                let digests = digests.iter().map(|digest| digest.0).collect();
                frame.inventory = Some(Inventory {
                    quota: quota.to_string(),
                    digests,
                });
            }
            Message::Update(quota, news) => {
                let rows = news.rows.iter().map(|row| record::Row::of(row)).collect();
                let charter = news.charter.as_ref().map(record::Charter::of);
                frame.update = Some(Update {
                    quota: quota.to_string(),
                    rows,
                    charter,
                });
            }
        }
        let json = to_json(&frame);
        if json.len() <= SHORT_FRAME {
            return json;
        }
        deflate(vec![DEFLATED], &json).unwrap_or(json)
    }

    pub fn decode(&mut self, bytes: &[u8]) -> Result<Option<Message>, Malformed> {
        // The frame that failed may have been a heartbeat, and the next would be read against the wrong one.
        self.read(bytes).inspect_err(|_| self.counts.clear())
    }

    fn read(&mut self, bytes: &[u8]) -> Result<Option<Message>, Malformed> {
        let frame: Frame = match bytes.split_first() {
            Some((&DEFLATED, deflated)) => {
                serde_json::from_slice(&inflate(deflated, "bytes in a frame", MAX_FRAME)?)?
            }
            _ => serde_json::from_slice(bytes)?,
        };
        // Each side's own rows and quotas come on top of what it accepts from others.
        let (most_rows, most_quotas) = (2 * bounds::ROWS, 2 * bounds::QUOTAS);
        let uncounted_since = |member: &Member| match frame.uncounted.is_empty() {
            true => None,
            false => frame.uncounted.get(&member.to_string()).copied(),
        };
        Ok(Some(if let Some(beats) = frame.pulse {
            at_most("beats", most_rows, beats.len())?;
            let beats = beats.iter().map(|(member, (count, age))| {
                let (member, age) = (
                    record::member(member)?,
                    Duration::from_millis((*age).into()),
                );
                Ok(Beat {
                    uncounted_since: uncounted_since(&member),
                    member,
                    count: *count,
                    age,
                })
            });
            let mut beats: Vec<Beat> = beats.collect::<Result<_, Malformed>>()?;
            beats.sort_by(|one, other| one.member.cmp(&other.member));
            self.counts = beats
                .iter()
                .map(|beat| (beat.member.clone(), beat.count))
                .collect();
            Message::Pulse(beats)
        } else if let Some((steps, ages)) = frame.beats {
            if steps.len() != self.counts.len() || ages.len() != steps.len() {
                return Err(Malformed::Invalid(
                    "heartbeat: it does not follow the one before",
                ));
            }
            let beats = self.counts.iter_mut().zip(steps).zip(ages).map(
                |(((member, count), step), age)| {
                    *count = count.wrapping_add_signed(step);
                    let age = AGE_UNIT.saturating_mul(age);
                    Beat {
                        member: member.clone(),
                        count: *count,
                        age,
                        uncounted_since: uncounted_since(member),
                    }
                },
            );
            Message::Pulse(beats.collect())
        } else if let Some(quotas) = frame.summary {
            at_most("quotas", most_quotas, quotas.len())?;
            let quotas = quotas
                .iter()
                .map(|(quota, digest)| Ok((record::name(quota)?, Digest(*digest))));
            Message::Summary(quotas.collect::<Result<_, Malformed>>()?)
        } else if let Some(Inventory { quota, digests }) = frame.inventory {
            at_most("digests", most_rows, digests.len())?;
            Message::Inventory(
                record::name(&quota)?,
                digests.into_iter().map(Digest).collect(),
            )
        } else if let Some(Update {
            quota,
            rows,
            charter,
        }) = frame.update
        {
            at_most("rows", bounds::ROWS, rows.len())?;
            let rows = rows
                .into_iter()
                .map(|row| row.read().map(Arc::new))
                .collect::<Result<_, _>>()?;
            let charter = charter.map(record::Charter::read).transpose()?;
            Message::Update(record::name(&quota)?, News { rows, charter })
        } else {
            return Ok(None);
        }))
    }

    fn write_pulse(&mut self, beats: &[Beat], frame: &mut Frame) {
        let mut beats: Vec<&Beat> = beats.iter().collect();
        beats.sort_by_key(|beat| &beat.member);
        let age = |beat: &Beat, unit: Duration| {
            u32::try_from(beat.age.as_millis().div_ceil(unit.as_millis())).unwrap_or(u32::MAX)
        };
        frame.uncounted = beats
            .iter()
            .filter_map(|beat| {
                beat.uncounted_since
                    .map(|since| (beat.member.to_string(), since))
            })
            .collect();
        let same_sites = beats
            .iter()
            .map(|beat| &beat.member)
            .eq(self.counts.iter().map(|(member, _)| member));
        // Among a few sites the names cost little.
        if same_sites && beats.len() > 8 && self.nameless < NAMELESS_PULSES {
            self.nameless += 1;
            let steps = beats
                .iter()
                .zip(&self.counts)
                .map(|(beat, (_, count))| beat.count.wrapping_sub(*count).cast_signed());
            frame.beats = Some((
                steps.collect(),
                beats.iter().map(|beat| age(beat, AGE_UNIT)).collect(),
            ));
        } else {
            self.nameless = 0;
            let entry = |beat: &&Beat| {
                (
                    beat.member.to_string(),
                    (beat.count, age(beat, Duration::from_millis(1))),
                )
            };
            frame.pulse = Some(beats.iter().map(entry).collect());
        }
        self.counts = beats
            .iter()
            .map(|beat| (beat.member.clone(), beat.count))
            .collect();
    }
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    // Only a map with keys that are not strings could fail, and there is none.
    serde_json::to_vec(value).unwrap_or_default()
}
