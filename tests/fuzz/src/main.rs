#![no_main]

use std::sync::LazyLock;

static READER: LazyLock<mesh_fuzz::Reader> = LazyLock::new(|| {
    mesh_fuzz::reader(&std::env::var("READER").expect("READER names the one to fuzz"))
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| READER(input));
