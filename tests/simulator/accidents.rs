//! What people do to a data directory. The promises allow for one such at a time, in a healthy mesh.

use super::{disk::Disk, host::Host, world::World};

impl World {
    pub fn accident(&mut self) {
        self.work_for(1000);
        self.until_logs_agree();
        let has_singleton = |it: &Host| it.keepers.lock().running().any(|it| it.template.singleton);
        let host = self.hosts.iter().position(has_singleton).filter(|_| self.random.bool());
        let (calm_since, host) =
            (self.promises.calm_since.take(), host.unwrap_or_else(|| self.any_host()));
        match self.random.u8(..7) {
            0 | 1 => self.restore(),
            2 => self.wipe(host),
            3 => self.start_copy_beside(host),
            4 | 5 => self.move_to_copy(host),
            _ => {
                self.promises.calm_since = calm_since;
                self.work_for(6000);
            }
        }
    }

    /// A voter that forgets what few others had acknowledged is more than a lost minority.
    fn until_logs_agree(&mut self) {
        self.until("every log is the same", 30_000, |world| {
            let ends = Vec::from_iter(
                world.hosts.iter().map(|it| it.replica().map(|it| it.last_log_index())),
            );
            ends.iter().all(|it| it.is_some() && *it == ends[0])
        });
    }

    fn work_for(&mut self, time: u64) {
        for _ in 0..time / 10 {
            self.operate();
            self.tick();
        }
    }

    /// With its tasks running on, or not.
    fn take_down(&mut self, host: usize, why: &str) {
        let (host, has_power) = (&mut self.hosts[host], self.random.bool());
        tracing::info!(
            "*** {} {why}, and its tasks {}",
            host.name,
            if has_power { "run on" } else { "end" }
        );
        if has_power { host.kill_daemon() } else { host.lose_power() }
    }

    fn restore(&mut self) {
        let recent = self.any_host();
        let backup = self.hosts[recent].disk.copy();
        let (host, backup) = match self.random.bool() {
            true => self.backups.swap_remove(0),
            false => (recent, backup),
        };
        self.history.write(&self.hosts, host);
        self.run_for(500);
        self.until_logs_agree();
        self.take_down(host, "is put back to an old copy");
        self.hosts[host].replace_store(backup);
        let pause = self.random.choice([0, 3000]).unwrap();
        self.hosts[host].start_within(pause);
        self.work_for(5000);
    }

    fn wipe(&mut self, host: usize) {
        self.take_down(host, "is wiped");
        self.hosts[host].replace_store(Disk::new());
        self.join_through(host, (host + 1) % self.hosts.len());
        self.hosts[host].start_within(3000);
        self.work_for(5000);
    }

    fn copy(&mut self, host: usize) -> usize {
        let copy = self.add_host(self.hosts[host].name.clone());
        self.hosts[copy].disk = self.hosts[host].disk.copy();
        self.hosts[copy].wall_offset = self.hosts[host].wall_offset;
        self.hosts[copy].start_within(0);
        copy
    }

    fn start_copy_beside(&mut self, host: usize) {
        tracing::info!("*** {} is cloned while it runs", self.hosts[host].name);
        let copy = self.copy(host);
        self.until("the copy refuses to run", 10_000, |it| it.hosts[copy].refusal.is_some());
        let refusal = self.hosts.remove(copy).refusal.unwrap();
        assert!(refusal.contains("is already running"), "{refusal}");
    }

    /// The original's tasks run on for a while, with no daemon.
    fn move_to_copy(&mut self, host: usize) {
        self.take_down(host, "moves to a copy");
        let copy = self.copy(host);
        self.hosts[host].is_abandoned = true;
        self.work_for(1000);
        if self.random.bool() {
            self.hosts[copy].kill_daemon();
            self.hosts[copy].start_within(0);
        }
        self.work_for(7000);
        self.until("every command is answered", 10_000, |it| it.history.is_quiet());
        self.hosts.swap(host, copy);
        self.hosts.remove(copy).lose_power();
    }
}
