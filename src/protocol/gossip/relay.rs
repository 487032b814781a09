//! What to say on each link. A replica relays every row of every quota.
//!
//! A change is pushed at once to the sites that it concerns and to a few more, and to the rest with
//! their next heartbeat. A burst of pods is told at a steady pace, and in a large fleet, rows that
//! have only billed more take turns at a fixed rate. A periodic summary repairs what was missed, and
//! only rows that differ travel. Links queue names, not messages, so a slow link costs a bounded
//! amount of memory and sends only the latest copy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::gossip::contact::Heartbeats;
use crate::protocol::gossip::trickle::{Sweep, Trickle};
use crate::protocol::{
    Beat, Charter, Contact, Digest, Hasher, Instant, LinkId, Member, News, Now, PULSE_INTERVAL,
    QuotaName, Row, RowKey, Second, Table, bounds,
};

/// How many links get a change at once, besides those to the sites that it concerns.
const FAN_OUT: usize = 8;
/// The least time between a link's pushes of rows that have only spent more. No pod is refused for
/// want of such news.
const PACE: Duration = Duration::from_millis(100);
const SUMMARY_INTERVAL: Duration = Duration::from_secs(5);
/// With more rows than this, over all quotas, bills trickle and summaries are rarer.
const SMALL_FLEET: usize = 256;
/// What each further row adds to the time between summaries, so that they cost the same at any size.
const SUMMARY_TIME_PER_ROW: Duration = Duration::from_millis(300);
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
    /// Over all quotas.
    rows: usize,
    bills: Trickle,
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

type Items = BTreeMap<QuotaName, BTreeSet<Item>>;

/// A change, on its way to the links.
struct Push {
    item: Item,
    /// The sites that wait on it. Nothing, if all do.
    concerned: Option<Vec<Member>>,
    paced: bool,
}

struct Link {
    peer: Member,
    unsent: Items,
    /// What goes at `pace_at`, and what goes with the next heartbeat.
    paced: Items,
    unhurried: Items,
    bills: Sweep,
    inventories: BTreeSet<QuotaName>,
    pace_at: Instant,
    pulse_at: Instant,
    summary_at: Instant,
}

impl Relay {
    pub fn new(own: Member) -> Self {
        let heartbeats = Heartbeats::new(own.clone());
        Self {
            own,
            quotas: BTreeMap::new(),
            links: BTreeMap::new(),
            heartbeats,
            rows: 0,
            bills: Trickle::default(),
            turn: 0,
            overflow: None,
        }
    }

    pub fn open(&mut self, link: LinkId, peer: Member) {
        let (unsent, paced, unhurried, inventories, pace_at, pulse_at, summary_at) =
            Default::default();
        let bills = self.bills.join();
        self.links.insert(
            link,
            Link {
                peer,
                unsent,
                paced,
                unhurried,
                bills,
                inventories,
                pace_at,
                pulse_at,
                summary_at,
            },
        );
    }

    pub fn close(&mut self, link: LinkId) {
        self.links.remove(&link);
        self.heartbeats.close(link);
    }

    /// A site that cannot reach its own store can neither lend nor withdraw its claims, so to the
    /// others it must be silent.
    pub fn set_muted(&mut self, muted: bool) {
        self.heartbeats.muted = muted;
    }

    /// For the heartbeat to carry, so that no other site calls this one's bill complete.
    pub fn set_uncounted_since(&mut self, since: Option<Second>) {
        self.heartbeats.uncounted_since = since;
    }

    /// Spreads what this site has stored.
    pub fn publish(&mut self, quota: &QuotaName, news: &News) {
        self.absorb(quota, news, None);
    }

