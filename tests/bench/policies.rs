//! What a decision costs beside wasmtime's bare instantiate-and-call, and what a module costs a
//! node.
//!
//! Build the examples in `examples/policies`, then `cargo bench --bench policies`.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{path::PathBuf, sync::Arc, time::Instant};

use harness::{Mesh, Scratch, measure::mib, until};
use mesh_core::policy::{FailureQuestion, Hook, Question};
use mesh_policy_host::{program, program::Program, sandbox, sandbox::Sandbox, values};
use wasmtime::{
    Engine, Module, component,
    component::{Component, Val, types::ComponentItem},
};

const CALLS: usize = 501;
const MODULES: [(&str, &str); 5] = [
    ("Rust", "two-strikes.wasm"),
    ("C", "c/policy.wasm"),
    ("Go", "go/policy.wasm"),
    ("Python", "python/policy.wasm"),
    ("JavaScript", "javascript/policy.wasm"),
];

fn example(file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../examples/policies", file].iter().collect()
}

fn main() {
    let (dir, engine) = (Scratch::new(), sandbox::engine().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let question =
        Question::OnFailure(FailureQuestion { failed: 2, total: 6, ..Default::default() });
    println!("one on-failure decision on a fresh instance; median of {CALLS}, taken in turns");
    for (language, file) in MODULES {
        dir.write(
            language,
            program::compile(&engine, &std::fs::read(example(file)).unwrap()).unwrap(),
        );
        let program = Arc::new(Program::load(&engine, &dir.path(language)).unwrap());
        let bare = bare_call(&engine, &dir.path(language), &question);
        let whole = || {
            let json = serde_json::to_value(&question).unwrap();
            std::hint::black_box(json.to_string());
            runtime.block_on(program.ask(Hook::OnFailure, json, None)).answer.unwrap();
        };
        let time = |call: &dyn Fn()| {
            let began = Instant::now();
            call();
            began.elapsed().as_secs_f64() * 1e6
        };
        let (bare, whole): (Vec<_>, Vec<_>) =
            (0..CALLS).map(|_| (time(&bare), time(&whole))).unzip();
        let [bare, whole] = [bare, whole]
            .map(|mut times| *times.select_nth_unstable_by(CALLS / 2, f64::total_cmp).1);
        println!("{language:10} bare {bare:7.0} µs, whole {whole:7.0} µs, {:.2} x", whole / bare);
    }
    adding_python();
}

/// wasmtime alone, with the same limits: the question is ready, and the answer is not read.
#[allow(unsafe_code)]
fn bare_call(engine: &Engine, compiled: &std::path::Path, question: &Question) -> Box<dyn Fn()> {
    let (engine, json) = (engine.clone(), serde_json::to_value(question).unwrap());
    // SAFETY: the file is machine code that this process has just made.
    let loaded = unsafe {
        Component::deserialize_file(&engine, compiled)
            .map_err(|_| Module::deserialize_file(&engine, compiled))
    };
    match loaded {
        Ok(component) => {
            let mut linker = component::Linker::new(&engine);
            wasmtime_wasi::p2::add_to_linker_sync(&mut linker).unwrap();
            let prepared = linker.instantiate_pre(&component).unwrap();
            let interface = component.get_export_index(None, "mesh:policy/on-failure@2.0.0");
            let Some((ComponentItem::ComponentFunc(kind), index)) =
                component.get_export(interface.as_ref(), "decide")
            else {
                panic!()
            };
            let arguments = [values::Shape::of(&kind.params().next().unwrap().1)
                .unwrap()
                .value(&json)
                .unwrap()];
            Box::new(move || {
                let mut store = Sandbox::store(&engine, 0, Vec::new()).unwrap();
                let function =
                    prepared.instantiate(&mut store).unwrap().get_func(&mut store, index).unwrap();
                function.call(&mut store, &arguments, &mut [Val::Bool(false)]).unwrap();
            })
        }
        Err(module) => {
            let mut linker = wasmtime::Linker::new(&engine);
            wasmtime_wasi::p1::add_to_linker_sync(&mut linker, Sandbox::wasi).unwrap();
            let (prepared, input) =
                (linker.instantiate_pre(&module.unwrap()).unwrap(), json.to_string());
            Box::new(move || {
                let mut store = Sandbox::store(&engine, 0, input.clone().into()).unwrap();
                let start = prepared
                    .instantiate(&mut store)
                    .unwrap()
                    .get_typed_func::<(), ()>(&mut store, "_start");
                // Go ends by exiting, which is an error to wasmtime even with status 0.
                let _ = start.unwrap().call(&mut store, ());
                assert!(!store.data().stdout.contents().is_empty());
            })
        }
    }
}

fn adding_python() {
    let mesh = Mesh::of(3);
    mesh.deploy("v1", "", &serde_json::json!({"restart": "no"})).ok();
    let resident = || [0, 1, 2].map(|node| mib(mesh.pid(node), "VmRSS:"));
    let (before, mut suspicions) = (resident(), 0);
    let adding =
        mesh.spawn(&format!("policy add python {}", example("python/policy.wasm").display()));
    until("every node has compiled it", || {
        suspicions += mesh.nodes().iter().filter(|node| node["state"] != "alive").count();
        let compiled = |node| {
            std::fs::read_dir(mesh.dir.path(&format!("n{node}/compiled"))).unwrap().flatten()
        };
        (0..3).all(|node| {
            compiled(node).filter(|it| !it.file_name().to_string_lossy().starts_with('.')).count()
                == 2
        })
    });
    adding.finish().ok();
    mesh.run("policy default on-failure python").ok();
    mesh.deploy("v2", "crash", &serde_json::json!({"restart": "no"})).exits(4);
    let growth: Vec<_> = resident()
        .iter()
        .zip(before)
        .map(|(after, before)| format!("{:.1}", after - before))
        .collect();
    println!(
        "adding the Python policy, and one decision: each daemon grew by {growth:?} MiB; \
         suspicions seen: {suspicions}"
    );
}
