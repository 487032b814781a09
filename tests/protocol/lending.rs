//! Shares, and how they move.

use gpupact::protocol::*;

use crate::sim::*;

const LANDS: Fate = Fate::Lands {
    after: MS,
    bound: true,
};

fn set_policies(world: &mut World, policies: &[(i64, Option<i64>, Option<i64>)]) {
    for (at, (min, max, resting)) in policies.iter().enumerate() {
        world.set_policy(
            at,
            Policy {
                min: gpus(*min),
                max: max.map(gpus),
                resting: resting.map(gpus),
            },
        );
    }
    world.settle();
}

#[test]
fn checking_only_the_merged_count_reaches_8_and_shares_cannot() {
    let mut world = World::founded(6, &[4, 2]);
    world.create(0, 3).unwrap();
    world.create(1, 1).unwrap();
    world.set_wires(0, 1, Wire::Cut);

    // Each site reads 4 of 6, so by the count alone each has room for 2.
    let by_count = [0, 1]
        .into_iter()
        .filter(|at| world.snapshot(*at).in_use() + gpus(2) <= gpus(6))
        .count();
    assert_eq!(world.held() + gpus(2 * by_count as i64), gpus(8));

    world.run(10 * MS);
    assert_eq!(
        [0, 1].map(|at| world.create(at, 2)),
        [Err(Refusal::Short), Err(Refusal::Short)]
    );
    assert_eq!(world.fill(), 6);
}

#[test]
fn one_pod_gathers_the_whole_quota_through_a_relay() {
    let mut world = World::founded(6, &[2, 2, 2]);
    world.set_wires(0, 2, Wire::Cut);
    world.run(3 * SECOND);
    world.create(2, 6).unwrap();
    assert_eq!(world.shares(), [0, 0, 6]);
}

#[test]
fn of_two_pods_that_need_each_others_last_gpu_the_older_wins() {
    for older in [0, 1] {
        let mut world = World::founded(2, &[1, 1]);
        world.set_wires(0, 1, Wire::Slow(100 * MS));
        let first = world.request(older, None, gpus(2), LANDS);
        world.run(5 * MS);
        let second = world.request(1 - older, None, gpus(2), LANDS);
        assert_eq!(
            [first, second].map(|number| world.verdict(number)),
            [Ok(()), Err(Refusal::Short)]
        );
    }
}

#[test]
fn creates_that_race_everywhere_admit_exactly_the_limit() {
    for seed in 0..40 {
        let mut world = World::new(seed, 3, 1 + seed as usize % 2, true);
        world.apply_everywhere(7, 0);
        world.run(3 * SECOND);
        let racers: Vec<usize> = (0..12)
            .map(|turn| world.request([0, 1, 2, 2, 2, 2][turn % 6], None, gpus(1), LANDS))
            .collect();
        assert_eq!(
            racers
                .into_iter()
                .filter(|number| world.verdict(*number).is_ok())
                .count(),
            7,
            "seed {seed}"
        );
    }
}

#[test]
fn a_donor_that_has_just_gone_silent_is_passed_over_for_one_that_answers() {
    let mut world = World::founded(6, &[4, 2, 0]);
    world.surround(0, Wire::Silent);
    assert!(world.create(2, 2).is_ok());
}

#[test]
fn a_refusal_waits_for_a_silent_donor_only_until_it_is_known_to_be_silent() {
    let mut world = World::founded(6, &[6, 0]);
    world.surround(0, Wire::Silent);
    assert_eq!(world.create(1, 1), Err(Refusal::TimedOut));
    world.run(5 * SECOND);
    let number = world.request(1, None, gpus(1), LANDS);
    assert_eq!(
        world.creates[number].answer,
        Some((Err(Refusal::Short), world.now))
    );
}

#[test]
fn min_is_never_lent_to_a_pod_and_max_is_never_passed() {
    let mut world = World::founded(6, &[2, 2, 2]);
    set_policies(
        &mut world,
        &[(2, None, None), (0, None, None), (0, Some(1), None)],
    );
    assert_eq!(world.create(2, 2), Err(Refusal::SiteMax));
    assert_eq!(world.create(1, 5), Err(Refusal::Short));
    world.create(1, 4).unwrap();
    world.surround(0, Wire::Cut);
    assert!(world.create(0, 2).is_ok());
}

#[test]
fn a_debt_comes_before_min_and_min_before_a_resting_share() {
    let mut world = World::founded(4, &[4, 0, 0]);
    let pods = [
        world.create(0, 2).unwrap(),
        world.create(0, 1).unwrap(),
        world.create(0, 1).unwrap(),
    ];
    world.oracle().expect(Exception::Unadmitted, gpus(2));
    world.smuggle(2, gpus(2));
    set_policies(
        &mut world,
        &[(0, None, Some(4)), (1, None, Some(1)), (0, None, Some(0))],
    );
    let shares = pods.map(|pod| {
        world.delete_pod(0, &pod);
        world.run(3 * SECOND);
        world.shares()
    });
    assert_eq!(shares, [[2, 0, 2], [1, 1, 2], [1, 1, 2]]);
}

