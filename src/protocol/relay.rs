//! What to say on each link. A replica relays every row of every quota.
//!
//! A change is pushed at once: to the sites that it concerns, and to a few more. A periodic summary
//! repairs what was missed, and only rows that differ travel. Links queue names, not messages, so a
//! slow link costs a bounded amount of memory and sends only the latest copy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::contact::Heartbeats;
use super::{
    Beat, Charter, Contact, Digest, Hasher, Instant, LinkId, Member, News, Now, PULSE_INTERVAL, QuotaName, Row, RowKey,
    Table, bounds,
};

/// How many links get a change at once, besides those to the sites that it concerns.
const FAN_OUT: usize = 8;
const SUMMARY_INTERVAL: Duration = Duration::from_secs(5);
/// One update holds about this many counter entries, which keeps it well inside a frame.
const UPDATE_ENTRIES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Pulse(Vec<Beat>),
    /// One digest for each quota that the sender knows.
    Summary(BTreeMap<QuotaName, Digest>),
    /// The digests of the sender's rows and charter: send what is not among them.
    Inventory(QuotaName, BTreeSet<Digest>),
    Update(QuotaName, News),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Overflow {
    #[error("quota {0} is ignored: a controller keeps at most {max} quotas", max = bounds::QUOTAS)]
    Quotas(QuotaName),
    #[error("new rows of quota {0} are ignored: a quota has at most {max} rows", max = bounds::ROWS)]
    Rows(QuotaName),
}

pub struct Relay {
    own: Member,
    quotas: BTreeMap<QuotaName, Known>,
    links: BTreeMap<LinkId, Link>,
    heartbeats: Heartbeats,
    /// Rotates the fan-out over the links.
    turn: usize,
    overflow: Option<Overflow>,
}

#[derive(Default)]
struct Known {
    table: Table,
    digests: BTreeMap<Item, Digest>,
    /// The sum of `digests`.
    summary: Digest,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Charter,
    Row(RowKey),
}

struct Link {
    peer: Member,
    unsent: BTreeMap<QuotaName, BTreeSet<Item>>,
    inventories: BTreeSet<QuotaName>,
    pulse_at: Instant,
    summary_at: Instant,
}

impl Relay {
    pub fn new(own: Member) -> Self {
        let heartbeats = Heartbeats::new(own.clone());
        Self { own, quotas: BTreeMap::new(), links: BTreeMap::new(), heartbeats, turn: 0, overflow: None }
    }

    pub fn open(&mut self, link: LinkId, peer: Member) {
        let (pulse_at, summary_at) = Default::default();
        self.links
            .insert(link, Link { peer, unsent: BTreeMap::new(), inventories: BTreeSet::new(), pulse_at, summary_at });
    }

    pub fn close(&mut self, link: LinkId) {
        self.links.remove(&link);
        self.heartbeats.close(link);
    }

    /// Spreads what this site has stored.
    pub fn publish(&mut self, quota: &QuotaName, news: &News) {
        self.absorb(quota, news, None);
    }

    /// Returns what was new in the message, for the quota's machine.
    pub fn receive(&mut self, from: LinkId, message: Message, now: Now) -> Option<(QuotaName, News)> {
        let link = self.links.get_mut(&from)?;
        match message {
            Message::Pulse(beats) => {
                if self.heartbeats.receive(from, beats, now.mono) {
                    self.links.values_mut().for_each(|link| link.pulse_at = now.mono);
                }
            }
            Message::Summary(theirs) => {
                let differs = |(quota, digest): &(QuotaName, Digest)| {
                    self.quotas.get(quota).is_none_or(|known| known.summary != *digest)
                };
                link.inventories = theirs.into_iter().filter(differs).map(|(quota, _)| quota).collect();
            }
            Message::Inventory(quota, theirs) => {
                let lacking = self.quotas.get(&quota)?.digests.iter().filter(|(_, digest)| !theirs.contains(digest));
                let lacking: BTreeSet<Item> = lacking.map(|(item, _)| item.clone()).collect();
                if !lacking.is_empty() {
                    link.unsent.entry(quota).or_default().extend(lacking);
                }
            }
            Message::Update(quota, news) => {
                let changed = self.absorb(&quota, &news, Some(from));
                return (!changed.is_empty()).then_some((quota, changed));
            }
        }
        None
    }

    /// The next message for a link, if one is due.
    pub fn transmit(&mut self, id: LinkId, now: Now) -> Option<Message> {
        let link = self.links.get_mut(&id)?;
        if link.pulse_at <= now.mono {
            link.pulse_at = now.mono + PULSE_INTERVAL;
            return Some(Message::Pulse(self.heartbeats.pulse(id, now)));
        }
        if link.summary_at <= now.mono {
            link.summary_at = now.mono + SUMMARY_INTERVAL;
            return Some(Message::Summary(
                self.quotas.iter().map(|(quota, known)| (quota.clone(), known.summary)).collect(),
            ));
        }
        if let Some(quota) = link.inventories.pop_first() {
            let digests = self.quotas.get(&quota).into_iter().flat_map(|known| known.digests.values().copied());
            return Some(Message::Inventory(quota.clone(), digests.collect()));
        }
        // Taking the quotas in turn keeps a busy one from starving the others.
        self.turn = self.turn.wrapping_add(1);
        let quota = link.unsent.keys().nth(self.turn.checked_rem(link.unsent.len())?)?.clone();
        let mut items = link.unsent.remove(&quota)?;
        let news = self.quotas.get(&quota)?.take(&mut items);
        if !items.is_empty() {
            link.unsent.insert(quota.clone(), items);
        }
        Some(Message::Update(quota, news))
    }

