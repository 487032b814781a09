//! What a `GpuLedger` holds.
//!
//! The state is one JSON string. The API server then has no fields to prune, validate or track, and
//! a checksum can cover its exact bytes, so that an edit by hand is never mistaken for share.
//!
//! Every admission writes it. So in a large fleet, the parts that name every site are deflated.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::Malformed;
use super::deflate::{deflate, inflate};
use super::record::{self, is_default};
use crate::api::{GpuLedger, GpuLedgerSpec};
use crate::protocol::{self as p, Found};

/// The newest version of the stored format that this release reads, and the one that it writes.
pub const VERSION: u32 = 1;

/// A roster of more entries than this is packed.
const SHORT_ROSTER: usize = 16;
/// Above what the bound on rows allows.
const MAX_PACKED: usize = 2 * 1024 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    /// Must be left as it is.
    #[error(
        "its GpuLedger has format {0}, and this release reads up to format {VERSION}: upgrade the controller"
    )]
    Newer(u32),
    /// As good as lost.
    #[error("its GpuLedger does not match its checksum")]
    Edited,
    #[error("its GpuLedger is damaged: {0}")]
    Damaged(#[from] Malformed),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct State {
    /// The UID of the object that this was written to.
    object: String,
    row: record::Row,
    #[serde(skip_serializing_if = "Option::is_none")]
    charter: Option<record::Charter>,
    /// A [`Packed`], deflated and in base64. The row and the state then lack its fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    packed: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    reservations: BTreeMap<String, Reservation>,
    #[serde(default, skip_serializing_if = "is_default")]
    claims: BTreeMap<u64, record::Claims>,
    #[serde(default, skip_serializing_if = "is_default")]
    queue: record::Claims,
    /// The term, and the replica.
    accountant: Option<(u64, u64)>,
    /// The digest, and the number of changes.
    config: Option<(u64, u64)>,
    counted: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Packed {
    charter: record::Charter,
    given: record::Moves,
    taken: record::Moves,
}

/// What a [`Packed`] is made of.
type Parts = (
    p::Charter,
    p::GrowOnly<p::RowKey, p::Gpus>,
    p::GrowOnly<p::RowKey, p::Gpus>,
);

/// Writes one quota's ledgers. It keeps what it last packed, which seldom changes.
#[derive(Default)]
pub struct Encoder(Option<(Parts, String)>);

#[derive(Serialize, Deserialize)]
struct Reservation {
    name: String,
    gpus: i64,
    ticket: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    renewed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    behind: Option<(String, i64)>,
}

/// What to create an object with. Its UID is not known yet, and a ledger is bound to that.
pub fn empty() -> GpuLedgerSpec {
    GpuLedgerSpec {
        format: VERSION,
        state: String::new(),
        checksum: String::new(),
    }
}

impl Encoder {
    pub fn encode(&mut self, ledger: &p::Ledger, object_uid: &str) -> GpuLedgerSpec {
        let reservation = |held: &p::Reservation| Reservation {
            name: held.name.to_string(),
            gpus: held.gpus.milli(),
            ticket: held.ticket.0,
            renewed: held.renewed,
            behind: held
                .behind
                .as_ref()
                .map(|(uid, gpus)| (uid.to_string(), gpus.milli())),
        };
        let (packed, mut row) = (self.pack(ledger), ledger.row.clone());
        if packed.is_some() {
            (row.given, row.taken) = Default::default();
        }
        let state = State {
            object: object_uid.to_owned(),
            row: record::Row::of(&row),
            charter: ledger
                .charter
                .as_ref()
                .filter(|_| packed.is_none())
                .map(record::Charter::of),
            packed,
            reservations: ledger
                .reservations
                .iter()
                .map(|(uid, held)| (uid.to_string(), reservation(held)))
                .collect(),
            claims: ledger
                .claims
                .iter()
                .map(|(replica, claims)| (replica.0, record::write_claims(claims)))
                .collect(),
            queue: record::write_claims(&ledger.queue),
            accountant: ledger.accountant.map(|fence| (fence.term, fence.replica.0)),
            config: ledger.config.map(|stamp| (stamp.digest.0, stamp.changes)),
            counted: ledger.counted.map(|scope| scope.0),
        };
        let state = serde_json::to_string(&state).unwrap_or_default();
        GpuLedgerSpec {
            format: VERSION,
            checksum: checksum(&state),
            state,
        }
    }

    fn pack(&mut self, ledger: &p::Ledger) -> Option<String> {
        let charter = ledger
            .charter
            .clone()
            .filter(|charter| charter.roster.entries().len() > SHORT_ROSTER)?;
        let parts = (charter, ledger.row.given.clone(), ledger.row.taken.clone());
        let text = match self.0.take() {
            Some((last, text)) if last == parts => text,
            _ => {
                let [given, taken] =
                    [&parts.1, &parts.2].map(|moves| record::write_moves(moves.iter()));
                let json = serde_json::to_vec(&Packed {
                    charter: record::Charter::of(&parts.0),
                    given,
                    taken,
                })
                .ok()?;
                BASE64_STANDARD.encode(deflate(Vec::new(), &json)?)
            }
        };
        self.0 = Some((parts, text.clone()));
        Some(text)
    }
}

pub fn encode(ledger: &p::Ledger, object_uid: &str) -> GpuLedgerSpec {
    Encoder::default().encode(ledger, object_uid)
}

pub fn open(object: &GpuLedger) -> Result<Found, Unreadable> {
    decode(
        &object.spec,
        object.metadata.uid.as_deref().unwrap_or_default(),
    )
}

pub fn decode(spec: &GpuLedgerSpec, object_uid: &str) -> Result<Found, Unreadable> {
    if spec.format > VERSION {
        return Err(Unreadable::Newer(spec.format));
    }
    if *spec == empty() {
        return Ok(Found::Nothing);
    }
    if spec.checksum != checksum(&spec.state) {
        return Err(Unreadable::Edited);
    }
    let state: State = serde_json::from_str(&spec.state).map_err(Malformed::from)?;
    let is_original = state.object == object_uid;
    let ledger = Arc::new(state.read()?);
    Ok(if is_original {
        Found::Ledger(ledger)
    } else {
        Found::Copy(ledger)
    })
}

impl State {
    fn read(self) -> Result<p::Ledger, Malformed> {
        let reservations = self.reservations.into_iter().map(|(uid, held)| {
            let reservation = p::Reservation {
                name: held.name.as_str().into(),
                gpus: record::amount(held.gpus)?,
                ticket: p::Ticket(held.ticket),
                renewed: held.renewed,
                behind: held
                    .behind
                    .map(|(uid, gpus)| (uid.as_str().into(), p::Gpus::from_milli(gpus))),
            };
            Ok((uid.as_str().into(), reservation))
        });
        let claims = self
            .claims
            .iter()
            .map(|(replica, claims)| Ok((p::ReplicaId(*replica), record::read_claims(claims)?)));
        let (mut row, mut charter) = (self.row.read()?, self.charter);
        if let Some(text) = self.packed {
            let deflated = BASE64_STANDARD
                .decode(text)
                .map_err(|_| Malformed::Invalid("base64"))?;
            let packed: Packed =
                serde_json::from_slice(&inflate(&deflated, "packed bytes", MAX_PACKED)?)?;
            (row.given, row.taken) = (
                record::read_moves(&packed.given)?,
                record::read_moves(&packed.taken)?,
            );
            charter = Some(packed.charter);
        }
        // This release cannot keep a later one's fields up to date, so it must not repeat them.
        row.gauges.unknown = None;
        Ok(p::Ledger {
            row,
            charter: charter
                .map(record::Charter::read)
                .transpose()?
                .map(|charter| p::Charter {
                    unknown: None,
                    ..charter
                }),
            reservations: reservations.collect::<Result<_, Malformed>>()?,
            claims: claims.collect::<Result<_, Malformed>>()?,
            queue: record::read_claims(&self.queue)?,
            accountant: self.accountant.map(|(term, replica)| p::Fence {
                term,
                replica: p::ReplicaId(replica),
            }),
            config: self.config.map(|(digest, changes)| p::ConfigStamp {
                digest: p::Digest(digest),
                changes,
            }),
            counted: self.counted.map(p::Digest),
        })
    }
}

fn checksum(state: &str) -> String {
    format!("{:016x}", p::Hasher::default().text(state).finish().0)
}
