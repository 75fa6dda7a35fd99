//! A copy is the same as its original, whichever way it was made.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use mesh_core::codec;
use mesh_volume::{Sender, StandbyCopy, Writer, export, import, remove_all};
use mesh_wire::{
    standby::{Moment, Record, Version},
    volume::Change,
};
use rustix::fs::{FallocateFlags, FileType, Mode};
use tar::{EntryType, Header};
use tempfile::TempDir;

struct Trees(TempDir);

impl Trees {
    fn new() -> Self {
        let trees = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        ["from", "to"].iter().for_each(|it| fs::create_dir(trees.path(it)).unwrap());
        trees
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn ends(&self) -> (Sender, Writer) {
        (
            Sender::new(&self.path("from"), self.0.path()).unwrap(),
            Writer::new(&self.path("to")).unwrap(),
        )
    }

    #[track_caller]
    fn assert_alike(&self) {
        assert_eq!(survey(&self.path("from")), survey(&self.path("to")));
    }
}

impl Drop for Trees {
    fn drop(&mut self) {
        let _ = remove_all(self.0.path());
    }
}

/// Returns how many bytes of data it sent.
fn round((sender, writer): &mut (Sender, Writer), is_last: bool) -> usize {
    let mut sent = 0;
    let mut send = |change: Change| {
        sent += if let Change::Write { bytes, .. } = &change { bytes.len() } else { 0 };
        // Nothing here needs to outlast a crash.
        if matches!(change, Change::End) { Ok(()) } else { writer.apply(&change) }
    };
    sender.round(is_last, &mut send).unwrap();
    sent
}

fn paths(root: &Path) -> Vec<PathBuf> {
    let is_directory = root.symlink_metadata().unwrap().is_dir();
    let inner = is_directory.then(|| fs::read_dir(root).unwrap()).into_iter().flatten();
    let mut all =
        Vec::from_iter(inner.flat_map(|it| paths(&it.unwrap().path())).chain([root.into()]));
    all.sort();
    all
}

/// Everything that a copy must preserve, by path.
fn survey(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut first_names = BTreeMap::new();
    let describe = |path: PathBuf| {
        let (it, name) =
            (path.symlink_metadata().unwrap(), path.strip_prefix(root).unwrap().to_owned());
        let content = it.is_file().then(|| xxhash_rust::xxh3::xxh3_64(&fs::read(&path).unwrap()));
        let extended: BTreeMap<_, _> = xattr::list(&path)
            .unwrap()
            .map(|key| (key.clone(), xattr::get(&path, key).unwrap()))
            .collect();
        let first = first_names.entry(it.ino()).or_insert(name.clone());
        let facts = (
            it.mode(),
            it.uid(),
            it.gid(),
            it.mtime(),
            it.mtime_nsec(),
            content,
            fs::read_link(&path).ok(),
            first,
            extended,
        );
        (name, format!("{facts:?}"))
    };
    paths(root).into_iter().map(describe).collect()
}

fn populate(root: &Path) {
    let deep = root.join("a".repeat(120)).join("é \n");
    fs::create_dir_all(&deep).unwrap();
    fs::write(deep.join("file"), "text").unwrap();
    fs::write(root.join("empty"), "").unwrap();
    fs::hard_link(deep.join("file"), root.join("twin")).unwrap();
    symlink("/etc//./passwd", root.join("link")).unwrap();
    symlink("far/".repeat(40), root.join("long-link")).unwrap();
    rustix::fs::mknodat(rustix::fs::CWD, root.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let sparse = File::create(root.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 4 << 20).unwrap();
    sparse.set_len(8 << 20).unwrap();
    sparse.set_modified(UNIX_EPOCH - Duration::from_millis(1500)).unwrap();
    for path in [&deep, &root.join("twin"), &root.join("sparse")] {
        xattr::set(path, "user.plain", b"yes").unwrap();
        xattr::set(path, "user.binary", b"a\n\0b").unwrap();
    }
    fs::set_permissions(root.join("twin"), Permissions::from_mode(0o4511)).unwrap();
    fs::set_permissions(&deep, Permissions::from_mode(0o1555)).unwrap();
}

#[test]
fn every_kind_of_file_arrives_whole_by_a_move_and_by_an_archive() {
    for is_move in [true, false] {
        let trees = Trees::new();
        populate(&trees.path("from"));
        if is_move {
            let mut ends = trees.ends();
            [false, true].into_iter().for_each(|is_last| _ = round(&mut ends, is_last));
        } else {
            let mut archive = Vec::new();
            export(&trees.path("from"), &mut archive, || Ok(())).unwrap();
            import(&trees.path("to"), trees.0.path(), &archive[..]).unwrap();
        }
        trees.assert_alike();
        assert!(trees.path("to/sparse").metadata().unwrap().blocks() < 1024);
    }
}

#[test]
fn a_later_round_sends_only_the_blocks_that_changed_though_the_time_is_put_back() {
    let trees = Trees::new();
    fs::write(trees.path("from/table"), vec![1; 4 << 20]).unwrap();
    let mut ends = trees.ends();
    assert_eq!(round(&mut ends, false), 4 << 20);
    let file = File::options().write(true).open(trees.path("from/table")).unwrap();
    let before = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"new", 1 << 20).and_then(|()| file.set_modified(before)).unwrap();
    assert_eq!(round(&mut ends, true), 4 << 10);
    trees.assert_alike();
}

fn change_something(root: &Path, random: &mut fastrand::Rng) {
    let all = paths(root);
    let is_directory = |it: &&PathBuf| it.symlink_metadata().unwrap().is_dir();
    let directory = random.choice(Vec::from_iter(all.iter().filter(is_directory))).unwrap();
    let (new, old) =
        (directory.join(random.char('a'..='d').to_string()), random.choice(&all).unwrap());
    let open =
        |path: &Path| File::options().write(true).create(true).truncate(false).open(path).ok();
    let file =
        Some(old).filter(|it| it.symlink_metadata().unwrap().is_file()).and_then(|it| open(it));
    let (offset, length) = (random.u64(..300_000), random.u64(1..70_000));
    // Many of these fail, and change nothing.
    match (random.u8(..10), file) {
        (0, _) => _ = fs::create_dir(new),
        (1, _) if old != root => _ = remove_all(old),
        (2, _) if old != root => _ = fs::rename(old, new),
        (3, _) => _ = fs::hard_link(old, new),
        (4, _) => _ = symlink("/nowhere", new),
        (5, Some(file)) => file.set_len(offset).unwrap(),
        (6, Some(file)) => {
            _ = rustix::fs::fallocate(
                file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                offset,
                length,
            )
        }
        (7, _) if random.bool() => _ = xattr::set(old, "user.note", &[random.u8(..)]),
        (7, _) => _ = xattr::remove(old, "user.note"),
        (_, Some(file)) => {
            file.write_all_at(&vec![random.u8(..); length as usize], offset).unwrap()
        }
        (_, None) => _ = File::create_new(new),
    }
}

#[test]
fn after_any_changes_between_rounds_or_during_them_the_last_leaves_the_same_tree() {
    for seed in 0..12 {
        let (trees, mut random) = (Trees::new(), fastrand::Rng::with_seed(seed));
        let mut ends = trees.ends();
        for _ in 0..3 {
            (0..60).for_each(|_| change_something(&trees.path("from"), &mut random));
            let (sender, writer) = &mut ends;
            let mut send = |change: Change| {
                if random.u8(..8) == 0 {
                    change_something(&trees.path("from"), &mut random);
                }
                if matches!(change, Change::End) { Ok(()) } else { writer.apply(&change) }
            };
            sender.round(false, &mut send).unwrap();
        }
        round(&mut ends, true);
        trees.assert_alike();
    }
}

fn record(number: u64) -> Record {
    let (mesh, index, term, age, home, wall) = Default::default();
    let (version, received) =
        (Version { home, series: 1, number }, Moment { wall, monotonic: wall });
    Record { mesh, index, term, version, age, received }
}

fn changes_of(sender: &mut Sender) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut collect = |change| {
        changes.push(change);
        Ok(())
    };
    sender.round(false, &mut collect).unwrap();
    changes
}

