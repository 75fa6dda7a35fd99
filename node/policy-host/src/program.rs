//! A compiled policy: checked against the contract once, and instantiated afresh for each question.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use mesh_core::{
    policy::{Answer, Hook, MAX_REASON_BYTES},
    text,
};
use serde_json::Value as Json;
use wasmtime::{
    Engine, Module, Precompiled, Store, Trap, component,
    component::{Component, ComponentExportIndex, Val, types::ComponentItem},
};

use crate::{
    contract, sandbox,
    sandbox::{Sandbox, flatten},
    values,
    values::Shape,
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
    /// It cannot say which hooks it has, so it is taken to have all.
    Command(wasmtime::InstancePre<Sandbox>),
}

struct Export {
    function: ComponentExportIndex,
    question: Shape,
    answer: Shape,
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
        _ => bail!("it is not a WASM module"),
    };
    compiled.map_err(|error| anyhow!("it is not valid WASM: {error:#}"))
}

/// Makes a component of a core module that wit-bindgen has described, as `cargo build` leaves one.
fn wrap(module: &[u8]) -> Result<Option<Vec<u8>>> {
    let (described, _) = wit_component::metadata::decode(module).context("it is not valid WASM")?;
    if described.is_none() {
        return Ok(None);
    }
    let wrapped = wit_component::ComponentEncoder::default()
        .validate(true)
        .module(module)
        .and_then(|mut it| it.encode());
    wrapped.map(Some).context(
        "it cannot be made a component; build it for wasm32-unknown-unknown or wasm32-wasip2",
    )
}

