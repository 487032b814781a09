//! 200 sites and 50 quotas, simulated: the bytes on an edge site's links, and the largest stored object.
//!
//! Real machines make the rows: each quota is on all sites, and 20 of them have lent to each other,
//! have two years of bills, and run steady pods. Real relays and the real encoding carry them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpupact::format::stored;
use gpupact::format::wire::Codec;
use gpupact::protocol::*;
use gpupact::replay::{Fleet, Millis, Signal};
use gpupact::view;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::phantoms::{SETTINGS, member};
use crate::report;

const SITES: usize = 200;
const BUSY: usize = 20;
const QUOTAS_A_SITE: usize = 5;
/// The first sites have addresses, and every other dials both. The next is the one that is measured.
const HUBS: usize = 2;
const EDGE: usize = HUBS;
const START: Millis = 1_798_192_800_000;
const WARM_UP: Millis = 60_000;
/// Long enough to hold a summary.
const MEASURED: Millis = 3_600_000;
const STEP: Millis = 100;
/// A frame's length, a TLS record's header and tag, and TCP and IP headers, for it and for its acknowledgement.
const OVERHEAD: usize = 4 + 22 + 2 * 52;

/// What the sites of one group of quotas knew at first, and what each then published.
struct History {
    known: News,
    published: Vec<(Millis, usize, News)>,
    largest_object: usize,
}

pub fn run() {
    let histories: Vec<History> = (0..SITES / BUSY).map(history).collect();
    let largest = histories
        .iter()
        .map(|history| history.largest_object)
        .max()
        .unwrap_or_default();
    let [received, sent] = carry(&histories).map(|bytes| bytes as f64 / MEASURED as f64);
    let what = "traffic of an edge site that dials 2 others, both ways";
    report(
        what,
        format!("{:.2} kB/s", received + sent),
        format!("in: {received:.2}, out: {sent:.2}"),
    );
    report(
        "largest stored object",
        format!("{:.1} KiB", largest as f64 / 1024.0),
        "",
    );
}

fn history(group: usize) -> History {
    let (mut rng, busy) = (
        SmallRng::seed_from_u64(group as u64),
        group * BUSY..(group + 1) * BUSY,
    );
    let listings = Arc::new(
        (0..SITES)
            .map(|number| (member(number).site, Listing::default()))
            .collect(),
    );
    let (limit, home) = (Gpus::whole(64), member(busy.start).site);
    let quota = Quota {
        limit,
        home,
        policy: Policy::default(),
        budget: None,
        scope: Digest(1),
    };
    let config = Config {
        quota: Some(quota),
        sites: listings,
    };
    let sites = (0..SITES)
        .map(|number| (member(number), config.clone()))
        .collect();
    let mut fleet = Fleet::new(sites, Vec::new(), SETTINGS, START);
    fleet.advance_to(START + 60_000);

    let uid = |number: usize| PodUid::from(number.to_string().as_str());
    let run = |fleet: &mut Fleet, number: usize, site: usize, gpus: i64| {
        fleet.admit(site, Ticket(number as u64), &uid(number), Gpus::whole(gpus));
        fleet.land(site, &uid(number), Gpus::whole(gpus), true);
    };
    for number in SITES..SITES + 100 {
        let site = rng.random_range(busy.clone());
        run(&mut fleet, number, site, rng.random_range(1..=4));
        fleet.delete(site, &uid(number));
        fleet.advance_to(fleet.now() + 5000);
    }
    busy.clone().for_each(|site| run(&mut fleet, site, site, 2));
    fleet.advance_to(fleet.now() + 1000);
    busy.clone().for_each(|site| fleet.stop(site));
    fleet.advance_to(fleet.now() + 800 * 86_400_000);
    for site in busy.clone() {
        fleet.advance_to(fleet.now() + rng.random_range(0..3000));
        fleet.start(site);
    }
    fleet.advance_to(fleet.now() + 10_000);

    let snapshot = fleet.snapshot(busy.start).expect("the home");
    assert!(
        snapshot
            .table
            .rows()
            .filter(|row| row.gauges.running.is_positive() && row.time.folded().is_some())
            .count()
            == BUSY
    );
    let usage = serde_json::to_vec(&view::usage(&"vision".into(), &snapshot))
        .expect("JSON")
        .len();
    let ledger = |site| {
        serde_json::to_vec(&stored::encode(fleet.ledger(site)?, "uid"))
            .ok()
            .map(|json| json.len())
    };
    let largest_object = (0..SITES).filter_map(ledger).fold(usage, usize::max);

    // Steady pods only bill, whoever hears of it, so the rest need not be told here.
    fleet.set_cut_off(0..SITES, true);
    let (began, mut published) = (fleet.now(), Vec::new());
    fleet.take_signals();
    while fleet.step(began + WARM_UP + MEASURED) {
        for signal in fleet.take_signals() {
            if let Signal::Published { site, news } = signal {
                published.push((fleet.now() - began, site, news));
            }
        }
    }
    History {
        known: snapshot.table.everything(),
        published,
        largest_object,
    }
}

