//! A policy that answers at random, by the time of the question.

use std::path::Path;

use mesh_core::policy::{BUILT_IN, Hook, Module, PolicyChoice};
use mesh_policy_host::{Cache, cache::shipped};
use serde_json::json;

pub const NAME: &str = "random";
pub const COMPILED: &str = "compiled";
const ANSWERS: usize = 16;
const ANSWER_BYTES: usize = 128;

/// The settings name the hook's row of answers, by the letter after a tilde.
pub fn choice(hook: Hook) -> PolicyChoice {
    let row = Hook::ALL.iter().position(|it| *it == hook).unwrap() as u8;
    let settings = json!({"row": format!("~{}", char::from(b'a' + row))}).to_string();
    PolicyChoice { module: Module::Named(NAME.into()), settings }
}

/// The last of each row is no answer at all.
fn answers() -> String {
    let answer = |hook: Hook, number: usize| {
        let actions = hook.actions();
        // The first moves things on, for `pace`, and changes nothing for `judge` and `scale`.
        let action = actions[if number.is_multiple_of(3) { 0 } else { number % actions.len() }];
        let answer = json!({
            "action": action, "reason": "", "slots": 1 + number % 3, "seconds": 1,
            "replicas": number % 5, "node": format!("n{}", number % 6),
        });
        format!(
            "{:ANSWER_BYTES$}",
            if number + 1 < ANSWERS { answer.to_string() } else { "?".into() }
        )
    };
    Hook::ALL
        .iter()
        .copied()
        .flat_map(|hook| (0..ANSWERS).map(move |it| answer(hook, it)))
        .collect()
}

pub fn module() -> Vec<u8> {
    let answers = answers();
    let source = format!(
        r#"(module
            (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "clock_time_get" (func $time (param i32 i64 i32) (result i32)))
            (memory (export "memory") 2)
            (data (i32.const 1024) {answers:?})
            (func (export "_start") (local $at i32)
                (i32.store (i32.const 0) (local.tee $at (i32.const 65536)))
                (i32.store (i32.const 4) (i32.const 65536))
                (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)))
                (loop $seek
                    (local.set $at (i32.add (local.get $at) (i32.const 1)))
                    (br_if $seek (i32.ne (i32.load8_u (local.get $at)) (i32.const 0x7e))))
                (drop (call $time (i32.const 0) (i64.const 0) (i32.const 16)))
                (i32.store (i32.const 0) (i32.add (i32.const 1024) (i32.mul (i32.const {ANSWER_BYTES}) (i32.add
                    (i32.mul (i32.sub (i32.load8_u offset=1 (local.get $at)) (i32.const 0x61)) (i32.const {ANSWERS}))
                    (i32.rem_u (i32.wrap_i64 (i64.div_u (i64.load (i32.const 16)) (i64.const 10000000))) (i32.const {ANSWERS}))))))
                (i32.store (i32.const 4) (i32.const {ANSWER_BYTES}))
                (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))"#
    );
    wat::parse_str(source).unwrap()
}

/// A daemon would start a process to compile them.
pub fn compile_into(directory: &Path) {
    std::fs::create_dir(directory).unwrap();
    let cache = Cache::new(directory.into()).unwrap();
    for wasm in [shipped(BUILT_IN).unwrap(), &module()] {
        cache.compile_here(wasm).unwrap();
    }
}
