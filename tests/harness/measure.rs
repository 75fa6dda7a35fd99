//! What processes use, and summing up samples.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

fn kib_as_mib(pid: i32, file: &str, field: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let kib = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    kib.unwrap_or(0.0) / 1024.0
}

/// A figure of a process's memory, such as `VmRSS:`.
pub fn mib(pid: i32, field: &str) -> f64 {
    kib_as_mib(pid, "status", field)
}

/// In MiB, what `pids` would take on a host of their own: their own pages, and each program's once.
pub fn footprint(pids: &[i32]) -> f64 {
    let mut programs = BTreeMap::new();
    for pid in pids {
        let pages: &mut f64 =
            programs.entry(fs::read_link(format!("/proc/{pid}/exe")).ok()).or_default();
        *pages = pages.max(mib(*pid, "RssFile:"));
    }
    programs.values().sum::<f64>()
        + pids.iter().map(|pid| kib_as_mib(*pid, "smaps_rollup", "Pss_Anon:")).sum::<f64>()
}

pub fn cpu_time(pids: &[i32]) -> Duration {
    let clock = |pid: &i32| {
        nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(*pid)).ok()?.now().ok()
    };
    pids.iter().filter_map(clock).map(Duration::from).sum()
}

/// The percentage of one core that `pids` use over `window`.
pub fn cpu_percent(pids: &[i32], window: Duration) -> f64 {
    let before = cpu_time(pids);
    std::thread::sleep(window);
    100.0 * cpu_time(pids).saturating_sub(before).as_secs_f64() / window.as_secs_f64()
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let began = std::time::Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// The median and the range, to three figures.
pub fn summary(samples: impl IntoIterator<Item = f64>) -> String {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    let [median, least, most] = [samples.len() / 2, 0, samples.len() - 1].map(|at| samples[at]);
    let places = (2.0 - median.abs().max(1e-9).log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{median:.places$} ({least:.places$} to {most:.places$})")
}

/// Runs the parts of a benchmark that its arguments name, or else all.
pub fn run_chosen(parts: &[(&str, fn())]) {
    let is_named = |part: &str| std::env::args().any(|word| word == part);
    let all = !parts.iter().any(|(name, _)| is_named(name));
    parts.iter().filter(|(name, _)| all || is_named(name)).for_each(|(_, measure)| measure());
}

pub fn numbered_file(volume: &Path, file: usize) -> PathBuf {
    volume.join(format!("{}/{file}", file / 1000))
}

/// Writes `files` files of random `bytes` each.
pub fn fill(volume: &Path, files: usize, bytes: usize) {
    fill_with(volume, files, bytes, fastrand::fill);
}

pub fn fill_with(volume: &Path, files: usize, bytes: usize, next_chunk: impl Fn(&mut [u8])) {
    let mut chunk = vec![1; bytes.min(1 << 20)];
    for number in 0..files {
        let path = numbered_file(volume, number);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut file = std::fs::File::create(path).unwrap();
        for _ in 0..bytes / chunk.len() {
            next_chunk(&mut chunk);
            file.write_all(&chunk).unwrap();
        }
    }
}
