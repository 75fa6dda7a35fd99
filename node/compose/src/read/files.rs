//! Configs and secrets.

use mesh_core::model::{ContentKind, File, MAX_FILE_BYTES, ServiceSpec, check_inner_path};

use super::context::Context;
use crate::{
    Error, complete::resource_name, error::Result, fields::Fields, source, swarm_template::Facts,
    yaml::Node,
};

pub(super) fn read(cx: &mut Context, fields: &mut Fields, spec: &mut ServiceSpec) -> Result<()> {
    for (section, kind) in [("configs", ContentKind::Config), ("secrets", ContentKind::Secret)] {
        let files =
            fields.get(section, |node| node.each(|item| read_file(cx, kind, item, spec)))?;
        spec.template.files.extend(files.into_iter().flatten());
    }
    let files = &mut spec.template.files;
    files.sort_by(|a, b| a.target.cmp(&b.target));
    let facts = Facts::sample(&spec.name, &spec.settings.labels);
    for file in files.iter().filter(|file| file.is_template) {
        facts.render_file(file, files, spec.template.environment.clone()).map_err(|why| {
            Error::new(format!("the template of {} cannot be rendered: {why}", file.target))
        })?;
    }
    Ok(())
}

fn read_file(cx: &mut Context, kind: ContentKind, node: &Node, spec: &ServiceSpec) -> Result<File> {
    let is_process = spec.template.container().is_none();
    let (source, target, mode, uid, gid) = node.fields(|fields| {
        if is_process {
            let why = "cannot be enforced: the file belongs to the task's `user`";
            fields.refuse(&["uid", "gid"], why)?;
        }
        let (uid, gid) = (fields.get("uid", Node::count)?, fields.get("gid", Node::count)?);
        let mode = fields.get("mode", Node::mode)?;
        Ok((fields.node("source"), fields.node("target"), mode, uid, gid))
    })?;
    let source = source.ok_or_else(|| node.missing("source"))?;
    let target = match (target.unwrap_or(source), kind) {
        (target, _) if is_process => inner_path(target)?,
        (target, _) if target.text()?.starts_with('/') => target.owned()?,
        (target, ContentKind::Secret) => format!("/run/secrets/{}", target.text()?),
        (target, ContentKind::Config) => format!("/{}", target.text()?),
    };
    Ok(File { target, mode: mode.unwrap_or(0o444), uid, gid, ..read_content(cx, kind, source)? })
}

pub(super) fn read_content(cx: &mut Context, kind: ContentKind, reference: &Node) -> Result<File> {
    let declaration = cx.declaration(&format!("{kind}s"), reference)?;
    declaration.fields(|fields| {
        fields.get("name", Node::text)?;
        let why = "the file is embedded in the revision, and is not a Docker object";
        fields.ignore(&[("labels", why)], &mut cx.warnings);
        let why = format!("is not supported; set `file`, or use `meshnode {kind} set`");
        fields.refuse(&["driver", "driver_opts"], &why)?;
        let is_template =
            fields.get("template_driver", |it| it.one_of(&[("golang", ())]))?.is_some();
        let from_file = fields.get("file", |it| {
            let read = source::read_bytes(&it.path(cx.variables)?, MAX_FILE_BYTES as u64);
            Ok(cx.unless_unreadable(read.map_err(|error| error.or_at(&it.at))))
        })?;
        let from_variable = fields.get("environment", |it| cx.secret_variable(it))?;
        let inline = fields.get("content", Node::owned)?.map(String::into_bytes);
        if fields.flag("external")? {
            let name = resource_name(cx.project, reference.text()?, declaration);
            return Ok(File { stored: Some((kind, name)), is_template, ..File::default() });
        }
        match from_file.or(inline).or(from_variable.map(String::into_bytes)) {
            Some(content) if content.len() <= MAX_FILE_BYTES => {
                Ok(File { content: content.into(), is_template, ..File::default() })
            }
            Some(_) => Err(declaration.error(format!(
                "the {kind} is larger than the limit of {} KiB",
                MAX_FILE_BYTES >> 10
            ))),
            None => {
                Err(declaration.error("set one of `file`, `content`, `environment` or `external`"))
            }
        }
    })
}

/// A process's target for a file or a mount, which must be inside the task's directory.
pub(super) fn inner_path(target: &Node) -> Result<String> {
    let text = target.text()?;
    if text.starts_with('/') {
        return Err(target.error(format!(
            "a process cannot mount anything at {text}; use a relative target, which is created in \
             the task's directory"
        )));
    }
    let path = text.trim_start_matches("./").trim_end_matches('/');
    check_inner_path(path).map_err(|why| target.error(why))?;
    Ok(path.into())
}
