//! From a nomination until the start that it was for, when something comes between.

use gpupact::protocol::queue::{Candidate, Enforcer, Gates, Namespace, Place, Queue};
use gpupact::protocol::teams::*;
use gpupact::protocol::*;

use super::{queue, teamed, victims};
use crate::sim::{MS, SECOND, Wire, World, gpus};

fn record(world: &World, at: usize) -> &Teams {
    world.row(at).teams.as_ref().unwrap()
}

#[test]
fn a_pod_whose_bid_goes_for_a_moment_is_still_owed_what_is_evicted_for_it() {
    let mut world = teamed(&[1, 1], &[(0, 1), (0, 100_000)], Preemption::Priority);
    let own = queue(&mut world, 0, (0, 0), &[1]);
    queue(&mut world, 0, (1, 0), &[1]);
    let deserving = queue(&mut world, 0, (1, 0), &[1]);
    world.submit_as(0, 1);
    let high = world.enqueue(1, &[gpus(1)]);
    world.teamwork.submitter = None;
    world.run(100 * MS);
    assert_eq!(record(&world, 0).answers.len(), 1);

    let policy = world[1].config.quota.as_ref().unwrap().policy;
    let max = Some(Gpus::ZERO);
    world.set_policy(1, Policy { max, ..policy });
    world.run(200 * MS);
    assert!(record(&world, 1).bids.is_empty());
    world.set_policy(1, policy);
    world.run(3 * SECOND);
    assert_eq!(victims(&world), own);
    assert!(world.has_started(1, &high) && !world.has_started(0, &deserving));
    assert!(record(&world, 0).answers.is_empty());
}

#[test]
fn a_nominee_that_has_nothing_left_to_evict_declines_though_a_like_bid_comes_first() {
    let mut world = teamed(&[1, 0], &[(0, 1), (0, 1)], Preemption::Priority);
    let low = queue(&mut world, 0, (0, 0), &[1]);
    world.set_wire(1, 0, Wire::Holding);
    world.submit_as(0, 1);
    world.enqueue(1, &[gpus(1)]);
    world.run(100 * MS);
    assert_eq!(record(&world, 1).nominations.len(), 1);

    world.delete_pod(0, &low[0]);
    for (team, priority) in [(1, 0), (0, 1)] {
        world.submit_as(team, priority);
        world.enqueue(0, &[gpus(1)]);
        world.run(100 * MS);
    }
    assert_eq!(
        record(&world, 0).bids[0].rank,
        record(&world, 1).bids[0].rank
    );
    world.deliver_held();
    world.heal_wires();
    world.run(3 * SECOND);
    assert!(record(&world, 1).nominations.is_empty() && victims(&world).is_empty());
}

#[test]
fn a_vacancy_is_not_taken_for_the_bid_that_its_member_once_made() {
    let mut world = teamed(&[2], &[(0, 1)], Preemption::Never);
    let running = queue(&mut world, 0, (0, 0), &[2]);
    world.submit_as(0, 0);
    let group = world.enqueue(0, &[gpus(1); 2]);
    world.run(SECOND);
    let waited = record(&world, 0).bids[0].tag;
    for pod in [&running[0], &group[0]] {
        world.delete_pod(0, pod);
        world.run(SECOND);
    }
    let vacancy = record(&world, 0).bids[0].tag;
    assert!(vacancy.fills_vacancy && vacancy.id != waited.id);
}

#[test]
fn bids_of_one_rank_that_go_first_have_one_order_however_they_come() {
    let bid = |number: u64| Bid {
        tag: Tag {
            id: BidId(number),
            team: TeamId(number),
            fills_vacancy: true,
            ..Tag::default()
        },
        ..Bid::new(Rank::by_age(0), gpus(1), true)
    };
    let first = |bids: [Bid; 2]| bids[foreseen_order(&Default::default(), &bids)[0]];
    assert_eq!(first([bid(1), bid(2)]), first([bid(2), bid(1)]));
}

fn quota(name: &str, limit: i64) -> Enforcer {
    Enforcer {
        name: name.into(),
        limit: gpus(limit),
        most_here: gpus(limit),
        queues: true,
        keep_idle_for: None,
        place: Some(Place {
            team: TeamId(0),
            by_priority: false,
            preempts: true,
        }),
    }
}

/// A namespace of its own, where a pod of that name waits for a GPU.
fn waiting(name: &str, created: Second, quotas: Vec<Enforcer>) -> Namespace {
    let pod = Candidate {
        uid: name.into(),
        name: name.into(),
        created,
        arrival: 0,
        priority: 0,
        life: Life::Live,
        succeeded: false,
        gates: Gates {
            ours: true,
            ..Gates::default()
        },
        group: None,
        service: None,
        costs: vec![gpus(1); quotas.len()],
        claims: Vec::new(),
        awaits: None,
    };
    Namespace {
        name: name.to_owned(),
        quotas,
        pods: vec![pod],
    }
}

fn short_of_share(pod: &str) -> Turn {
    Turn {
        first_short: vec![pod.into()],
        largest: gpus(4),
        ..Turn::default()
    }
}

/// How many parties each quota's machine is shown after one round: in its line, and aside.
fn shown(namespaces: Vec<Namespace>, turns: [(&str, Turn); 2]) -> [(usize, usize); 2] {
    let by_name = turns
        .iter()
        .map(|(quota, turn)| ((*quota).into(), turn.clone()));
    let mut queue = Queue::new(std::time::Duration::from_secs(45));
    let orders = queue.round(namespaces, by_name.collect(), Instant::default());
    turns.map(|(quota, _)| {
        let mut lines = orders.lines.iter();
        let (_, line) = lines.find(|(name, _)| name.as_str() == quota).unwrap();
        (line.parties.len(), line.aside.len())
    })
}

/// Another party may have this quota's share and wait for that one's.
#[test]
fn a_pod_that_is_owed_share_keeps_none_while_it_waits_in_another_quota() {
    for (owes, is_short) in [("large", "small"), ("small", "large")] {
        let owed = Turn {
            ready: vec!["urgent".into()],
            reclaimable: vec!["urgent".into()],
            reclaiming: vec!["urgent".into()],
            largest: gpus(4),
            ..Turn::default()
        };
        let urgent = waiting("urgent", 0, vec![quota("large", 5), quota("small", 4)]);
        let turns = [(owes, owed), (is_short, short_of_share("urgent"))];
        assert_eq!(shown(vec![urgent], turns), [(0, 1), (1, 0)]);
    }
}

#[test]
fn a_pod_that_waits_in_another_quota_hides_no_teammate_that_an_eviction_could_help() {
    let intern = waiting("intern", 0, vec![quota("company", 5), quota("interns", 4)]);
    let teammate = waiting("teammate", 1, vec![quota("company", 5)]);
    let all_is_pinned = Turn {
        reclaimable: vec!["intern".into()],
        largest: gpus(5),
        pinned_elsewhere: gpus(5),
        ..Turn::default()
    };
    let turns = [
        ("company", all_is_pinned),
        ("interns", short_of_share("intern")),
    ];
    assert_eq!(shown(vec![intern, teammate], turns), [(0, 2), (1, 0)]);
}
