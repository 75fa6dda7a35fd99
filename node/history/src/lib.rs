//! A node's history on disk. See [`mesh_core::history`].
//!
//! A file is a series of zstd frames, each with one [`Period`]. `minutes/HOUR.N` has minutes of
//! that hour, and `hours/HOUR.0` their sum, once the hour is over. A writer never appends to a file
//! that it did not begin, or after an error, so only the end of a file can be torn. Retention
//! deletes whole files.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use mesh_core::{
    codec,
    history::{Page, Period, Query, Step},
    time::Timestamp,
};
use mesh_os::data_dir::{create_private, write_durably};

/// Beyond this, the oldest minutes go early. Hours may take up to half of it.
const MAX_BYTES: u64 = 192 << 20;
/// A page ends with the hour that takes it past this.
const PAGE_BYTES: usize = 1 << 20;
/// Or past this many services' figures, wanted or not, so that one read does not hold up others.
const PAGE_FIGURES: usize = 200_000;
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Clone)]
pub struct Store {
    directory: PathBuf,
    max_bytes: u64,
}

/// The files of each hour, by its start.
type Files = BTreeMap<Timestamp, Vec<PathBuf>>;

impl Store {
    pub fn at(directory: PathBuf) -> Self {
        Self { directory, max_bytes: MAX_BYTES }
    }

    fn directory(&self, step: Step) -> PathBuf {
        self.directory.join(format!("{step}s"))
    }

    fn files(&self, step: Step) -> Files {
        let hour_of = |path: &Path| path.file_stem()?.to_str()?.parse().ok().map(Timestamp);
        let mut files = Files::new();
        for path in
            fs::read_dir(self.directory(step)).into_iter().flatten().flatten().map(|it| it.path())
        {
            if let Some(hour) = hour_of(&path) {
                files.entry(hour).or_default().push(path);
            }
        }
        files
    }

    /// When the last minute was written.
    pub fn written_at(&self) -> Option<SystemTime> {
        let (_, newest) = self.files(Step::Minute).pop_last()?;
        newest.iter().filter_map(|it| fs::metadata(it).ok()?.modified().ok()).max()
    }

    pub fn read(&self, query: &Query) -> Page {
        let mut files = self.files(Step::Minute);
        if query.step == Step::Hour {
            files.extend(self.files(Step::Hour));
        }
        let wanted = Step::Hour.floor(query.since)..=query.until;
        let (mut page, mut bytes, mut figures) = (Page::default(), 0, 0);
        for (hour, paths) in files.into_iter().filter(|(hour, _)| wanted.contains(hour)) {
            if bytes > PAGE_BYTES || figures > PAGE_FIGURES {
                return Page { next: Some(hour), ..page };
            }
            // Two daemons may each have written a part of one minute.
            let mut steps = BTreeMap::<_, Vec<_>>::new();
            for mut period in periods_in(&paths).filter(|it| query.covers(it.at)) {
                figures += period.services.len();
                query.narrow(&mut period);
                steps.entry(query.step.floor(period.at)).or_default().push(period);
            }
            for period in steps.into_iter().map(|(at, parts)| Period::merged(at, parts)) {
                bytes += codec::size_of(&period);
                page.periods.push(period);
            }
        }
        page
    }

    /// Sums up every hour other than `current`, unless that has been done.
    fn close_hours(&self, current: Timestamp) -> io::Result<()> {
        let closed = self.files(Step::Hour);
        for (hour, paths) in self.files(Step::Minute) {
            if hour != current && !closed.contains_key(&hour) {
                let path = self.directory(Step::Hour).join(format!("{}.0", hour.0));
                write_durably(&path, &frame(Period::merged(hour, periods_in(&paths)))?)?;
            }
        }
        Ok(())
    }

    /// Counts hours, and not their age, so that a clock that is set wrong deletes nothing.
    fn prune(&self) {
        let mut bytes = 0;
        for (step, limit) in [(Step::Hour, self.max_bytes / 2), (Step::Minute, self.max_bytes)] {
            let hours = step.kept_for().div_duration_f64(Step::Hour.length()) as usize;
            let mut is_full = false;
            for (newer, paths) in self.files(step).into_values().rev().enumerate() {
                let size: u64 = paths.iter().flat_map(fs::metadata).map(|it| it.len()).sum();
                is_full |= newer >= hours || bytes + size > limit;
                match is_full {
                    true => paths.iter().for_each(|it| _ = fs::remove_file(it)),
                    false => bytes += size,
                }
            }
        }
    }
}

fn frame(mut period: Period) -> io::Result<Vec<u8>> {
    period.services.iter_mut().for_each(|(_, it)| it.round_latencies());
    zstd::bulk::compress(&codec::encode(&period), COMPRESSION_LEVEL)
}

/// Each file's periods, up to the first that is damaged.
fn periods_in(paths: &[PathBuf]) -> impl Iterator<Item = Period> {
    paths.iter().flat_map(|path| {
        let (mut bytes, mut offset) = (Vec::new(), 0);
        let _ = File::open(path).and_then(|it| zstd::Decoder::new(it)?.read_to_end(&mut bytes));
        std::iter::from_fn(move || {
            let (period, length) = codec::decode_prefix(&bytes[offset..]).ok()?;
            offset += length;
            Some(period)
        })
    })
}