impl Program {
    /// Maps a file that [`compile`] made.
    #[allow(unsafe_code)]
    pub fn load(engine: &Engine, path: &Path) -> Result<Self> {
        let form = if Engine::detect_precompiled_file(path).map_err(flatten)?
            == Some(Precompiled::Component)
        {
            // SAFETY: the OS can only run this as machine code, so it must be trusted. It is
            // meshnode's own output, in a private directory, and is never changed once written.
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

    /// As the catalog has them. Release 1 could not read the later ones, which a command has too.
    pub fn recorded_hooks(&self) -> Vec<Hook> {
        self.hooks()
            .into_iter()
            .filter(|it| !self.is_command() || it.is_of_first_format())
            .collect()
    }

    /// Whether release 0.1 could not load it.
    pub fn needs_second_contract(&self) -> bool {
        matches!(&self.form, Form::Component { hooks, .. } if hooks.values().any(|it| !it.is_first_version))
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
                // Has every running policy look at its deadline.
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

    pub async fn run(&self, hook: Hook, question: &Json) -> Run {
        let is_command = self.is_command();
        let stdin = if is_command { format!("{question}\n").into_bytes() } else { Vec::new() };
        let mut store = match Sandbox::store(
            &self.engine,
            question["context"]["now_ms"].as_u64().unwrap_or(0),
            stdin,
        ) {
            Ok(store) => store,
            Err(error) => return Run::failed(format!("{error:#}")),
        };
        let called =
            tokio::time::timeout(sandbox::TIME, self.call(&mut store, hook, question)).await;
        let called = called.unwrap_or_else(|_| Err(Trap::Interrupt.into()));
        let (stdout, stderr) = (store.data().stdout.contents(), store.data().stderr.contents());
        let answer = match called {
            _ if stdout.len().max(stderr.len()) > sandbox::OUTPUT_BYTES => Err(flooded()),
            Err(error) => Err(explain(&error)),
            Ok(Some(json))
                if json["reason"].as_str().map_or(0, str::len) > sandbox::OUTPUT_BYTES =>
            {
                Err(flooded())
            }
            Ok(Some(json)) => Answer::read(hook, json),
            Ok(None) => serde_json::from_slice(&stdout)
                .map_err(|error| format!("its standard output is not one JSON answer: {error}"))
                .and_then(|json| Answer::read(hook, json)),
        };
        let printed =
            if is_command && answer.is_ok() { stderr.to_vec() } else { [stdout, stderr].concat() };
        Run { answer, output: text::clip(&String::from_utf8_lossy(&printed), KEPT_OUTPUT_BYTES) }
    }

    /// A component's answer. A command leaves its own on standard output.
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
                return match instance
                    .get_typed_func::<(), ()>(&mut *store, "_start")?
                    .call_async(store, ())
                    .await
                {
                    Err(error)
                        if !matches!(error.downcast_ref(), Some(wasmtime_wasi::I32Exit(0))) =>
                    {
                        Err(error)
                    }
                    _ => Ok(None),
                };
            }
        };
        let missing = || wasmtime::format_err!("it has no {hook} hook");
        let export = hooks.get(&hook).ok_or_else(missing)?;
        let arguments = [export
            .question
            .value(question)
            .map_err(|error| wasmtime::format_err!("{error:#}"))?];
        let mut results = [Val::Bool(false)];
        // Only a WASI call can sleep, and only that needs a stack of its own to be cut short.
        if uses_wasi {
            let function = instance
                .instantiate_async(&mut *store)
                .await?
                .get_func(&mut *store, export.function);
            function.ok_or_else(missing)?.call_async(store, &arguments, &mut results).await?;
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
        let (word, version) = interface.split_once('@').unwrap_or((interface, "with no version"));
        let offered = contract::VERSIONS.map(|(version, _)| version);
        if !offered.contains(&version) {
            bail!(
                "it needs contract {PACKAGE} {version}, and this meshnode offers {}; rebuild it against that",
                offered.join(" and ")
            );
        }
        let Ok(hook) = word.parse::<Hook>() else { continue };
        let export = find_export(component, name, version == offered[0]).filter(|found| {
            contract::of(hook, version)
                .is_some_and(|it| (&found.question, &found.answer) == (&it.0, &it.1))
        });
        hooks.insert(hook, export.with_context(|| format!("its {hook} hook differs from contract {PACKAGE}@{version}; rebuild it against that"))?);
    }
    if hooks.is_empty() {
        bail!("it exports no hook of {PACKAGE}");
    }
    let uses_wasi = kind.imports(engine).any(|(name, _)| name.starts_with("wasi:"));
    let mut linker = component::Linker::new(engine);
    if uses_wasi {
        wasmtime_wasi::p2::add_to_linker_async(&mut linker).map_err(flatten)?;
    }
    Ok(Form::Component {
        instance: linker.instantiate_pre(component).map_err(not_offered)?,
        hooks,
        uses_wasi,
    })
}

fn find_export(component: &Component, interface: &str, is_first_version: bool) -> Option<Export> {
    let interface = component.get_export_index(None, interface)?;
    let (ComponentItem::ComponentFunc(kind), function) =
        component.get_export(Some(&interface), "decide")?
    else {
        return None;
    };
    let (parameters, results): (Vec<_>, Vec<_>) =
        (kind.params().collect(), kind.results().collect());
    let ([(_, question)], [answer]) = (&parameters[..], &results[..]) else { return None };
    Some(Export {
        function,
        question: Shape::of(question).ok()?,
        answer: Shape::of(answer).ok()?,
        is_first_version,
    })
}

fn link_command(engine: &Engine, module: &Module) -> Result<Form> {
    if module.get_export("_start").is_none_or(|export| export.func().is_none()) {
        bail!(
            "it is neither a component of {PACKAGE} nor a WASI command: it exports no hook, and no `_start`"
        );
    }
    let mut linker = wasmtime::Linker::new(engine);
    wasmtime_wasi::p1::add_to_linker_async(&mut linker, Sandbox::wasi).map_err(flatten)?;
    Ok(Form::Command(linker.instantiate_pre(module).map_err(not_offered)?))
}

fn not_offered(error: wasmtime::Error) -> anyhow::Error {
    anyhow!("it imports what is not offered: {error}")
}

fn flooded() -> String {
    format!("its output is over the limit of {} KiB", sandbox::OUTPUT_BYTES >> 10)
}

fn explain(error: &wasmtime::Error) -> String {
    match (error.downcast_ref::<Trap>(), error.downcast_ref::<wasmtime_wasi::I32Exit>()) {
        (Some(Trap::OutOfFuel), _) => format!("it ran out of fuel, after {} units", sandbox::FUEL),
        (Some(Trap::Interrupt), _) => {
            format!("it ran out of time, after {}", text::duration(sandbox::TIME))
        }
        (Some(trap), _) => format!("it trapped ({trap})"),
        (_, Some(exit)) => format!("it exited with status {}", exit.0),
        _ => text::clip(&error.root_cause().to_string(), MAX_REASON_BYTES),
    }
}