#[test]
fn a_standby_has_all_of_a_round_or_none_wherever_the_power_fails() {
    for seed in 0..12 {
        let (trees, mut random) = (Trees::new(), fastrand::Rng::with_seed(seed));
        let [from, root, twin, scratch] = ["from", "to", "twin", ""].map(|it| trees.path(it));
        let (open, files) = (|root: &Path| StandbyCopy::open(root).unwrap(), root.join("files"));
        let (mut sender, mut twin_copy) = (Sender::new(&from, &scratch).unwrap(), open(&twin));
        for number in 0..5 {
            (0..60).for_each(|_| change_something(&from, &mut random));
            let mut copy = open(&root);
            if random.bool() {
                let signature = Sender::signature(&files, &scratch).unwrap();
                sender = Sender::resuming(&from, &scratch, signature).unwrap();
            }
            let (changes, before) = (changes_of(&mut sender), survey(&files));
            let again = || codec::decode(&codec::encode(&changes)).unwrap();
            copy.receive(again()).unwrap();
            twin_copy.receive(again()).unwrap();
            if number == 0 {
                assert_eq!(open(&root).record(), None);
                [&mut copy, &mut twin_copy]
                    .into_iter()
                    .for_each(|it| it.commit(record(0)).unwrap());
                continue;
            }

            drop(copy);
            assert_eq!((open(&root).record(), survey(&files)), (Some(record(number - 1)), before));

            // The twin commits the round, and this copy is left with the log and a part of it done.
            fs::hard_link(twin.join("round.partial"), root.join("round")).unwrap();
            twin_copy.commit(record(number)).unwrap();
            for _ in 0..2 {
                let mut writer = Writer::new(&files).unwrap();
                let done = &changes[..random.usize(..changes.len())];
                done.iter().for_each(|it| writer.apply(it).unwrap());
            }
            assert_eq!(
                (open(&root).record(), survey(&files)),
                (Some(record(number)), survey(&from))
            );
        }
    }
}

