//! A compiled policy. It is checked against the contract once, and instantiated for each question.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mesh_core::{
    policy::{Answer, Hook, MAX_REASON_BYTES},
    text,
};
use serde_json::Value as Json;
use wasmtime::{
    Engine, Module, Precompiled, Store, Trap, component,
    component::{Component, ComponentExportIndex, Val, types::ComponentItem},
};
use wasmtime_wasi::I32Exit;

use crate::{
    contract,
    sandbox::{self, OUTPUT_BYTES, Sandbox, flatten},
    values::{self, Shape},
};

const PACKAGE: &str = "mesh:policy";
/// How much of what a policy prints is kept with its decision.
const KEPT_OUTPUT_BYTES: usize = 4096;

pub struct Program {
    engine: Engine,
    form: Form,
}

enum Form {
    Component {
        instance: component::InstancePre<Sandbox>,
        hooks: BTreeMap<Hook, Export>,
        uses_wasi: bool,
    },
    /// A WASI command cannot declare its hooks, so it is assumed to have all of them.
    Command(wasmtime::InstancePre<Sandbox>),
}

struct Export {
    function: ComponentExportIndex,
    question: &'static Shape,
    is_first_version: bool,
}

pub struct Run {
    pub answer: Result<Answer, String>,
    pub output: String,
}

impl Run {
    pub fn failed(why: impl Into<String>) -> Self {
        Self { answer: Err(why.into()), output: String::new() }
    }
}

/// Compiles any accepted form of policy to what [`Program::load`] reads.
pub fn compile(engine: &Engine, wasm: &[u8]) -> Result<Vec<u8>> {
    let compiled = match wasm {
        [0, b'a', b's', b'm', _, _, 1, 0, ..] => engine.precompile_component(wasm),
        [0, b'a', b's', b'm', ..] => match wrap(wasm)? {
            Some(component) => engine.precompile_component(&component),
            None => engine.precompile_module(wasm),
        },
        _ => bail!("the file is not a WASM module"),
    };
    compiled.map_err(|error| anyhow!("the module is not valid WASM: {error:#}"))
}

/// Turns a core module with wit-bindgen's metadata, as `cargo build` produces, into a component.
fn wrap(module: &[u8]) -> Result<Option<Vec<u8>>> {
    let (described, _) =
        wit_component::metadata::decode(module).context("the module is not valid WASM")?;
    if described.is_none() {
        return Ok(None);
    }
    let wrapped = wit_component::ComponentEncoder::default()
        .validate(true)
        .module(module)
        .and_then(|mut it| it.encode());
    wrapped.map(Some).context(
        "the module cannot be turned into a component; build it for wasm32-unknown-unknown or \
         wasm32-wasip2",
    )
}

impl Program {
    /// Maps a file that [`compile`] made.
    #[allow(unsafe_code)]
    pub fn load(engine: &Engine, path: &Path) -> Result<Self> {
        let form = if Engine::detect_precompiled_file(path).map_err(flatten)?
            == Some(Precompiled::Component)
        {
            // SAFETY: the file is run as machine code, so it must be trusted. It is meshnode's own
            // output, in a private directory, and is never changed once written.
            let component =
                unsafe { Component::deserialize_file(engine, path) }.map_err(flatten)?;
            link_component(engine, &component)?
        } else {
            // SAFETY: as above.
            let module = unsafe { Module::deserialize_file(engine, path) };
            link_command(engine, &module.map_err(flatten)?)?
        };
        Ok(Self { engine: engine.clone(), form })
    }

    pub fn is_command(&self) -> bool {
        matches!(self.form, Form::Command(_))
    }

    pub fn hooks(&self) -> Vec<Hook> {
        match &self.form {
            Form::Component { hooks, .. } => hooks.keys().copied().collect(),
            Form::Command(_) => Hook::ALL.into(),
        }
    }

    /// The hooks to store in the catalog. A command is stored with only those of format level 1,
    /// which stand for all, so that adding one does not raise the mesh's level.
    pub fn recorded_hooks(&self) -> Vec<Hook> {
        self.hooks()
            .into_iter()
            .filter(|it| !self.is_command() || it.is_of_first_contract())
            .collect()
    }