/// Returns the bytes that the edge site received and sent. Only it and the hubs keep rows; the other
/// sites' heartbeats and changes reach the hubs as they would, and what they are sent is dropped.
fn carry(histories: &[History]) -> [usize; 2] {
    let quotas = |group: usize| {
        (0..QUOTAS_A_SITE)
            .map(move |number| QuotaName::from(format!("team-{group}-{number}").as_str()))
    };
    let mut relays: Vec<Relay> = (0..=EDGE).map(|site| Relay::new(member(site))).collect();
    let mut changes = BTreeMap::<Millis, Vec<(usize, QuotaName, &News)>>::new();
    for (group, history) in histories.iter().enumerate() {
        for (number, quota) in quotas(group).enumerate() {
            relays
                .iter_mut()
                .for_each(|relay| relay.publish(&quota, &history.known));
            for (time, site, news) in &history.published {
                changes
                    .entry((time + 6000 * number as Millis) / STEP)
                    .or_default()
                    .push((*site, quota.clone(), news));
            }
        }
    }
    let peers =
        |site: usize| (0..if site < HUBS { SITES } else { HUBS }).filter(move |peer| *peer != site);
    for (site, relay) in relays.iter_mut().enumerate() {
        peers(site).for_each(|peer| relay.open(LinkId(peer as u64), member(peer)));
    }
    let (members, mut rng): (Vec<Member>, _) =
        ((0..SITES).map(member).collect(), SmallRng::seed_from_u64(0));
    let (mut codecs, mut bytes) = (BTreeMap::<(usize, usize), Codec>::new(), [0, 0]);
    for step in 0..(WARM_UP + MEASURED) / STEP {
        let now = Now {
            mono: Instant(Duration::from_millis((60_000 + step * STEP) as u64)),
            unix_millis: START + step * STEP,
        };
        let mut arriving = Vec::new();
        for (site, quota, news) in changes.remove(&step).unwrap_or_default() {
            match relays.get_mut(site) {
                Some(relay) => relay.publish(&quota, news),
                None => arriving.push((site, Message::Update(quota, news.clone()))),
            }
        }
        for site in (EDGE + 1..SITES).filter(|site| (step as usize + site * 7).is_multiple_of(10)) {
            let count = now.unix_millis as u64 + rng.random_range(0..4);
            arriving.push((
                site,
                Message::Pulse(vec![Beat {
                    member: members[site].clone(),
                    count,
                    age: Duration::ZERO,
                    uncounted_since: None,
                }]),
            ));
        }
        for (site, message) in arriving {
            relays[..HUBS]
                .iter_mut()
                .for_each(|hub| _ = hub.receive(LinkId(site as u64), message.clone(), now));
        }
        for from in 0..=EDGE {
            for to in peers(from).filter(|to| *to <= EDGE) {
                while let Some(message) = relays[from].transmit(LinkId(to as u64), now) {
                    let size = codecs.entry((from, to)).or_default().encode(&message).len();
                    if step * STEP >= WARM_UP && (from == EDGE || to == EDGE) {
                        bytes[usize::from(from == EDGE)] += size + OVERHEAD * size.div_ceil(1400);
                    }
                    relays[to].receive(LinkId(from as u64), message, now);
                }
            }
        }
    }
    bytes
}
