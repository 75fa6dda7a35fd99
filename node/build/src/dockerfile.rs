//! The images that a Dockerfile starts from or copies files from.

use std::{collections::BTreeMap, path::Path};

use mesh_compose::Build;
use parse_dockerfile::{Flag, Instruction};

/// Empty if the Dockerfile is remote or invalid. The builder reports an invalid one.
pub fn images_used_by(build: &Build) -> Vec<String> {
    let path = Path::new(&build.context).join(build.dockerfile.as_deref().unwrap_or("Dockerfile"));
    let text = build.dockerfile_inline.clone().or_else(|| mesh_compose::read_text(&path).ok());
    let Some(Ok(file)) = text.as_deref().map(parse_dockerfile::parse) else { return Vec::new() };
    let mut variables = BTreeMap::new();
    for word in file.global_args().flat_map(|it| it.arguments.value.split_whitespace()) {
        let (name, default) = word.split_once('=').unwrap_or((word, ""));
        let default = fill_in(default.trim_matches(['"', '\'']), &variables);
        variables.insert(name, build.args.get(name).cloned().unwrap_or(default));
    }
    let mut images = Vec::new();
    for instruction in &file.instructions {
        match instruction {
            Instruction::From(it) => images.push(&*it.image.value),
            Instruction::Copy(it) => images.extend(it.options.iter().filter_map(source)),
            Instruction::Run(it) => images.extend(it.options.iter().filter_map(source)),
            _ => {}
        }
    }
    let contexts = build.additional_contexts.values();
    images.extend(contexts.filter_map(|it| it.strip_prefix("docker-image://")));
    // A stage's name hides an image's, though not from that stage's own FROM.
    let is_stage = |name: &&str| file.stage(name).is_some_and(|it| it.from.image.value != *name);
    images.into_iter().filter(|it| !is_stage(it)).map(|it| fill_in(it, &variables)).collect()
}

fn source<'a>(flag: &'a Flag) -> Option<&'a str> {
    let value = &*flag.value.as_ref()?.value;
    match &*flag.name.value {
        "from" => Some(value),
        "mount" => value.split(',').find_map(|it| it.strip_prefix("from=")),
        _ => None,
    }
}

/// Expands only `$NAME` and `${NAME}`. Any other form needs `depends_on` to order the builds.
fn fill_in(text: &str, variables: &BTreeMap<&str, String>) -> String {
    // Backwards, so that `$AB` comes before `$A`.
    variables.iter().rev().fold(text.into(), |text: String, (name, value)| {
        text.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_image_that_a_build_reads_is_found() {
        let text = "ARG TAG=1\nARG BASE=\"base:$TAG\"\n\
                    FROM --platform=linux/amd64 \\\n ${BASE} AS first\n\
                    FROM first\nCOPY --from=assets /a /a\n\
                    RUN --mount=type=bind,from=tools,target=/t true";
        let args = [("TAG".into(), "2".into())].into();
        let build = Build { dockerfile_inline: Some(text.into()), args, ..Build::default() };
        assert_eq!(images_used_by(&build), ["base:2", "assets", "tools"]);
    }
}