    /// Whether any hook is of contract 2.0.0, which a mesh may store only from format level 2.
    pub fn needs_second_contract(&self) -> bool {
        let Form::Component { hooks, .. } = &self.form else { return false };
        hooks.values().any(|it| !it.is_first_version)
    }

    /// Runs on a blocking thread, so that no policy can hold up an actor. `permit` is held, and the
    /// deadline kept, until the run ends, even if the caller goes away.
    pub async fn ask(
        self: &std::sync::Arc<Self>,
        hook: Hook,
        question: Json,
        permit: Option<tokio::sync::OwnedSemaphorePermit>,
    ) -> Run {
        const TICK: Duration = Duration::from_millis(100);
        let (program, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let engine = self.engine.clone();
        let ticker = tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                // Makes every running policy check its deadline.
                engine.increment_epoch();
            }
        });
        let running = tokio::task::spawn_blocking(move || {
            let run = runtime.block_on(program.run(hook, &question));
            ticker.abort();
            drop(permit);
            run
        });
        running.await.unwrap_or_else(|error| Run::failed(error.to_string()))
    }

    async fn run(&self, hook: Hook, question: &Json) -> Run {
        let is_command = self.is_command();
        let stdin = if is_command { format!("{question}\n").into_bytes() } else { Vec::new() };
        let now_ms = question["context"]["now_ms"].as_u64().unwrap_or(0);
        let mut store = match Sandbox::store(&self.engine, now_ms, stdin) {
            Ok(store) => store,
            Err(error) => return Run::failed(format!("{error:#}")),
        };
        let called =
            tokio::time::timeout(sandbox::TIME, self.call(&mut store, hook, question)).await;
        let called = called.unwrap_or_else(|_| Err(Trap::Interrupt.into()));
        let (stdout, stderr) = (store.data().stdout.contents(), store.data().stderr.contents());
        let reason = called.as_ref().ok().and_then(|it| it.as_ref()?["reason"].as_str());
        let longest = stdout.len().max(stderr.len()).max(reason.map_or(0, str::len));
        let answer = match called {
            _ if longest > OUTPUT_BYTES => {
                Err(format!("the policy's output is over the limit of {} KiB", OUTPUT_BYTES >> 10))
            }
            Err(error) => Err(explain(&error)),
            Ok(Some(json)) => Answer::read(hook, json),
            Ok(None) => serde_json::from_slice(&stdout)
                .map_err(|error| format!("the policy's output is not one JSON answer: {error}"))
                .and_then(|json| Answer::read(hook, json)),
        };
        let printed =
            if is_command && answer.is_ok() { stderr.to_vec() } else { [stdout, stderr].concat() };
        Run { answer, output: text::clip(&String::from_utf8_lossy(&printed), KEPT_OUTPUT_BYTES) }
    }

    /// Returns a component's answer. A command writes its answer to standard output instead.
    async fn call(
        &self,
        store: &mut Store<Sandbox>,
        hook: Hook,
        question: &Json,
    ) -> wasmtime::Result<Option<Json>> {
        let (instance, hooks, uses_wasi) = match &self.form {
            Form::Component { instance, hooks, uses_wasi } => (instance, hooks, *uses_wasi),
            Form::Command(instance) => {
                let instance = instance.instantiate_async(&mut *store).await?;
                let start = instance.get_typed_func::<(), ()>(&mut *store, "_start")?;
                return match start.call_async(store, ()).await {
                    Err(error) if !matches!(error.downcast_ref(), Some(I32Exit(0))) => Err(error),
                    _ => Ok(None),
                };
            }
        };
        let missing = || wasmtime::format_err!("the policy has no {hook} hook");
        let export = hooks.get(&hook).ok_or_else(missing)?;
        let question = export.question.value(question);
        let arguments = [question.map_err(|error| wasmtime::format_err!("{error:#}"))?];
        let mut results = [Val::Bool(false)];
        // An async call needs its own stack. Only WASI needs one, to interrupt a sleeping policy.
        if uses_wasi {
            let instance = instance.instantiate_async(&mut *store).await?;
            let function = instance.get_func(&mut *store, export.function).ok_or_else(missing)?;
            function.call_async(store, &arguments, &mut results).await?;
        } else {
            let function =
                instance.instantiate(&mut *store)?.get_func(&mut *store, export.function);
            function.ok_or_else(missing)?.call(store, &arguments, &mut results)?;
        }
        let [answer] = results;
        Ok(Some(values::to_json(answer)))
    }
}