pub struct Writer {
    store: Store,
    /// With its hour.
    file: Option<(Timestamp, File)>,
}

impl Writer {
    pub fn new(store: Store) -> Self {
        Self { store, file: None }
    }

    /// It is not synced: a power cut may lose the last minute, which is not worth a disk's time.
    pub fn append(&mut self, minute: Period) -> io::Result<()> {
        let hour = Step::Hour.floor(minute.at);
        let mut file = match self.file.take().filter(|(it, _)| *it == hour) {
            Some((_, file)) => file,
            None => self.begin(hour)?,
        };
        file.write_all(&frame(minute)?)?;
        self.file = Some((hour, file));
        Ok(())
    }

    fn begin(&self, hour: Timestamp) -> io::Result<File> {
        let store = &self.store;
        [Step::Minute, Step::Hour]
            .into_iter()
            .try_for_each(|it| create_private(&store.directory(it)))?;
        store.close_hours(hour)?;
        store.prune();
        let earlier = store.files(Step::Minute).get(&hour).map_or(0, Vec::len);
        // The clock has been in another hour and come back, so this one was closed too soon.
        let closed = store.files(Step::Hour).remove(&hour).filter(|_| earlier > 0);
        closed.iter().flatten().try_for_each(fs::remove_file)?;
        File::create_new(store.directory(Step::Minute).join(format!("{}.{earlier}", hour.0)))
    }
}

#[cfg(test)]
mod tests {
    use mesh_core::{
        history::{Selection, ServiceFigures},
        ids::ServiceName,
    };

    use super::*;

    fn minute(number: u64, memory_kib: u64) -> Period {
        let figures = ServiceFigures {
            memory_kib: Some(memory_kib),
            restarts: Some(1),
            ..Default::default()
        };
        let services = ["db", "web"].map(|it| (ServiceName::new("app", it), figures.clone()));
        Period { at: Timestamp(number * 60_000), services: services.into(), ..Period::default() }
    }

    /// The minute, memory and restarts of each of `web`'s steps.
    fn read(store: &Store, step: Step) -> Vec<(u64, u64, u64)> {
        let of = Selection::Services { project: None, name: Some("web".into()) };
        let query = Query { since: Timestamp(0), until: Timestamp(u64::MAX), step, of };
        let row = |it: Period| {
            let [(_, web)] = &it.services[..] else { panic!("{it:?}") };
            (it.at.0 / 60_000, web.mean(web.memory_kib).unwrap(), web.restarts.unwrap())
        };
        store.read(&query).periods.into_iter().map(row).collect()
    }

    #[test]
    fn a_restart_and_a_torn_write_lose_only_what_was_being_written() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::at(directory.path().into());
        let mut writer = Writer::new(store.clone());
        [minute(58, 30), minute(59, 10)].into_iter().for_each(|it| writer.append(it).unwrap());
        writer.file.unwrap().1.write_all(&frame(minute(59, 99)).unwrap()[..20]).unwrap();

        let mut writer = Writer::new(store.clone());
        [minute(59, 10), minute(60, 7)].into_iter().for_each(|it| writer.append(it).unwrap());
        assert_eq!(read(&store, Step::Minute), [(58, 30, 1), (59, 10, 2), (60, 7, 1)]);
        assert_eq!(read(&store, Step::Hour), [(0, 20, 3), (60, 7, 1)]);
    }

    #[test]
    fn an_hour_goes_on_after_the_clock_has_been_elsewhere() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::at(directory.path().into());
        let mut writer = Writer::new(store.clone());
        [0, 600, 2, 60].into_iter().for_each(|it| writer.append(minute(it, 8)).unwrap());
        assert_eq!(read(&store, Step::Hour)[0], (0, 8, 2));
    }

    #[test]
    fn a_task_that_has_moved_counts_once_in_its_hour() {
        let share = |minutes: std::ops::Range<u64>| {
            Period::merged(Timestamp(0), minutes.map(|it| minute(it, 100))).services.remove(0).1
        };
        let mut sum = share(0..5);
        sum.add(&share(5..60));
        assert_eq!(sum.mean(sum.memory_kib), Some(100));
    }

    #[test]
    fn minutes_are_kept_for_two_days_and_hours_for_thirty_within_a_bound_in_bytes() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::at(directory.path().into());
        let mut writer = Writer::new(store.clone());
        (0..=730).for_each(|hour| writer.append(minute(hour * 60, 1)).unwrap());
        let first_hour = |step| read(&store, step)[0].0 / 60;
        assert_eq!([first_hour(Step::Minute), first_hour(Step::Hour)], [730 - 48, 730 - 720]);

        Store { max_bytes: 2000, ..store.clone() }.prune();
        let files =
            [Step::Minute, Step::Hour].into_iter().flat_map(|it| store.files(it).into_values());
        let bytes: u64 = files.flatten().map(|it| fs::metadata(it).unwrap().len()).sum();
        assert!((1500..=2000).contains(&bytes), "{bytes}");
        assert_eq!(read(&store, Step::Minute).last().unwrap().0, 730 * 60);
    }
}
