//! A mirror sees the writes that a file's times do not show.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use mesh_volume::Mirror;
use nix::libc;

#[test]
#[allow(unsafe_code)]
fn a_file_that_is_mapped_for_writing_is_read_again_and_a_settled_one_is_not() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = |name: &str| directory.path().join(name);
    ["idle", "busy", "idle-copy", "busy-copy"]
        .iter()
        .for_each(|it| fs::create_dir(path(it)).unwrap());
    fs::write(path("busy/file"), [0; 4096]).unwrap();
    let file = File::options().read(true).write(true).open(path("busy/file")).unwrap();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: it maps the one page of a file that nothing shortens, and is never unmapped.
    let page = unsafe {
        libc::mmap(std::ptr::null_mut(), 4096, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
    };
    assert_ne!(page, libc::MAP_FAILED);
    // SAFETY: as above.
    let write = |byte| unsafe { page.cast::<u8>().write_volatile(byte) };
    write(1);
    fs::write(path("idle/file"), "text").unwrap();

    let mirror =
        |name: &str| Mirror::new(&path(name), &path(&format!("{name}-copy")), &path("")).unwrap();
    let (mut idle, mut busy, began) = (mirror("idle"), mirror("busy"), Instant::now());
    assert!(idle.round(None, &mut |_| true).unwrap().is_in_use);
    while idle.round(None, &mut |_| true).unwrap().is_in_use {
        assert!(began.elapsed() < Duration::from_secs(90), "the idle file never settles");
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(busy.round(None, &mut |_| true).unwrap().is_in_use);
    write(2);
    busy.round(Some(began + Duration::from_secs(900)), &mut |_| true).unwrap();
    assert_eq!(fs::read(path("busy-copy/file")).unwrap()[0], 2);
}
