//! Faults that may come at any moment, and several at once.

use super::{clock, world::World};

impl World {
    /// Some seconds of faults and of commands.
    pub fn storm(&mut self) {
        let host = self.any_host();
        self.backups.push((host, self.hosts[host].disk.copy()));
        self.promises.calm_since = None;
        self.hosts.iter().for_each(|it| it.keepers.lock().is_unlucky = true);
        // In some the faults come fast, and in some each has time to tell.
        let rarity = self.random.choice([40, 100, 250]).unwrap();
        for _ in 0..self.random.u32(800..1600) {
            if self.chance(rarity) {
                self.inject_fault();
            }
            self.operate();
            self.tick();
        }
        if self.random.bool() {
            self.heal();
        }
    }

    fn inject_fault(&mut self) {
        let leads =
            |number: &usize| self.hosts[*number].replica().is_some_and(|it| it.leads_a_quorum());
        let leader = (0..self.hosts.len()).find(leads).filter(|_| self.random.bool());
        let number = leader.unwrap_or_else(|| self.any_host());
        let all = Vec::from_iter(self.hosts.iter().map(|it| it.ip()));
        let (host, random, network) = (&mut self.hosts[number], &mut self.random, &self.network);
        let (own, other) = (host.ip(), *random.choice(&all).unwrap());
        let fault = match random.u8(..26) {
            0..3 => {
                all.iter()
                    .flat_map(|it| [(own, *it), (*it, own)])
                    .for_each(|(a, b)| network.cut(a, b));
                "is cut off"
            }
            3 => {
                [(own, other), (other, own)]
                    .into_iter()
                    .take(random.usize(1..=2))
                    .for_each(|(a, b)| network.cut(a, b));
                "loses one link"
            }
            4 => {
                network.delay(own, random.u64(20..400));
                "has a slow network"
            }
            5 => {
                host.is_frozen = host.is_running();
                "has its daemon frozen"
            }
            6..9 => {
                host.kill_daemon();
                host.start_within(random.choice([0, 1000, 10_000]).unwrap());
                "has its daemon killed"
            }
            9 => {
                host.stop_daemon();
                "has its daemon stopped"
            }
            10 => {
                host.kill_every_process();
                "has every process killed"
            }
            11 => {
                host.lose_power();
                "loses power"
            }
            12 | 13 => {
                host.disk.fail_power_after(Some(random.u32(1..30)));
                "is about to lose power"
            }
            14 => {
                host.disk.set_full(true);
                "has a full disk"
            }
            15 => {
                host.disk_stalls_until = clock::now() + random.u64(..3000);
                "has a stalled disk"
            }
            16 => {
                host.gateway.kill();
                "has its gateway killed"
            }
            17 | 18 => return self.harm_keeper(number),
            19 => return self.compact_log(number),
            20 => return self.leave_behind(number),
            _ => return self.heal_host(number),
        };
        tracing::info!("*** {} {fault}", host.name);
    }

    /// Not a singleton's, as fencing counts on that.
    fn harm_keeper(&mut self, host: usize) {
        let mut keepers = self.hosts[host].keepers.lock();
        let tasks = keepers.live.values().filter_map(|it| it.assignment.as_ref());
        let tasks = Vec::from_iter(tasks.filter(|it| !it.template.singleton).map(|it| it.task));
        let (Some(task), is_killed) = (self.random.choice(tasks), self.random.bool()) else {
            return;
        };
        tracing::info!(
            "*** the keeper of {task} is {}",
            if is_killed { "killed" } else { "frozen" }
        );
        match is_killed {
            true => keepers.kill_keeper(task),
            false => keepers.live.get_mut(&task).unwrap().is_frozen = true,
        }
        drop(keepers);
        // A daemon that starts now finds it so.
        if self.random.bool() {
            self.hosts[host].kill_daemon();
            self.hosts[host].start_within(0);
        }
    }

    /// As after many changes, so that a node which is behind needs a snapshot.
    fn compact_log(&mut self, host: usize) {
        let Some(replica) = self.hosts[host].replica() else { return };
        tracing::info!("*** {} compacts its log", self.hosts[host].name);
        self.hosts[host].spawn(async move {
            let (mut metrics, applied) =
                (replica.metrics.clone(), replica.metrics.borrow().last_applied);
            replica.raft.trigger().snapshot().await.ok()?;
            metrics.wait_for(|it| it.snapshot >= applied).await.ok()?;
            replica.raft.trigger().purge_log(applied?.index).await.ok()
        });
    }

    /// It comes back in need of a snapshot, and may lose power as it takes one.
    fn leave_behind(&mut self, host: usize) {
        tracing::info!("*** {} is left behind", self.hosts[host].name);
        self.hosts[host].kill_daemon();
        self.history.write(&self.hosts, (host + 1) % self.hosts.len());
        self.run_for(200);
        (0..self.hosts.len()).for_each(|it| self.compact_log(it));
        self.run_for(200);
        self.hosts[host].start_within(0);
        let deadline = clock::now() + 1000;
        while self.hosts[host].replica().is_none() && clock::now() < deadline {
            self.tick();
        }
        self.hosts[host].disk.fail_power_after(Some(self.random.u32(1..30)));
    }

    fn heal_host(&mut self, number: usize) {
        let host = &mut self.hosts[number];
        tracing::info!("*** {} is healed", host.name);
        self.network.heal(host.ip());
        host.disk.set_full(false);
        host.keepers.lock().live.values_mut().for_each(|it| it.is_frozen = false);
        if host.disk.has_lost_power() {
            host.lose_power();
        }
        host.disk.fail_power_after(None);
        if let Some(why) = &host.refusal {
            let is_for_its_disk = ["no storage space", "the process is gone", "Previous I/O error"]
                .iter()
                .any(|it| why.contains(it));
            assert!(is_for_its_disk, "{} would not run: {why}", host.name);
        }
        host.is_frozen = false;
        host.start_within(500);
    }

    pub fn heal(&mut self) {
        (0..self.hosts.len()).for_each(|it| self.heal_host(it));
        self.hosts.iter().for_each(|it| it.keepers.lock().is_unlucky = false);
    }
}
