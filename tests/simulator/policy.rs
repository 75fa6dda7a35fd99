//! A policy that answers at random, by the time of the question.
//!
//! It has a table with a row of answers for each hook, and one more row that always denies. The
//! letter after the last tilde in the question names the row.

use std::{ffi::OsString, fs, path::Path, sync::LazyLock};

use mesh_core::policy::{Action, BUILT_IN, Hook, Module, PolicyChoice};
use mesh_policy_host::{Cache, cache::shipped};
use serde_json::{Value, json};

pub const NAME: &str = "random";
pub const COMPILED: &str = "compiled";
/// A prime, so that a question that is repeated at a fixed interval gets every answer in turn.
const ANSWERS: usize = 17;
const ANSWER_BYTES: usize = 128;

fn row_name(row: usize) -> String {
    format!("~{}", char::from(b'a' + row as u8))
}

/// The settings that choose the row of `hook`.
pub fn row(hook: Hook) -> Value {
    json!({"row": row_name(Hook::ALL.iter().position(|it| *it == hook).unwrap())})
}

/// A value for a label. `admit` is told a service's labels after its own settings.
pub fn always_deny() -> String {
    row_name(Hook::ALL.len())
}

pub fn choice(hook: Hook) -> PolicyChoice {
    PolicyChoice { module: Module::Named(NAME.into()), settings: row(hook).to_string() }
}

fn answer(actions: &[Action], number: usize) -> String {
    // The first action is the likeliest: `pace` advances, `judge` waits and `scale` holds.
    let action = actions[if number.is_multiple_of(3) { 0 } else { number % actions.len() }];
    // An answer that only repeats the last is not recorded, so each has a memo of its own.
    let answer = json!({
        "action": action, "reason": "", "memo": number, "slots": 1 + number % 3, "seconds": 1,
        "replicas": number % 5, "node": format!("n{}", number % 6),
    });
    // The last of each row is invalid, so that the policy fails.
    let answer = if number + 1 < ANSWERS { answer.to_string() } else { "?".into() };
    format!("{answer:ANSWER_BYTES$}")
}

pub fn module() -> Vec<u8> {
    let rows = Hook::ALL.iter().map(|hook| match hook {
        Hook::Admit => &[Action::Allow, Action::Warn],
        _ => hook.actions(),
    });
    let rows = rows.chain([&[Action::Deny][..]]);
    let table: String = rows.flat_map(|row| (0..ANSWERS).map(|it| answer(row, it))).collect();
    let source = format!(
        r#"(module
            (import "wasi_snapshot_preview1" "fd_read"
                (func $read (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "fd_write"
                (func $write (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "clock_time_get"
                (func $time (param i32 i64 i32) (result i32)))
            (memory (export "memory") 2)
            (data (i32.const 1024) {table:?})
            (func (export "_start") (local $at i32) (local $row i32) (local $column i32)
                ;; Read the question into the second page, and search it from its end.
                (i32.store (i32.const 0) (i32.const 65536))
                (i32.store (i32.const 4) (i32.const 65536))
                (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)))
                (local.set $at (i32.add (i32.const 65536) (i32.load (i32.const 8))))
                (loop $seek
                    (local.set $at (i32.sub (local.get $at) (i32.const 1)))
                    (br_if $seek (i32.ne (i32.load8_u (local.get $at)) (i32.const 0x7e))))
                (local.set $row (i32.sub (i32.load8_u offset=1 (local.get $at)) (i32.const 0x61)))
                ;; The column changes every 10 ms.
                (drop (call $time (i32.const 0) (i64.const 0) (i32.const 16)))
                (local.set $column (i32.rem_u
                    (i32.wrap_i64 (i64.div_u (i64.load (i32.const 16)) (i64.const 10000000)))
                    (i32.const {ANSWERS})))
                (local.set $at
                    (i32.add (i32.mul (local.get $row) (i32.const {ANSWERS})) (local.get $column)))
                (i32.store (i32.const 0)
                    (i32.add (i32.const 1024) (i32.mul (local.get $at) (i32.const {ANSWER_BYTES}))))
                (i32.store (i32.const 4) (i32.const {ANSWER_BYTES}))
                (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))"#
    );
    wat::parse_str(source).unwrap()
}

/// A real daemon starts a process to compile a policy, which a simulated one cannot do.
pub fn compile_into(directory: &Path) {
    static FILES: LazyLock<Vec<(OsString, Vec<u8>)>> = LazyLock::new(|| {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::new(directory.path().into()).unwrap();
        for wasm in [shipped(BUILT_IN).unwrap(), &module()] {
            cache.compile_here(wasm).unwrap();
        }
        let files = fs::read_dir(&directory).unwrap().flatten();
        files.map(|it| (it.file_name(), fs::read(it.path()).unwrap())).collect()
    });
    fs::create_dir(directory).unwrap();
    FILES.iter().for_each(|(name, code)| fs::write(directory.join(name), code).unwrap());
}