    /// Returns what was new in the message, for the quota's machine.
    pub fn receive(
        &mut self,
        from: LinkId,
        message: Message,
        now: Now,
    ) -> Option<(QuotaName, News)> {
        let link = self.links.get_mut(&from)?;
        match message {
            Message::Pulse(beats) => {
                if self.heartbeats.receive(from, beats, now.mono) {
                    self.links
                        .values_mut()
                        .for_each(|link| link.pulse_at = now.mono);
                }
            }
            Message::Summary(theirs) => {
                let differs = |(quota, digest): &(QuotaName, Digest)| {
                    self.quotas
                        .get(quota)
                        .is_none_or(|known| known.summary != *digest)
                };
                link.inventories = theirs
                    .into_iter()
                    .filter(differs)
                    .map(|(quota, _)| quota)
                    .collect();
            }
            Message::Inventory(quota, theirs) => {
                let lacking = self
                    .quotas
                    .get(&quota)?
                    .digests
                    .iter()
                    .filter(|(_, digest)| !theirs.contains(digest));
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
        if link.pace_at <= now.mono && !link.paced.is_empty() {
            link.pace_at = now.mono + PACE;
            move_all(&mut link.paced, &mut link.unsent);
        }
        if link.pulse_at <= now.mono {
            link.pulse_at = now.mono + PULSE_INTERVAL;
            move_all(&mut link.unhurried, &mut link.unsent);
            for (quota, key) in self.bills.next_batch(&mut link.bills, id, now.mono) {
                link.unsent.entry(quota).or_default().insert(Item::Row(key));
            }
            return Some(Message::Pulse(self.heartbeats.pulse(id, now)));
        }
        if link.summary_at <= now.mono {
            let further_rows =
                u32::try_from(self.rows.saturating_sub(SMALL_FLEET)).unwrap_or(u32::MAX);
            link.summary_at = now.mono + SUMMARY_INTERVAL + SUMMARY_TIME_PER_ROW * further_rows;
            return Some(Message::Summary(
                self.quotas
                    .iter()
                    .map(|(quota, known)| (quota.clone(), known.summary))
                    .collect(),
            ));
        }
        if let Some(quota) = link.inventories.pop_first() {
            let digests = self
                .quotas
                .get(&quota)
                .into_iter()
                .flat_map(|known| known.digests.values().copied());
            return Some(Message::Inventory(quota.clone(), digests.collect()));
        }
        // Taking the quotas in turn keeps a busy one from starving the others.
        self.turn = self.turn.wrapping_add(1);
        let quota = link
            .unsent
            .keys()
            .nth(self.turn.checked_rem(link.unsent.len())?)?
            .clone();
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
        let at_once =
            (!link.unsent.is_empty() || !link.inventories.is_empty()).then(Instant::default);
        let paced = (!link.paced.is_empty()).then_some(link.pace_at);
        at_once
            .into_iter()
            .chain(paced)
            .chain([link.pulse_at, link.summary_at])
            .min()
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
        if from.is_some() && self.quotas.len() >= bounds::QUOTAS && !self.quotas.contains_key(quota)
        {
            self.overflow = Some(Overflow::Quotas(quota.clone()));
            return News::default();
        }
        let known = self.quotas.entry(quota.clone()).or_default();
        let charter = news
            .charter
            .clone()
            .filter(|charter| known.has_room_for(charter));
        if charter.is_none() && news.charter.is_some() {
            self.overflow = Some(Overflow::Rows(quota.clone()));
        }
        let mut changed = known.table.merge(&News {
            rows: Vec::new(),
            charter,
        });
        let mut pushes = Vec::new();
        if let Some(charter) = &changed.charter {
            known.record(Item::Charter, charter.digest());
            pushes.push(Push {
                item: Item::Charter,
                concerned: None,
                paced: false,
            });
        }
        for row in &news.rows {
            let before = known.table.row(&row.key).cloned();
            if from.is_some() && before.is_none() && known.table.rows().len() >= bounds::ROWS {
                self.overflow = Some(Overflow::Rows(quota.clone()));
                continue;
            }
            for row in known
                .table
                .merge(&News {
                    rows: vec![row.clone()],
                    charter: None,
                })
                .rows
            {
                known.record(Item::Row(row.key.clone()), row.digest());
                self.rows += usize::from(before.is_none());
                let trickles = self.rows > SMALL_FLEET
                    && before
                        .as_ref()
                        .is_some_and(|old| row.only_bills_more_than(old));
                match from.filter(|_| trickles) {
                    Some(from) => self.bills.add(quota, &row.key, from),
                    None => pushes.push(Push {
                        item: Item::Row(row.key.clone()),
                        concerned: concerned(&row, before.as_deref(), &known.table),
                        paced: before
                            .as_ref()
                            .is_some_and(|old| row.only_spends_more_than(old)),
                    }),
                }
                changed.rows.push(row);
            }
        }
        for push in pushes {
            self.push(quota, &push, from);
        }
        changed
    }

    fn push(&mut self, quota: &QuotaName, push: &Push, from: Option<LinkId>) {
        let concerned = push.concerned.as_deref();
        let routes: Vec<LinkId> = concerned
            .into_iter()
            .flatten()
            .filter_map(|member| self.heartbeats.route(member))
            .collect();
        let count = self.links.len();
        self.turn = self.turn.wrapping_add(FAN_OUT);
        for (place, (id, link)) in self
            .links
            .iter_mut()
            .enumerate()
            .filter(|(_, (id, _))| Some(**id) != from)
        {
            let in_turn = place.wrapping_add(self.turn) % count < FAN_OUT;
            let needed =
                concerned.is_none_or(|members| members.contains(&link.peer)) || routes.contains(id);
            let items = match in_turn || link.peer == self.own {
                _ if needed => &mut link.unsent,
                true if push.paced => &mut link.paced,
                true => &mut link.unsent,
                false => &mut link.unhurried,
            };
            items
                .entry(quota.clone())
                .or_default()
                .insert(push.item.clone());
        }
    }
}

impl Known {
    fn record(&mut self, item: Item, digest: Digest) {
        let spread = |digest: Digest| Hasher::default().number(digest.0).finish().0;
        let old = self.digests.insert(item, digest).map_or(0, spread);
        self.summary = Digest(
            self.summary
                .0
                .wrapping_sub(old)
                .wrapping_add(spread(digest)),
        );
    }

    /// A roster over the bound could be stored, but not read back.
    fn has_room_for(&self, charter: &Charter) -> bool {
        let Some(ours) = self.table.charter().map(|known| known.roster.entries()) else {
            return true;
        };
        let theirs = charter.roster.entries();
        ours.len() + theirs.len() <= bounds::ROWS
            || ours.len()
                + theirs
                    .keys()
                    .filter(|member| !ours.contains_key(member))
                    .count()
                <= bounds::ROWS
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
                    entries += news
                        .charter
                        .as_ref()
                        .map_or(0, |charter| charter.roster.entries().len());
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

fn move_all(from: &mut Items, to: &mut Items) {
    for (quota, items) in std::mem::take(from) {
        to.entry(quota).or_default().extend(items);
    }
}

/// A row's size, in entries of at most 170 bytes.
fn weight(row: &Row) -> usize {
    let asks = row.gauges.want.as_ref().map_or(0, |want| want.asks.len());
    let unknown = row
        .gauges
        .unknown
        .as_ref()
        .map_or(0, |fields| fields.len() / 100);
    10 + row.given.iter().len() + row.taken.iter().len() + row.time.iter().len() + asks + unknown
}

/// The sites that wait on this change: donors that it asks, receivers of its new gifts, and those
/// with pods waiting. Nothing, if it concerns all: a queue that has changed holds every site back.
fn concerned(row: &Row, before: Option<&Row>, table: &Table) -> Option<Vec<Member>> {
    let head = |row: &Row| row.gauges.claims.iter().find(|claim| claim.queued).copied();
    let asked = row.gauges.want.iter().flat_map(|want| want.asks.keys());
    let gifted = row.given.raised_since(before.map(|old| &old.given));
    let waiting = table
        .rows()
        .filter(|other| !other.gauges.claims.is_empty())
        .map(|other| &other.key);
    (head(row) == before.and_then(head)).then(|| {
        asked
            .chain(gifted)
            .chain(waiting)
            .map(|key| key.member.clone())
            .collect()
    })
}