    /// When `transmit` will next have something for this link, if nothing happens first.
    pub fn due(&self, link: LinkId) -> Option<Instant> {
        let link = self.links.get(&link)?;
        let idle = link.unsent.is_empty() && link.inventories.is_empty();
        Some(if idle { link.pulse_at.min(link.summary_at) } else { Instant::default() })
    }

    /// The clusters at the other ends of the links.
    pub fn peers(&self) -> impl Iterator<Item = &Member> {
        self.links.values().map(|link| &link.peer)
    }

    pub fn contact(&self, now: Instant) -> Contact {
        self.heartbeats.contact(now)
    }

    /// The latest news that was dropped for exceeding a bound.
    pub fn take_overflow(&mut self) -> Option<Overflow> {
        self.overflow.take()
    }

    fn absorb(&mut self, quota: &QuotaName, news: &News, from: Option<LinkId>) -> News {
        if news.is_empty() {
            return News::default();
        }
        if from.is_some() && self.quotas.len() >= bounds::QUOTAS && !self.quotas.contains_key(quota) {
            self.overflow = Some(Overflow::Quotas(quota.clone()));
            return News::default();
        }
        let known = self.quotas.entry(quota.clone()).or_default();
        let charter = news.charter.clone().filter(|charter| known.has_room_for(charter));
        if charter.is_none() && news.charter.is_some() {
            self.overflow = Some(Overflow::Rows(quota.clone()));
        }
        let mut changed = known.table.merge(&News { rows: Vec::new(), charter });
        let mut pushes: Vec<(Item, Vec<Member>)> = Vec::new();
        if let Some(charter) = &changed.charter {
            known.record(Item::Charter, charter.digest());
            pushes.push((Item::Charter, Vec::new()));
        }
        for row in &news.rows {
            let before = known.table.row(&row.key).cloned();
            if from.is_some() && before.is_none() && known.table.rows().len() >= bounds::ROWS {
                self.overflow = Some(Overflow::Rows(quota.clone()));
                continue;
            }
            for row in known.table.merge(&News { rows: vec![row.clone()], charter: None }).rows {
                known.record(Item::Row(row.key.clone()), row.digest());
                pushes.push((Item::Row(row.key.clone()), concerned(&row, before.as_deref())));
                changed.rows.push(row);
            }
        }
        for (item, concerned) in pushes {
            self.push(quota, &item, &concerned, from);
        }
        changed
    }

    fn push(&mut self, quota: &QuotaName, item: &Item, concerned: &[Member], from: Option<LinkId>) {
        let routes: Vec<LinkId> = concerned.iter().filter_map(|member| self.heartbeats.route(member)).collect();
        let count = self.links.len();
        self.turn = self.turn.wrapping_add(FAN_OUT);
        for (place, (id, link)) in self.links.iter_mut().enumerate() {
            let in_turn = place.wrapping_add(self.turn) % count < FAN_OUT;
            let needed = link.peer == self.own || concerned.contains(&link.peer) || routes.contains(id);
            if Some(*id) != from && (in_turn || needed || *item == Item::Charter) {
                link.unsent.entry(quota.clone()).or_default().insert(item.clone());
            }
        }
    }
}

impl Known {
    fn record(&mut self, item: Item, digest: Digest) {
        let spread = |digest: Digest| Hasher::default().number(digest.0).finish().0;
        let old = self.digests.insert(item, digest).map_or(0, spread);
        self.summary = Digest(self.summary.0.wrapping_sub(old).wrapping_add(spread(digest)));
    }

    /// A roster over the bound could be stored, but not read back.
    fn has_room_for(&self, charter: &Charter) -> bool {
        let Some(ours) = self.table.charter().map(|known| known.roster.entries()) else { return true };
        let theirs = charter.roster.entries();
        ours.len() + theirs.len() <= bounds::ROWS
            || ours.len() + theirs.keys().filter(|member| !ours.contains_key(member)).count() <= bounds::ROWS
    }

    /// As many of `items` as fit one update.
    fn take(&self, items: &mut BTreeSet<Item>) -> News {
        let mut news = News::default();
        let mut entries = 0;
        while entries < UPDATE_ENTRIES
            && let Some(item) = items.pop_first()
        {
            match item {
                Item::Charter => {
                    news.charter = self.table.charter().cloned();
                    entries += news.charter.as_ref().map_or(0, |charter| charter.roster.entries().len());
                }
                Item::Row(key) => {
                    let row = self.table.row(&key).map(Arc::clone);
                    entries += row.as_ref().map_or(0, |row| weight(row));
                    news.rows.extend(row);
                }
            }
        }
        news
    }
}

/// A row's size, in entries of at most 170 bytes.
fn weight(row: &Row) -> usize {
    let asks = row.gauges.want.as_ref().map_or(0, |want| want.asks.len());
    let unknown = row.gauges.unknown.as_ref().map_or(0, |fields| fields.len() / 100);
    10 + row.given.iter().len() + row.taken.iter().len() + row.time.iter().len() + asks + unknown
}

/// The sites that wait on this change: donors that it asks, and receivers of its new gifts.
fn concerned(row: &Row, before: Option<&Row>) -> Vec<Member> {
    let asked = row.gauges.want.iter().flat_map(|want| want.asks.keys());
    let gifted = row.given.iter().filter(|(to, given)| before.is_none_or(|old| old.given.get(to) < *given));
    asked.chain(gifted.map(|(to, _)| to)).map(|key| key.member.clone()).collect()
}