#[test]
fn freed_share_goes_to_a_standing_debt_in_the_write_that_frees_it() {
    let mut world = World::founded(2, &[2, 0]);
    let pod = world.create(0, 2).unwrap();
    world.oracle().expect(Exception::Unadmitted, gpus(1));
    world.smuggle(1, gpus(1));
    world.run(SECOND);
    world.delete_pod(0, &pod);
    assert!(world.run_until(SECOND, |world| world.row(0).account.in_use() == Gpus::ZERO));
    assert_eq!(world.row(0).account.share(), gpus(1));
}

#[test]
fn a_raised_resting_share_gets_only_what_is_idle_until_the_other_site_drains() {
    let mut world = World::founded(8, &[8, 0]);
    let pod = world.create(0, 6).unwrap();
    set_policies(&mut world, &[(0, None, Some(2)), (0, None, Some(6))]);
    assert_eq!(world.shares(), [6, 2]);
    world.finish_pod(0, &pod);
    world.settle();
    assert_eq!(world.shares(), [2, 6]);
}

#[test]
fn idle_share_spreads_evenly_then_follows_recent_use_then_rests() {
    let mut world = World::founded(9, &[9, 0, 0]);
    set_policies(&mut world, &[(0, None, None); 3]);
    assert_eq!(world.shares(), [3, 3, 3]);
    let pod = world.create(2, 6).unwrap();
    world.delete_pod(2, &pod);
    world.settle();
    assert_eq!(world.shares(), [1, 1, 7]);
    let writes = world.oracles[0].writes;
    world.run(600 * SECOND);
    assert_eq!(world.oracles[0].writes, writes);
}

#[test]
fn deleting_the_quota_at_a_site_makes_its_share_lendable_and_keeps_its_history() {
    let mut world = World::founded(6, &[2, 4]);
    world.create(1, 4).unwrap();
    world.run(10 * SECOND);
    world.oracle().expect(Exception::Unadmitted, gpus(4));
    world.configure(1, |config| config.quota = None);
    world.run(SECOND);
    world.create(0, 6).unwrap();
    assert_eq!(
        world
            .table(0)
            .row(&world.row(1).key)
            .unwrap()
            .statement
            .time
            .total(),
        GpuTime::whole(40)
    );
}

#[test]
fn a_site_cut_off_for_an_hour_catches_up_in_one_exchange() {
    let mut world = World::founded(6, &[2, 2, 2]);
    world.trace = None;
    world.surround(2, Wire::Cut);
    let mut used = GpuTime::ZERO;
    for minute in 0..60 {
        let pod = world.create(minute % 3, 2).unwrap();
        world.run(60 * SECOND);
        used += gpus(2)
            .during(world.second() - world.clusters[minute % 3].pods[&pod].pod.bound.unwrap());
        world.delete_pod(minute % 3, &pod);
    }
    world.run(5 * SECOND);
    assert_ne!(world.table(2), world.table(0));

    let rows = world.network.rows;
    world.set_wires(0, 2, Wire::Slow(100 * MS));
    // Summary, inventory, update: three one-way trips, however much has happened.
    world.run(305 * MS);
    assert_eq!(world.table(2), world.table(0));
    assert_eq!(world.table(2).time(), used);
    assert!(
        world.network.rows - rows <= 7,
        "{} rows travelled",
        world.network.rows - rows
    );
}

#[test]
fn a_drained_site_keeps_nothing_that_no_other_asks_for_and_still_borrows() {
    let mut world = World::founded(7, &[1, 1, 5]);
    let half = Gpus::from_milli(500);
    let number = world.request(2, None, half, LANDS);
    world.verdict(number).unwrap();
    world.edit_quota(2, |quota| quota.policy = quota.policy.drained());
    world.settle();
    assert_eq!(world.row(2).account.share(), half);

    let pod = world.create(2, 6).unwrap();
    world.delete_pod(2, &pod);
    world.settle();
    assert_eq!(world.row(2).account.share(), half);
    world.surround(2, Wire::Cut);
    world.settle();
    world.create(0, 6).expect("nothing is stranded");
}

#[test]
fn share_stays_put_when_every_site_is_drained() {
    let mut world = World::founded(4, &[2, 2]);
    set_policies(&mut world, &[(0, None, Some(0)), (0, None, Some(0))]);
    let writes = world.oracles[0].writes;
    world.settle();
    assert_eq!(world.oracles[0].writes, writes);
    assert_eq!(world.shares().iter().sum::<i64>(), 4);
}
