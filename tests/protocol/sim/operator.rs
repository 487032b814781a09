//! What operators and accidents do to a fleet, and what a test reads back.

use std::sync::Arc;

use gpupact::protocol::*;

use super::{CREATE_DEADLINE, Fate, MS, SECOND, World, gpus, note};

impl World {
    /// A founded fleet whose home is the first site. Each site's share rests at its `resting`.
    pub fn founded(limit: i64, resting: &[i64]) -> Self {
        let mut world = World::new(1, resting.len(), 1, true);
        for (at, share) in resting.iter().enumerate() {
            world.apply_quota(at, limit, 0);
            world.set_policy(
                at,
                Policy {
                    resting: Some(gpus(*share)),
                    ..Policy::default()
                },
            );
        }
        world.settle();
        world
    }

    /// Long enough for the reservation time, a summary and a drift.
    pub fn settle(&mut self) {
        self.run(20 * SECOND);
    }

    pub fn configure(&mut self, at: usize, change: impl FnOnce(&mut Config)) {
        let before = self.clusters[at].config.clone();
        change(&mut self.clusters[at].config);
        if self.clusters[at].config != before {
            note!(
                self,
                "{} is given {:?}",
                self.clusters[at].member,
                self.clusters[at].config
            );
            self.announce_config(at);
        }
    }

    pub fn apply_quota(&mut self, at: usize, limit: i64, home: usize) {
        let home = self.clusters[home].member.site.clone();
        self.configure(at, |config| {
            let policy = config
                .quota
                .as_ref()
                .map(|quota| quota.policy)
                .unwrap_or_default();
            config.quota = Some(Quota {
                limit: gpus(limit),
                home,
                policy,
                budget: None,
                scope: Digest(1),
            });
        });
    }

    pub fn apply_everywhere(&mut self, limit: i64, home: usize) {
        for at in self.existing() {
            self.apply_quota(at, limit, home);
        }
    }

    pub fn set_policy(&mut self, at: usize, policy: Policy) {
        self.configure(at, |config| {
            config
                .quota
                .iter_mut()
                .for_each(|quota| quota.policy = policy)
        });
    }

    /// Sets, at one cluster, the `GpuSite` that has the name of `about`.
    pub fn list(&mut self, at: usize, about: usize, listing: Listing) {
        let site = self.clusters[about].member.site.clone();
        self.configure(at, |config| {
            drop(Arc::make_mut(&mut config.sites).insert(site, listing))
        });
    }

    pub fn list_everywhere(&mut self, about: usize, listing: Listing) {
        for at in self.existing() {
            self.list(at, about, listing.clone());
        }
    }

    pub fn retire(&mut self, about: usize) {
        self.list_everywhere(
            about,
            Listing {
                retired: true,
                cluster: None,
            },
        );
    }

    pub fn pin(&mut self, about: usize) {
        self.list_everywhere(
            about,
            Listing {
                retired: false,
                cluster: Some(self.clusters[about].member.cluster.clone()),
            },
        );
    }

    pub fn stop(&mut self, at: usize) {
        for id in self.running_at(at) {
            self.kill(id);
        }
    }

    /// The processes lose all that they had heard.
    pub fn restart(&mut self, at: usize) {
        self.stop(at);
        self.start(at);
    }

    /// Moves the wall clock of the processes that run now.
    pub fn set_clocks(&mut self, at: usize, by_millis: i64) {
        note!(
            self,
            "{} sets its clocks by {by_millis} ms",
            self.clusters[at].member
        );
        self.running_at(at)
            .into_iter()
            .for_each(|id| self.replicas[id].skew_millis += by_millis);
    }

    /// Lets time pass at once. No process may be running.
    pub fn skip(&mut self, span: super::Time) {
        assert!(self.running().is_empty());
        self.now += span;
    }

    pub fn delete_ledger(&mut self, at: usize) {
        note!(self, "{} loses its ledger", self.clusters[at].member);
        self.witness_loss(at);
        self.store(at, None, false);
    }

    /// The site loses its ledger, its `GpuUsage` and its memory, but not its pods.
    pub fn wipe(&mut self, at: usize) {
        self.stop(at);
        self.delete_ledger(at);
        self.clusters[at].usage = News::default();
        self.start(at);
    }

