//! Measuring the whole host, including what meshnode does not run.

use std::{path::Path, time::Duration};

use mesh_core::{health::Disk, history::HostFigures};
use nix::sys::statvfs::statvfs;
use procfs::{Current, CurrentSI, KernelStats, Meminfo};

pub fn disk(path: &Path) -> Option<Disk> {
    let it = statvfs(path).ok()?;
    // The blocks that are reserved for root count as neither free nor used, as in `df`.
    let usable = it.blocks().saturating_sub(it.blocks_free()) + it.blocks_available();
    Some(Disk {
        path: path.display().to_string(),
        total_bytes: usable * it.fragment_size(),
        free_bytes: it.blocks_available() * it.fragment_size(),
        total_inodes: it.files(),
        free_inodes: it.files_available(),
    })
}

/// Also returns the CPU time since the boot. The caller turns that into the figure `cpu`.
pub fn figures(disk: &Disk) -> Option<(HostFigures, Duration)> {
    let (kernel, memory) = (KernelStats::current().ok()?, Meminfo::current().ok()?);
    let cpu = &kernel.total;
    let interrupts = cpu.irq_ms().into_iter().chain(cpu.softirq_ms()).sum::<u64>();
    let figures = HostFigures {
        cpu: 0,
        cpus: kernel.cpu_time.len() as u32,
        memory_bytes: memory.mem_total.saturating_sub(memory.mem_available?),
        memory_total_bytes: memory.mem_total,
        disk_bytes: disk.total_bytes - disk.free_bytes,
        disk_total_bytes: disk.total_bytes,
    };
    Some((
        figures,
        Duration::from_millis(cpu.user_ms() + cpu.nice_ms() + cpu.system_ms() + interrupts),
    ))
}
