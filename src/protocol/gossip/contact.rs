//! Which sites are in contact, directly or through others. Heartbeats are relayed, never stored.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::{Instant, Member, Second, SiteName};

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
    /// The sender has a live link to the site, and needs no one to pass on its beats or its bills.
    pub is_first_hand: bool,
}

/// Every other site that this process has heard from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contact {
    /// When a silent site was last heard. Nothing, for one that is in contact.
    pub silent_since: BTreeMap<Member, Option<Instant>>,
    /// The sites that were not counting when they were last heard, and this one if it is not.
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
