//! Which sites are in contact, directly or through others. Heartbeats are relayed, never stored.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::{Instant, Member, Now, Second, SiteName, bounds};

/// How often each link carries heartbeats.
pub const PULSE_INTERVAL: Duration = Duration::from_secs(1);
/// A site, or a link, that has been quiet for this long is silent.
pub const SILENCE: Duration = Duration::from_secs(6);

/// One connection to a peer or a sibling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// A sign of life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Beat {
    pub member: Member,
    /// Rises with each beat, so a beat that goes round in circles never looks new.
    pub count: u64,
    /// How long ago it left its site, as near as the sender knows.
    pub age: Duration,
    /// The site is not counting its pods, so its rows and its bill stand as they did at this time.
    pub uncounted_since: Option<Second>,
}

/// Every other site that this process has heard from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contact {
    /// When a silent site was last heard. Nothing, for one that is in contact.
    pub silent_since: BTreeMap<Member, Option<Instant>>,
    /// The sites that were not counting when they were last heard.
    pub uncounted_since: BTreeMap<Member, Second>,
}

impl Contact {
    pub fn reaches(&self, member: &Member) -> bool {
        self.silent_since.get(member) == Some(&None)
    }

    pub fn reaches_site(&self, site: &SiteName) -> bool {
        let from_site = self.silent_since.range(
            Member {
                site: site.clone(),
                cluster: "".into(),
            }..,
        );
        from_site
            .take_while(|(member, _)| member.site == *site)
            .any(|(_, since)| since.is_none())
    }

    pub fn reached(&self) -> impl Iterator<Item = &Member> {
        self.silent_since
            .iter()
            .filter(|(_, since)| since.is_none())
            .map(|(member, _)| member)
    }
}

pub(in crate::protocol) struct Heartbeats {
    own: Member,
    count: u64,
    /// It relays the others' beats, and has none of its own.
    pub muted: bool,
    pub uncounted_since: Option<Second>,
    others: BTreeMap<Member, Heard>,
}

#[derive(Default)]
struct Heard {
    count: u64,
    at: Instant,
    uncounted: Option<Uncounted>,
    /// The links that have brought the site's beats.
    routes: BTreeMap<LinkId, Route>,
}

/// The latest beat that said that its site is not counting.
#[derive(Clone, Copy)]
struct Uncounted {
    since: Second,
    count: u64,
    heard_at: Instant,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    count: u64,
    /// When that beat left the site, and when the link brought it.
    left: Instant,
    arrived: Instant,
}

impl Heartbeats {
    pub fn new(own: Member) -> Self {
        Self {
            own,
            count: 0,
            muted: false,
            uncounted_since: None,
            others: BTreeMap::new(),
        }
    }

    /// Returns whether a site came into contact.
    pub fn receive(&mut self, link: LinkId, beats: Vec<Beat>, now: Instant) -> bool {
        let mut gained = false;
        for beat in beats {
            if beat.member == self.own {
                self.count = self.count.max(beat.count);
            } else if self.others.len() < bounds::ROWS || self.others.contains_key(&beat.member) {
                let heard = self.others.entry(beat.member).or_default();
                let was_live = heard.is_live(now);
                let left = Instant(now.0.saturating_sub(beat.age));
                if beat.count > heard.count {
                    (heard.count, heard.at) = (beat.count, left.max(heard.at));
                }
                heard.note_counting(beat.uncounted_since, beat.count);
                if beat.age < SILENCE
                    && heard
                        .routes
                        .get(&link)
                        .is_none_or(|route| route.count < beat.count)
                {
                    heard.routes.insert(
                        link,
                        Route {
                            count: beat.count,
                            left: left.min(heard.at),
                            arrived: now,
                        },
                    );
                }
                gained |= !was_live && heard.is_live(now);
            }
        }
        gained
    }

    pub fn close(&mut self, link: LinkId) {
        for heard in self.others.values_mut() {
            heard.routes.remove(&link);
        }
    }