    /// Puts an earlier ledger back: as a backup tool does, or by rolling etcd back.
    pub fn restore(&mut self, at: usize, ledger: Option<Arc<Ledger>>, as_copy: bool) {
        note!(
            self,
            "{} is restored, as a copy: {as_copy}",
            self.clusters[at].member
        );
        self.witness_loss(at);
        if let Some(ledger) = ledger.as_ref().filter(|_| !as_copy) {
            self.excuse_rollback(at, ledger);
        }
        self.store(at, ledger, as_copy);
    }

    pub fn destroy(&mut self, at: usize) {
        note!(self, "{} is destroyed", self.clusters[at].member);
        self.stop(at);
        let cluster = &mut self.clusters[at];
        (cluster.exists, cluster.ledger) = (false, None);
        cluster.pods.clear();
        cluster.gated.clear();
    }

    /// A new, empty cluster with the same name and manifests.
    pub fn clone_cluster(&mut self, at: usize) -> usize {
        let cluster = &self.clusters[at];
        self.add_cluster(
            cluster.member.site.clone(),
            cluster.config.clone(),
            cluster.slots.len(),
        )
    }

    /// Writes `GpuUsage`: each row's totals, without its `given` and `taken`.
    pub fn write_usage(&mut self, at: usize) {
        let Some(id) = self.running_at(at).first().copied() else {
            return;
        };
        let table = self.process(id).machine.snapshot().table;
        self.clusters[at].usage = News {
            rows: table.rows().map(|row| Arc::new(row.recalled())).collect(),
            sums: Vec::new(),
            charter: None,
        };
    }

    /// A pod that no webhook saw.
    pub fn smuggle(&mut self, at: usize, gpus: Gpus) -> PodName {
        let name = format!("s{}", self.now);
        self.excuse_smuggling(at, name.as_str().into(), gpus);
        self.land(at, name.as_str().into(), name.as_str().into(), gpus, true);
        name.as_str().into()
    }

    /// Creates a bound pod, and waits until it is counted.
    pub fn create(&mut self, at: usize, count: i64) -> Result<PodName, Refusal> {
        let number = self.request(
            at,
            None,
            gpus(count),
            Fate::Lands {
                after: MS,
                bound: true,
            },
        );
        let verdict = self.verdict(number);
        self.run(100 * MS);
        verdict.map(|()| self.creates[number].name.clone())
    }

    pub fn verdict(&mut self, number: usize) -> Verdict {
        self.run_until(CREATE_DEADLINE, |world| {
            world.creates[number].answer.is_some()
        });
        self.creates[number]
            .answer
            .unwrap_or_else(|| panic!("p{number} got no answer"))
            .0
    }

    /// Creates 1-GPU pods at every site until each refuses. Returns what all pods then hold.
    pub fn fill(&mut self) -> i64 {
        for at in self.existing() {
            while !self.running_at(at).is_empty() && self.create(at, 1).is_ok() {}
        }
        self.held().units()
    }

    pub fn held(&self) -> Gpus {
        self.clusters
            .iter()
            .map(|cluster| cluster.held(self.second()))
            .sum()
    }

    pub fn row(&self, at: usize) -> &Row {
        self.clusters[at].row().expect("the site has no ledger")
    }

    pub fn charter(&self, at: usize) -> &Charter {
        self.clusters[at]
            .ledger
            .as_ref()
            .and_then(|ledger| ledger.charter.as_ref())
            .expect("the site has no charter")
    }

    pub fn snapshot(&self, at: usize) -> Snapshot {
        self.process(self.running_at(at)[0]).machine.snapshot()
    }

    pub fn table(&self, at: usize) -> Table {
        self.snapshot(at).table
    }

    /// In whole GPUs, for each cluster that exists.
    pub fn shares(&self) -> Vec<i64> {
        self.existing()
            .into_iter()
            .map(|at| {
                self.clusters[at]
                    .row()
                    .map_or(0, |row| row.account.share().units())
            })
            .collect()
    }
}

/// A failed test shows how it got there, and one that passed must have met the exceptions that it named.
impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.oracle.assert_met_all_expected();
        } else if let Some(trace) = &self.trace {
            eprintln!("{}", trace.join("\n"));
        }
    }
}
