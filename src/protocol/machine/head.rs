//! Which parties of the line the site bids for. It can publish only a few.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::teams::TeamId;
use crate::protocol::teams::standings::Standings;
use crate::protocol::{Bid, Party, bounds};

/// A party, with what it still lacks.
#[derive(Clone, Copy)]
pub(super) struct Bidder<'a> {
    pub party: &'a Party,
    pub bid: Bid,
}

/// The first that could fit, of `bidders` in the line's order. One that must wait for room under the
/// site's `max` keeps its place here, and holds no share back from other sites.
pub(super) fn pick<'a>(
    mut bidders: Vec<Bidder<'a>>,
    standings: Option<&Standings>,
    mut fits_max: impl FnMut(&Bid) -> bool,
) -> Vec<Bidder<'a>> {
    match standings {
        Some(standings) => deal(&mut bidders, standings),
        None => bidders.sort_by_key(|bidder| bidder.bid.rank),
    }
    let mut head = Vec::new();
    let mut bids = 0;
    let mut hidden = BTreeSet::new();
    for bidder in bidders {
        if bidder.bid.gpus.is_positive() {
            if !fits_max(&bidder.bid) {
                continue;
            }
            if bids == bounds::BIDS {
                hidden.insert(bidder.bid.tag.team);
                continue;
            }
            bids += 1;
        }
        head.push(bidder);
    }
    for bidder in head.iter_mut().rev().filter(|it| it.bid.gpus.is_positive()) {
        bidder.bid.tag.hides_more |= hidden.remove(&bidder.bid.tag.team);
    }
    head
}

/// Each team's first party, then each one's second, and so on. The true order would change with
/// every start and end in the fleet, and the site would have to write each time.
fn deal(bidders: &mut Vec<Bidder<'_>>, standings: &Standings) {
    bidders.sort_by_key(|bidder| (Reverse(bidder.bid.tag.priority), bidder.bid.rank));
    let mut depths = BTreeMap::<TeamId, usize>::new();
    let mut dealt = Vec::new();
    for bidder in bidders.drain(..) {
        let mut depth = 0;
        if bidder.bid.gpus.is_positive() && !standings.goes_first(&bidder.bid) {
            let count = depths.entry(bidder.bid.tag.team).or_default();
            *count += 1;
            depth = *count;
        }
        dealt.push(((depth, standings.precedence(&bidder.bid)), bidder));
    }
    dealt.sort_by(|(one, _), (other, _)| one.cmp(other));
    bidders.extend(dealt.into_iter().map(|(_, bidder)| bidder));
}
