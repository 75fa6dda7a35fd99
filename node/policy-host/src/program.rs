//! A compiled policy. It is checked against the contract once, and instantiated for each question.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use mesh_core::{
    catalog::view::admit,
    policy::{Action, Answer, Hook, MAX_REASON_BYTES},
    text,
};
use serde_json::{Value as Json, json};
use tokio::sync::OwnedSemaphorePermit;
use wasmtime::{
    Engine, Module, Precompiled, Store, Trap,
    component::{Component, ComponentExportIndex, Val},
    format_err,
};
use wasmtime_wasi::I32Exit;

use crate::{
    contract,
    link::{self, Form, Linked},
    sandbox::{self, OUTPUT_BYTES, Sandbox, flatten},
    values,
};

/// How much of what a policy prints is kept with its decision.
const KEPT_OUTPUT_BYTES: usize = 4096;

pub struct Program {
    engine: Engine,
    form: Form,
}

#[derive(Clone, Copy)]
enum Call {
    Decide(Hook),
    CheckSettings(Hook),
}

/// What a call gave, and what the policy printed on its standard output and error.
struct Reply {
    json: Result<Json, String>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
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
            link::component(engine, &component)?
        } else {
            // SAFETY: as above.
            let module = unsafe { Module::deserialize_file(engine, path) };
            link::command(engine, &module.map_err(flatten)?)?
        };
        Ok(Self { engine: engine.clone(), form })
    }

    pub fn is_command(&self) -> bool {
        matches!(self.form, Form::Command(_))
    }

    pub fn hooks(&self) -> Vec<Hook> {
        match &self.form {
            Form::Component(it) if it.any_hook.is_none() => it.hooks.keys().copied().collect(),
            _ => Hook::ALL.into(),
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
        let Form::Component(linked) = &self.form else { return false };
        linked.hooks.values().any(|it| !it.is_first_version)
    }

    /// Whether a node must know `mesh:policy-extras` to get an answer from it.
    pub fn needs_extras(&self) -> bool {
        matches!(&self.form, Form::Component(it) if it.may_abstain || it.any_hook.is_some())
    }

    /// `permit` is held until the run ends, even if the caller goes away.
    pub async fn ask(
        self: &Arc<Self>,
        hook: Hook,
        question: Json,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Run {
        let Reply { json, stdout, stderr } =
            self.run_apart(Call::Decide(hook), question, permit).await;
        let answer = json.and_then(|it| Answer::read(hook, it));
        let printed =
            if self.is_command() && answer.is_ok() { stderr } else { [stdout, stderr].concat() };
        Run { answer, output: text::clip(&String::from_utf8_lossy(&printed), KEPT_OUTPUT_BYTES) }
    }

    /// The policy's own objection to `settings`. One that has no check takes any.
    pub async fn check_settings(
        self: &Arc<Self>,
        hook: Hook,
        settings: &str,
    ) -> Result<(), String> {
        let has_check = match &self.form {
            Form::Component(it) => it.check_settings.is_some(),
            Form::Command(_) => settings != "{}",
        };
        if !has_check {
            return Ok(());
        }
        let request = json!({
            "hook": "check-settings",
            "for": hook,
            "context": {"settings": settings},
            "example": example(hook),
        });
        match self.run_apart(Call::CheckSettings(hook), request, None).await.json {
            Ok(reply) if reply["action"] == "invalid" => {
                Err(text::clip(reply["reason"].as_str().unwrap_or_default(), MAX_REASON_BYTES))
            }
            // A command cannot declare that it has a check, and may fail on a hook that it lacks.
            Err(error) if !self.is_command() => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs on a blocking thread, so that no policy can hold up an actor. The deadline is kept even
    /// if the caller goes away.
    async fn run_apart(
        self: &Arc<Self>,
        call: Call,
        input: Json,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Reply {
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
            let reply = runtime.block_on(program.run(call, &input));
            ticker.abort();
            drop(permit);
            reply
        });
        let reply = running.await.unwrap_or_else(|error| Err(error.into()));
        reply.unwrap_or_else(|error| Reply {
            json: Err(format!("{error:#}")),
            stdout: Vec::new(),
            stderr: Vec::new(),
        })
    }

    async fn run(&self, call: Call, input: &Json) -> Result<Reply> {
        let stdin = if self.is_command() { format!("{input}\n").into_bytes() } else { Vec::new() };
        let now_ms = input["context"]["now_ms"].as_u64().unwrap_or(0);
        let mut store = Sandbox::store(&self.engine, now_ms, stdin)?;
        let called = tokio::time::timeout(sandbox::TIME, self.call(&mut store, call, input)).await;
        let called = called.unwrap_or_else(|_| Err(Trap::Interrupt.into()));
        let (stdout, stderr) = (store.data().stdout.contents(), store.data().stderr.contents());
        let reason = called.as_ref().ok().and_then(|it| it.as_ref()?["reason"].as_str());
        let longest = stdout.len().max(stderr.len()).max(reason.map_or(0, str::len));
        let json = match called {
            _ if longest > OUTPUT_BYTES => {
                Err(format!("the policy's output is over the limit of {} KiB", OUTPUT_BYTES >> 10))
            }
            Err(error) => Err(explain(&error)),
            Ok(Some(json)) if store.data().has_abstained => Ok(
                json!({"action": Action::Abstain, "reason": json["reason"], "memo": json["memo"]}),
            ),
            Ok(Some(json)) => Ok(json),
            Ok(None) => serde_json::from_slice(&stdout)
                .map_err(|error| format!("the policy's output is not one JSON answer: {error}")),
        };
        Ok(Reply { json, stdout: stdout.into(), stderr: stderr.into() })
    }

    /// Returns a component's answer. A command writes its answer to standard output instead.
    async fn call(
        &self,
        store: &mut Store<Sandbox>,
        call: Call,
        input: &Json,
    ) -> wasmtime::Result<Option<Json>> {
        let instance = match &self.form {
            Form::Component(linked) => {
                return call_component(linked, store, call, input).await.map(Some);
            }
            Form::Command(instance) => instance.instantiate_async(&mut *store).await?,
        };
        let start = instance.get_typed_func::<(), ()>(&mut *store, "_start")?;
        match start.call_async(store, ()).await {
            Err(error) if !matches!(error.downcast_ref(), Some(I32Exit(0))) => Err(error),
            _ => Ok(None),
        }
    }
}

async fn call_component(
    linked: &Linked,
    store: &mut Store<Sandbox>,
    call: Call,
    input: &Json,
) -> wasmtime::Result<Json> {
    let (function, arguments) = match call {
        Call::CheckSettings(hook) => {
            let settings = input["context"]["settings"].as_str().unwrap_or_default();
            let arguments = [hook.to_string(), settings.into(), input["example"].to_string()];
            (linked.check_settings, arguments.map(Val::String).into())
        }
        Call::Decide(hook) => match linked.hooks.get(&hook) {
            Some(export) => {
                let question =
                    export.question.value(input).map_err(|error| format_err!("{error:#}"))?;
                (Some(export.function), vec![question])
            }
            None if linked.any_hook.is_some() => {
                (linked.any_hook, vec![Val::String(input.to_string())])
            }
            None => return Err(format_err!("the policy has no {hook} hook")),
        },
    };
    let text = |it: Option<Box<Val>>| match it.map(|it| *it) {
        Some(Val::String(text)) => text,
        _ => String::new(),
    };
    match (call, invoke(linked, store, function, &arguments).await?) {
        (Call::CheckSettings(_), Val::Result(Err(why))) => {
            Ok(json!({"action": "invalid", "reason": text(why)}))
        }
        (Call::Decide(_), Val::Result(Err(why))) => Err(format_err!("{}", text(why))),
        (Call::Decide(_), Val::Result(Ok(answer))) => Ok(serde_json::from_str(&text(answer))?),
        (_, answer) => Ok(values::to_json(answer)),
    }
}

async fn invoke(
    linked: &Linked,
    store: &mut Store<Sandbox>,
    function: Option<ComponentExportIndex>,
    arguments: &[Val],
) -> wasmtime::Result<Val> {
    // An async call needs its own stack. Only WASI needs one, to interrupt a sleeping policy.
    let instance = match linked.uses_wasi {
        true => linked.instance.instantiate_async(&mut *store).await?,
        false => linked.instance.instantiate(&mut *store)?,
    };
    let function = function.and_then(|it| instance.get_func(&mut *store, it));
    let function = function.ok_or_else(|| format_err!("the policy's export is not a function"))?;
    let mut results = [Val::Bool(false)];
    match linked.uses_wasi {
        true => function.call_async(store, arguments, &mut results).await?,
        false => function.call(store, arguments, &mut results)?,
    }
    let [result] = results;
    Ok(result)
}

/// See `settings.check` in `wit/extras`.
fn example(hook: Hook) -> Json {
    let [.., (latest, _)] = contract::VERSIONS;
    let mut question = contract::of(hook, latest).map_or(json!({}), |(it, _)| it.example());
    question["hook"] = json!(hook);
    if hook == Hook::Admit {
        question["context"]["extra"] = admit::example_details().to_string().into();
    }
    json!({"question": question, "actions": hook.actions(), "fields": hook.answer_fields()})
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
