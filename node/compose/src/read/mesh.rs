//! The keys under `x-mesh`.

use std::collections::btree_map::Entry;

use mesh_core::{
    ids::Digest,
    model::{
        Condition, ProxyProtocol, ReplaySettings, ScaleBounds, ServiceSpec, SignalSource,
        check_replayed_path,
    },
    policy::{
        DeleteAction, DuplicateAction, Hook, MAX_POLICIES_PER_HOOK, MAX_SETTINGS_BYTES, Module,
        PolicyChoice, Reschedule,
    },
};

use super::{context::Context, ingress, replication, schedule};
use crate::{
    MAX_MODULE_BYTES, PolicyFile,
    error::Result,
    fields::Fields,
    json, source,
    yaml::{Node, Value},
};

pub(super) fn read(cx: &mut Context, fields: &mut Fields, spec: &mut ServiceSpec) -> Result<()> {
    let ServiceSpec { template, settings, needs, .. } = spec;
    fields.set("start_timeout", &mut settings.start_timeout, timeout)?;
    fields.set("drain_timeout", &mut settings.drain_timeout, Node::duration)?;
    fields.set("cleanup", &mut settings.keep_revisions, |node| match node.text()? {
        "preserve" => Ok(None),
        "delete" => Ok(Some(0)),
        _ => node
            .count()
            .map(Some)
            .map_err(|_| node.expected("preserve, delete, or how many old revisions to keep")),
    })?;
    fields.choose("reschedule", &mut settings.reschedule, Reschedule::WORDS)?;
    fields.choose("on_duplicate", &mut settings.on_duplicate, DuplicateAction::WORDS)?;
    fields.choose("on_delete", &mut settings.on_delete, DeleteAction::WORDS)?;
    fields.set("disposable", &mut *settings.disposable, |node| {
        let path = |item: &Node| match item.owned()? {
            path if template.container().is_none() || path.starts_with('/') => Ok(path),
            _ => Err(item.expected("an absolute path in the container")),
        };
        Ok(node.each(path)?.into_iter().collect())
    })?;
    fields.set("singleton", &mut template.singleton, Node::boolean)?;
    *template.recipe = fields.get("replication", replication::read)?;
    fields.set("ingress", &mut *template.networking.ingress, |node| {
        node.each(|rule| ingress::read_rule(cx, rule))
    })?;
    fields.set("proxy_protocol", &mut *template.networking.proxy_protocol, |node| {
        match (node.boolean(), node.one_of(ProxyProtocol::WORDS)) {
            (Ok(is_on), _) => Ok(is_on.then_some(ProxyProtocol::V2)),
            (_, version) => version.map(Some).map_err(|_| node.expected("true, false, v1 or v2")),
        }
    })?;

    let names = |node: &Node| node.each(|item| cx.service_name(item));
    let others = |node: &Node| match names(node)? {
        names if names.contains(&spec.name) => Err(node.error(
            "a service cannot name itself here; see `deploy.placement.max_replicas_per_node`",
        )),
        names => Ok(names),
    };
    fields.nested("placement", |fields| {
        fields.set("with", &mut template.placement.with, others)?;
        fields.set("apart_from", &mut template.placement.apart_from, others)
    })?;
    needs.extend(
        fields.get("binds", names)?.into_iter().flatten().map(|name| (name, Condition::Bound)),
    );
    fields.nested("bindings", |fields| {
        settings.bindings.bind = fields.get("bind", Node::words)?.filter(|words| !words.is_empty());
        settings.bindings.unbind =
            fields.get("unbind", Node::words)?.filter(|words| !words.is_empty());
        fields.set("timeout", &mut settings.bindings.timeout, timeout)
    })?;
    fields.set("watch", &mut *settings.watch, Node::duration)?;
    *settings.sleep_after = fields
        .get("sleep_after", |node| match node.boolean() {
            // So that one file can serve production too, as in `${SLEEP_AFTER:-off}`.
            Ok(false) => Ok(None),
            _ => timeout(node).map(Some),
        })?
        .flatten();
    fields.set("replay_requests", &mut *settings.replay, replay)?;
    *settings.schedule = fields.get("schedule", schedule::read)?;
    fields.set("scale", &mut *settings.scale_bounds, |node| {
        let (min, max) = node.fields(|fields| {
            Ok((fields.get("min", Node::count)?, fields.get("max", Node::count)?))
        })?;
        let max = max.ok_or_else(|| node.missing("max"))?;
        Ok(Some(ScaleBounds { min: min.unwrap_or(1), max }))
    })?;
    fields.set("signals", &mut *settings.signals, |node| {
        let read = |(name, (_, node)): (&String, &(_, Node))| {
            Ok((name.clone(), signal(node).map_err(|it| it.within(name))?))
        };
        node.map()?.iter().map(read).collect()
    })?;
    fields.nested("policies", |fields| {
        for (word, hook) in Hook::WORDS {
            fields.get(word, |node| {
                for node in node.list().unwrap_or(std::slice::from_ref(node)) {
                    let (choice, is_shadow) = read_policy(cx, node)?;
                    if is_shadow {
                        if settings.shadows.insert(*hook, choice).is_some() {
                            return Err(node.error("a hook can have only one shadow"));
                        }
                    } else if settings.policies_for(*hook).count() == MAX_POLICIES_PER_HOOK {
                        return Err(node.error(format!(
                            "a hook can have at most {MAX_POLICIES_PER_HOOK} policies"
                        )));
                    } else if let Entry::Vacant(first) = settings.policies.entry(*hook) {
                        first.insert(choice);
                    } else {
                        settings.more_policies.entry(*hook).or_default().push(choice);
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    })
}

fn replay(node: &Node) -> Result<Option<ReplaySettings>> {
    let mut settings = ReplaySettings::default();
    if !matches!(node.value, Value::Map(_)) {
        let is_on =
            node.boolean().map_err(|_| node.expected("true, false, or `paths` and `exclude`"))?;
        return Ok(is_on.then_some(settings));
    }
    let path = |item: &Node| {
        let path = item.owned()?;
        check_replayed_path(&path).map(|()| path).map_err(|why| item.error(why))
    };
    node.fields(|fields| {
        fields.set("paths", &mut settings.paths, |it| it.each(path))?;
        fields.set("exclude", &mut settings.exclude, |it| it.each(path))
    })?;
    settings.check().map_err(|why| node.error(why))?;
    Ok(Some(settings))
}

/// Also returns whether the policy is a shadow.
fn read_policy(cx: &mut Context, node: &Node) -> Result<(PolicyChoice, bool)> {
    let (module, settings, is_shadow) = match node.value {
        Value::Map(_) => node.fields(|fields| {
            Ok((fields.node("module"), fields.get("settings", settings)?, fields.flag("shadow")?))
        })?,
        _ => (Some(node), None, false),
    };
    let module = read_module(cx, module.ok_or_else(|| node.missing("module"))?)?;
    Ok((PolicyChoice { module, settings: settings.unwrap_or_else(|| "{}".into()) }, is_shadow))
}

fn read_module(cx: &mut Context, node: &Node) -> Result<Module> {
    let text = node.text()?;
    if !text.contains('/') && !text.ends_with(".wasm") {
        return Ok(Module::Named(text.into()));
    }
    let path = node.path(cx.variables)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if let Some((digest, _)) = cx.modules.iter().find(|(_, file)| file.path == path) {
        return Ok(Module::File { name, digest: *digest });
    }
    let bytes =
        source::read_bytes(&path, MAX_MODULE_BYTES).map_err(|error| error.or_at(&node.at))?;
    if !bytes.starts_with(b"\0asm") {
        return Err(node.error(format!("{} is not a WASM module", path.display())));
    }
    let digest = Digest::of(&bytes);
    cx.modules.insert(digest, PolicyFile { path, bytes });
    Ok(Module::File { name, digest })
}

fn signal(node: &Node) -> Result<SignalSource> {
    node.fields(|fields| {
        let (command, metric) =
            (fields.get("command", Node::words)?, fields.get("metric", Node::owned)?);
        let (port, path) = (fields.get("port", Node::port)?, fields.get("path", Node::owned)?);
        Ok(match (command, metric, port, fields.get("labels", Node::texts)?) {
            (Some(words), None, None, None) if path.is_none() => Some(SignalSource::Command(words)),
            (None, Some(name), Some(port), labels) => Some(SignalSource::Metric {
                name,
                labels: labels.unwrap_or_default(),
                port,
                path: path.unwrap_or("/metrics".into()),
            }),
            _ => None,
        })
    })?
    .ok_or_else(|| node.error("a signal needs either `metric` and `port`, or `command`"))
}

fn timeout(node: &Node) -> Result<std::time::Duration> {
    Some(node.duration()?)
        .filter(|it| !it.is_zero())
        .ok_or_else(|| node.expected("a duration above zero"))
}

fn settings(node: &Node) -> Result<String> {
    node.map()?;
    let text = json::plain(node).to_string();
    if text.len() > MAX_SETTINGS_BYTES {
        let limit = MAX_SETTINGS_BYTES >> 10;
        return Err(node.error(format!("the settings are larger than the limit of {limit} KiB")));
    }
    Ok(text)
}