    /// The beats to send on `link`: our own, and those that came by other links.
    pub fn pulse(&mut self, link: LinkId, now: Now) -> Vec<Beat> {
        self.count = self
            .count
            .saturating_add(1)
            .max(now.unix_millis.unsigned_abs());
        let own = Beat {
            member: self.own.clone(),
            count: self.count,
            age: Duration::ZERO,
            uncounted_since: self.uncounted_since,
        };
        let relayed = self.others.iter().filter(|(_, heard)| {
            heard.routes.iter().any(|(id, route)| match *id == link {
                false => now.mono.since(route.left) < SILENCE,
                // A site that restarted with a slow clock counts from too low. Sending the higher
                // count back the way it came lifts it.
                true => route.count < heard.count && now.mono.since(route.arrived) < SILENCE,
            })
        });
        let beat = |(member, heard): (&Member, &Heard)| Beat {
            member: member.clone(),
            count: heard.count,
            age: now.mono.since(heard.at),
            // Only with the beat that said so, or the word would go round in circles.
            uncounted_since: heard
                .uncounted
                .filter(|said| said.count == heard.count)
                .map(|said| said.since),
        };
        (!self.muted)
            .then_some(own)
            .into_iter()
            .chain(relayed.map(beat))
            .collect()
    }

    /// The link that brings a site's freshest beats.
    pub fn route(&self, member: &Member) -> Option<LinkId> {
        self.others
            .get(member)?
            .routes
            .iter()
            .max_by_key(|(_, route)| **route)
            .map(|(link, _)| *link)
    }

    pub fn contact(&self, now: Instant) -> Contact {
        let since = |heard: &Heard| (!heard.is_live(now)).then_some(heard.at);
        let uncounted = |(member, heard): (&Member, &Heard)| {
            heard.uncounted.map(|said| (member.clone(), said.since))
        };
        Contact {
            silent_since: self
                .others
                .iter()
                .map(|(member, heard)| (member.clone(), since(heard)))
                .collect(),
            uncounted_since: self.others.iter().filter_map(uncounted).collect(),
        }
    }
}

impl Heard {
    /// An earlier release relays beats without this word. So it stands until no beat has brought it for a while.
    fn note_counting(&mut self, uncounted_since: Option<Second>, count: u64) {
        if let Some(since) =
            uncounted_since.filter(|_| self.uncounted.is_none_or(|said| said.count < count))
        {
            // The site's replicas may differ by a little.
            let since = self.uncounted.map_or(since, |said| said.since.min(since));
            self.uncounted = Some(Uncounted {
                since,
                count,
                heard_at: self.at,
            });
        }
        self.uncounted
            .take_if(|said| self.at.since(said.heard_at) > SILENCE);
    }

    fn is_live(&self, now: Instant) -> bool {
        self.routes
            .values()
            .any(|route| now.since(route.left) < SILENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn word_of_a_lapse_outlasts_a_relay_that_drops_it_and_ends_when_no_beat_brings_it() {
        let member = |site: &str| Member {
            site: site.into(),
            cluster: "c".into(),
        };
        let mut heartbeats = Heartbeats::new(member("shelf"));
        let mut hear = |second: u64, uncounted_since: Option<Second>| {
            let now = Instant(Duration::from_secs(100 + second));
            let beat = Beat {
                member: member("desk"),
                count: second,
                age: Duration::ZERO,
                uncounted_since,
            };
            heartbeats.receive(LinkId(0), vec![beat], now);
            heartbeats
                .contact(now)
                .uncounted_since
                .get(&member("desk"))
                .copied()
        };
        let heard = [
            hear(1, None),
            hear(2, Some(50)),
            hear(3, None),
            hear(4, Some(51)),
            hear(10, None),
            hear(11, None),
        ];
        assert_eq!(heard, [None, Some(50), Some(50), Some(50), Some(50), None]);
    }
}
