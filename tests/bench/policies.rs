//! What a decision costs beside wasmtime's bare instantiate-and-call, and what a module costs a
//! node.
//!
//! Build the examples in `examples/policies`, then `cargo bench --bench policies`. Words after `--`
//! choose: `languages`, `several`, `python`.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../core/common.rs"]
mod common;
#[path = "../harness/mod.rs"]
mod harness;

use std::{path::PathBuf, sync::Arc, time::Instant};

use harness::{
    Mesh, Scratch,
    measure::{mib, run_chosen},
    until,
};
use mesh_core::{
    ids::{Digest, ServiceName},
    model::{ServiceSpec, Template},
    policy::{self, FailureQuestion, Hook, PaceQuestion, PolicyChoice, Question},
};
use mesh_policy_host::{
    Cache, Failures, Modules, Run, cache::shipped, decide, program, program::Program, sandbox,
    sandbox::Sandbox, values,
};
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
    run_chosen(&[("languages", languages), ("several", several), ("python", adding_python)]);
}

struct Shipped(Cache);

impl Modules for Shipped {
    async fn run(
        &self,
        name: &str,
        _: Option<Digest>,
        hook: Hook,
        question: &serde_json::Value,
    ) -> Run {
        self.0.shipped(name).await.unwrap().ask(hook, question.clone(), None).await
    }

    fn shipped_digest(&self, name: &str) -> Option<Digest> {
        self.0.shipped_digest(name)
    }
}

/// Whole `pace` decisions, as a node makes them.
fn several() {
    let dir = Scratch::new();
    let modules = Shipped(Cache::new(dir.path("")).unwrap());
    for name in ["canary", "deploy-window", "approval", "rules"] {
        modules.0.compile_here(shipped(name).unwrap()).unwrap();
    }
    let rule = |number| {
        let condition = format!(
            "facts.incident == 'on' || remaining > {number} && context.project.startsWith('prod')"
        );
        serde_json::json!({"if": condition, "action": "hold"})
    };
    let last = serde_json::json!({"if": "time.hour < 24", "action": "advance"});
    let rules = serde_json::json!({"rules": Vec::from_iter((1..10).map(rule).chain([last]))});
    let choice = |name: &str, settings| PolicyChoice {
        module: policy::Module::Named(name.into()),
        settings,
    };
    let plain = |name| choice(name, "{}".into());
    let catalog_with = |choices: Vec<PolicyChoice>| {
        let template = Template { command: vec!["a".into()], ..Template::default() };
        let mut spec = ServiceSpec {
            name: ServiceName::new("app", "web"),
            template,
            ..ServiceSpec::default()
        };
        spec.settings.policies.insert(Hook::Pace, choices[0].clone());
        spec.settings.more_policies.insert(Hook::Pace, choices[1..].into());
        common::deployed(vec![spec])
    };
    let catalogs = [
        vec![plain("canary")],
        ["canary", "deploy-window", "approval"].map(plain).into(),
        vec![choice("rules", rules.to_string())],
    ]
    .map(catalog_with);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..CALLS {
        for (catalog, times) in catalogs.iter().zip(&mut times) {
            let question =
                Question::Pace(PaceQuestion { total: 6, remaining: 6, ..Default::default() });
            let (service, began) = (common::service(catalog, "web"), Instant::now());
            let decision =
                runtime.block_on(decide(&modules, catalog, service, question, Failures::default()));
            times.push(began.elapsed().as_secs_f64() * 1e6);
            assert_eq!(decision.error, None);
        }
    }
    let [one, three, rules] =
        times.map(|mut it| *it.select_nth_unstable_by(CALLS / 2, f64::total_cmp).1);
    println!(
        "one policy {one:.0} µs; three {three:.0} µs, {:.2} x; ten rules {rules:.0} µs, {:.1} x",
        three / one,
        rules / one
    );
}

fn languages() {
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
