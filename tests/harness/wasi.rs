//! Policies written on the spot.

/// A WASI command whose `_start` is `body`, with `text` at address 64 and `$print` to write it.
pub fn command(body: &str, text: &str) -> Vec<u8> {
    let source = format!(
        r#"(module
            (import "wasi_snapshot_preview1" "fd_write"
                (func $write (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "poll_oneoff"
                (func $poll (param i32 i32 i32 i32) (result i32)))
            (memory (export "memory") 1)
            (data (i32.const 64) {text:?})
            (func $print
                (i32.store (i32.const 0) (i32.const 64))
                (i32.store (i32.const 4) (i32.const {}))
                (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))
            (func (export "_start") {body}))"#,
        text.len()
    );
    wat::parse_str(source).unwrap()
}

/// One that gives `answer` to every question.
pub fn answering(answer: serde_json::Value) -> Vec<u8> {
    command("(call $print)", &answer.to_string())
}

/// Waits an hour.
pub const SLEEP: &str = "(i64.store (i32.const 1048) (i64.const 3600000000000)) (i32.store \
    (i32.const 1040) (i32.const 1))
        (drop (call $poll (i32.const 1024) (i32.const 2048) (i32.const 1) (i32.const 8)))";