#[test]
fn a_new_session_sends_only_what_the_receiver_does_not_have() {
    let trees = Trees::new();
    let [from, to, scratch] = ["from", "to", ""].map(|it| trees.path(it));
    fs::write(from.join("file"), vec![7; 1 << 20]).unwrap();
    round(&mut trees.ends(), true);
    File::options()
        .write(true)
        .open(from.join("file"))
        .unwrap()
        .write_all_at(b"x", 70_000)
        .unwrap();
    let sender = Sender::resuming(&from, &scratch, Sender::signature(&to, &scratch).unwrap());
    assert_eq!(round(&mut (sender.unwrap(), Writer::new(&to).unwrap()), true), 4096);
    trees.assert_alike();
}

fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, path, target) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o777);
        [Header::set_uid, Header::set_gid, Header::set_size]
            .iter()
            .for_each(|set| set(&mut header, 0));
        header.set_cksum();
        builder.append(&header, &[][..]).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn no_archive_changes_anything_outside_its_volume() {
    use EntryType::{Block, Directory, Link, Regular, Symlink};
    let way_out = (Symlink, "out", "../from");
    for (entries, is_taken) in [
        (&[(Regular, "../from/kept", "")][..], false),
        (&[(Regular, "a/../../from/kept", "")], false),
        (&[(Directory, "..", "")], false),
        (&[way_out, (Regular, "out/kept", "")], false),
        (&[way_out, (Link, "twin", "out/kept")], false),
        (&[(Link, "twin", "../from/kept")], false),
        (&[(Directory, "out", ""), way_out], false),
        (&[(Block, "disk", "")], false),
        (&[way_out, (Directory, "out", ""), (Regular, "out/kept", "")], true),
        (&[(Symlink, "kept", "../from/kept"), (Regular, "kept", "")], true),
        (&[(Regular, "/from/kept", "")], true),
    ] {
        let trees = Trees::new();
        fs::write(trees.path("from/kept"), "text").unwrap();
        let before = survey(&trees.path("from"));
        let imported = import(&trees.path("to"), trees.0.path(), &archive(entries)[..]);
        assert_eq!(
            (imported.is_ok(), survey(&trees.path("from"))),
            (is_taken, before),
            "{entries:?}: {imported:?}"
        );
    }
}

#[test]
fn an_archive_that_is_cut_anywhere_is_refused() {
    let whole = archive(&[(EntryType::Regular, "a", ""), (EntryType::Regular, "b", "")]);
    for length in [0, 100, 512, 1024] {
        let trees = Trees::new();
        let error = import(&trees.path("to"), trees.0.path(), &whole[..length]).unwrap_err();
        assert!(error.to_string().contains("truncated"), "{length}: {error:#}");
    }
}