fn link_component(engine: &Engine, component: &Component) -> Result<Form> {
    let kind = component.component_type();
    let mut hooks = BTreeMap::new();
    for (name, _) in kind.exports(engine) {
        let Some(interface) = name.strip_prefix(PACKAGE).and_then(|rest| rest.strip_prefix('/'))
        else {
            continue;
        };
        let (hook, version) = interface.split_once('@').unwrap_or((interface, "with no version"));
        let supported = contract::VERSIONS.map(|(version, _)| version);
        ensure!(
            supported.contains(&version),
            "the module needs contract {PACKAGE} {version}, but this meshnode supports {}; \
             rebuild it with the files from `meshnode policy new`",
            supported.join(" and ")
        );
        let Ok(hook) = hook.parse::<Hook>() else { continue };
        let export = find_export(component, name, hook, version).with_context(|| {
            format!(
                "the module's {hook} hook differs from contract {PACKAGE}@{version}; rebuild it \
                 with an unmodified WIT file"
            )
        })?;
        hooks.insert(hook, export);
    }
    ensure!(!hooks.is_empty(), "the module exports no hook of {PACKAGE}");
    let uses_wasi = kind.imports(engine).any(|(name, _)| name.starts_with("wasi:"));
    let mut linker = component::Linker::new(engine);
    if uses_wasi {
        wasmtime_wasi::p2::add_to_linker_async(&mut linker).map_err(flatten)?;
    }
    let instance = linker.instantiate_pre(component).map_err(unsupported_import)?;
    Ok(Form::Component { instance, hooks, uses_wasi })
}

/// `None` unless the exported function has exactly the types that the contract gives it.
fn find_export(
    component: &Component,
    interface: &str,
    hook: Hook,
    version: &str,
) -> Option<Export> {
    let interface = component.get_export_index(None, interface)?;
    let (ComponentItem::ComponentFunc(kind), function) =
        component.get_export(Some(&interface), "decide")?
    else {
        return None;
    };
    let (parameters, results) = (Vec::from_iter(kind.params()), Vec::from_iter(kind.results()));
    let ([(_, question)], [answer]) = (&parameters[..], &results[..]) else { return None };
    let found = (Shape::of(question).ok()?, Shape::of(answer).ok()?);
    let (question, _) = contract::of(hook, version).filter(|expected| **expected == found)?;
    Some(Export { function, question, is_first_version: version == contract::VERSIONS[0].0 })
}

fn link_command(engine: &Engine, module: &Module) -> Result<Form> {
    ensure!(
        module.get_export("_start").is_some_and(|export| export.func().is_some()),
        "the module exports neither a hook of {PACKAGE} nor the `_start` of a WASI command"
    );
    let mut linker = wasmtime::Linker::new(engine);
    wasmtime_wasi::p1::add_to_linker_async(&mut linker, Sandbox::wasi).map_err(flatten)?;
    Ok(Form::Command(linker.instantiate_pre(module).map_err(unsupported_import)?))
}

fn unsupported_import(error: wasmtime::Error) -> anyhow::Error {
    anyhow!("the module has an import that policies cannot use: {error}")
}

fn explain(error: &wasmtime::Error) -> String {
    match (error.downcast_ref::<Trap>(), error.downcast_ref::<I32Exit>()) {
        (Some(Trap::OutOfFuel), _) => {
            format!("the policy ran out of fuel after about {} instructions", sandbox::FUEL)
        }
        (Some(Trap::Interrupt), _) => {
            format!("the policy ran out of time after {}", text::duration(sandbox::TIME))
        }
        (Some(trap), _) => format!("the policy trapped ({trap})"),
        (_, Some(exit)) => format!("the policy exited with status {}", exit.0),
        _ => text::clip(&error.root_cause().to_string(), MAX_REASON_BYTES),
    }
}
