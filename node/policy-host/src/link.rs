//! Checks a module's exports and imports against the contract, and links it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::policy::Hook;
use wasmtime::{
    Engine, Module, StoreContextMut, component,
    component::{Component, ComponentExportIndex, types::ComponentItem},
};

use crate::{
    contract,
    sandbox::{Sandbox, flatten},
    values::Shape,
};

const PACKAGE: &str = "mesh:policy";
const HOST: &str = "mesh:policy-extras/host@1.0.0";
const SETTINGS: &str = "mesh:policy-extras/settings@1.0.0";
const ANY_HOOK: &str = "mesh:policy-extras/any-hook@1.0.0";

pub enum Form {
    Component(Linked),
    /// A WASI command cannot declare its hooks, so it is assumed to have all of them.
    Command(wasmtime::InstancePre<Sandbox>),
}

pub struct Linked {
    pub instance: component::InstancePre<Sandbox>,
    pub hooks: BTreeMap<Hook, Export>,
    pub any_hook: Option<ComponentExportIndex>,
    pub check_settings: Option<ComponentExportIndex>,
    pub may_abstain: bool,
    pub uses_wasi: bool,
}

pub struct Export {
    pub function: ComponentExportIndex,
    pub question: &'static Shape,
    pub is_first_version: bool,
}

pub fn component(engine: &Engine, component: &Component) -> Result<Form> {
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
    let extra = |interface, function| {
        component.get_export_index(Some(&component.get_export_index(None, interface)?), function)
    };
    let (any_hook, check_settings) = (extra(ANY_HOOK, "decide"), extra(SETTINGS, "check"));
    ensure!(!hooks.is_empty() || any_hook.is_some(), "the module exports no hook of {PACKAGE}");
    let uses_wasi = kind.imports(engine).any(|(name, _)| name.starts_with("wasi:"));
    let mut linker = component::Linker::new(engine);
    if uses_wasi {
        wasmtime_wasi::p2::add_to_linker_async(&mut linker).map_err(flatten)?;
    }
    let may_abstain = kind.imports(engine).any(|(name, _)| name == HOST);
    let abstain = |mut store: StoreContextMut<Sandbox>, ()| {
        store.data_mut().has_abstained = true;
        Ok(())
    };
    linker.instance(HOST).and_then(|mut it| it.func_wrap("abstain", abstain)).map_err(flatten)?;
    let instance = linker.instantiate_pre(component).map_err(unsupported_import)?;
    Ok(Form::Component(Linked {
        instance,
        hooks,
        any_hook,
        check_settings,
        may_abstain,
        uses_wasi,
    }))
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

pub fn command(engine: &Engine, module: &Module) -> Result<Form> {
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
