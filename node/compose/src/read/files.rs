//! Configs and secrets.

use mesh_core::model::{ContentKind, File, MAX_FILE_BYTES, ServiceSpec, check_inner_path};

use super::Reader;
use crate::{
    Error, complete::resource_name, fields::Fields, source, swarm_template::Facts, yaml::Node,
};

impl Reader<'_> {
    pub(super) fn files(
        &mut self,
        fields: &mut Fields,
        spec: &mut ServiceSpec,
    ) -> Result<(), Error> {
        for (section, kind) in [("configs", ContentKind::Config), ("secrets", ContentKind::Secret)]
        {
            let files =
                fields.get(section, |node| node.each(|item| self.file(kind, item, spec)))?;
            spec.template.files.extend(files.into_iter().flatten());
        }
        let files = &mut spec.template.files;
        files.sort_by(|a, b| a.target.cmp(&b.target));
        let facts = Facts::sample(&spec.name, &spec.settings.labels);
        for file in files.iter().filter(|file| file.is_template) {
            facts.render_file(file, files, spec.template.environment.clone()).map_err(|why| {
                Error::plain(format!("the template of {} cannot be filled in: {why}", file.target))
            })?;
        }
        Ok(())
    }

    fn file(&mut self, kind: ContentKind, node: &Node, spec: &ServiceSpec) -> Result<File, Error> {
        let is_process = spec.template.container().is_none();
        let (source, target, mode, uid, gid) = node.fields(|fields| {
            if is_process {
                let why = "cannot be enforced: the file belongs to the task's `user`";
                fields.refuse(&["uid", "gid"], why)?;
            }
            let (uid, gid) = (fields.get("uid", Node::count)?, fields.get("gid", Node::count)?);
            Ok((
                fields.node("source"),
                fields.node("target"),
                fields.get("mode", Node::mode)?,
                uid,
                gid,
            ))
        })?;
        let source = source.ok_or_else(|| node.at.error("`source` is missing"))?;
        let target = match (target.unwrap_or(source), kind) {
            (target, _) if is_process => inner_path(target)?,
            (target, _) if target.text()?.starts_with('/') => target.owned()?,
            (target, ContentKind::Secret) => format!("/run/secrets/{}", target.text()?),
            (target, ContentKind::Config) => format!("/{}", target.text()?),
        };
        Ok(File { target, mode: mode.unwrap_or(0o444), uid, gid, ..self.content(kind, source)? })
    }

    pub(super) fn content(&mut self, kind: ContentKind, reference: &Node) -> Result<File, Error> {
        let declaration = self.declaration(&format!("{kind}s"), reference)?;
        declaration.fields(|fields| {
            fields.get("name", Node::text)?;
            let why = "it is part of a revision, and no object in the engine";
            fields.ignore(&[("labels", why)], &mut self.warnings);
            let why = format!("is not supported; give a `file`, or use `meshnode {kind} set`");
            fields.refuse(&["driver", "driver_opts"], &why)?;
            let is_template =
                fields.get("template_driver", |it| it.one_of(&[("golang", ())]))?.is_some();
            let from_file = fields.get("file", |it| {
                let read = source::read_bytes(&it.path(self.variables)?, MAX_FILE_BYTES as u64);
                Ok(self.unless_unreadable(read.map_err(|error| error.or_at(&it.at))))
            })?;
            let from_variable = fields.get("environment", |it| {
                let name = it.text()?;
                let value = self.variables.get(name).map(|value| value.clone().into_bytes());
                Ok(self.unless_unreadable(
                    value.ok_or_else(|| it.at.error(format!("{name} is not set"))),
                ))
            })?;
            let inline = fields.get("content", Node::owned)?.map(String::into_bytes);
            if fields.get("external", Node::boolean)? == Some(true) {
                let name = resource_name(self.project, reference.text()?, declaration);
                return Ok(File { stored: Some((kind, name)), is_template, ..File::default() });
            }
            match from_file.or(inline).or(from_variable) {
                Some(content) if content.len() <= MAX_FILE_BYTES => {
                    Ok(File { content: content.into(), is_template, ..File::default() })
                }
                Some(_) => Err(declaration
                    .at
                    .error(format!("it is larger than the limit of {} KiB", MAX_FILE_BYTES >> 10))),
                None => Err(declaration
                    .at
                    .error("it needs `file`, `content`, `environment` or `external`")),
            }
        })
    }

    fn unless_unreadable(&mut self, content: Result<Vec<u8>, Error>) -> Vec<u8> {
        content.map_err(|error| self.unreadable.push(error)).unwrap_or_default()
    }
}

/// Where something appears for a process: inside its directory.
pub(super) fn inner_path(target: &Node) -> Result<String, Error> {
    let text = target.text()?;
    if text.starts_with('/') {
        return Err(target.at.error(format!(
            "a process has no mounts of its own, so nothing can appear at {text}; give a relative \
             target, which appears in the task's directory"
        )));
    }
    let path = text.trim_start_matches("./").trim_end_matches('/');
    check_inner_path(path).map_err(|why| target.at.error(why))?;
    Ok(path.into())
}
