//! Combines a project's files with the files that they extend and include.

use std::path::{Path, PathBuf};

use crate::{
    Error, Variables, Warning, complete, env_file,
    error::Result,
    fields::unknown,
    interpolate,
    json::plain,
    long_form::{listed, to_long_form},
    merge, source,
    yaml::{self, MAX_WEIGHT, Merging, Node},
};

/// The maximum depth of `extends`, and of `include`.
const MAX_CHAIN: usize = 32;
const MAX_FILES: usize = 1024;
const SECTIONS: [&str; 5] = ["services", "networks", "volumes", "configs", "secrets"];

#[derive(Default)]
pub struct Assembler {
    pub warnings: Vec<Warning>,
    files: usize,
    /// The total size of what `extends` and `include` have brought in.
    weight: usize,
    /// The included files that are being read.
    including: Vec<PathBuf>,
}

/// Each YAML document in the file counts as a separate file.
pub fn parse(file: &Path, base: &Path) -> Result<Vec<Node>> {
    yaml::parse(&source::read_text(file)?, file, base)
}

/// The variables of `files`, or with none those of `.env` in `directory`. `outer` overrides them.
pub fn variables(outer: &Variables, files: &[PathBuf], directory: &Path) -> Result<Variables> {
    let dot_env = Some(directory.join(".env")).filter(|path| files.is_empty() && path.is_file());
    let mut variables = Variables::new();
    for file in files.iter().chain(&dot_env) {
        env_file::read(file, &|name| outer.get(name).cloned(), &mut variables)?;
    }
    variables.extend(outer.clone());
    Ok(variables)
}

impl Assembler {
    /// One tree from several, the later ones overriding. `None` if there are no trees.
    pub fn project(&mut self, trees: Vec<Node>, variables: &Variables) -> Result<Option<Node>> {
        let mut resolved = Vec::new();
        for mut tree in trees {
            self.expand(&mut tree, variables)?;
            let included = tree.remove("include");
            for entry in included.as_ref().map_or(Ok(&[][..]), Node::list)? {
                let project = self.include(entry, variables).map_err(|it| it.or_at(&entry.at))?;
                project.iter().try_for_each(|project| add_included(&mut tree, project))?;
            }
            let unextended = tree.clone();
            for (_, service) in tree.get_mut("services").into_iter().flat_map(Node::entries_mut) {
                self.extend(service, &unextended, variables, 0)?;
            }
            resolved.push(tree);
        }
        let mut merged = merge::all(resolved);
        merged.iter_mut().for_each(|merged| complete::bare_variables(merged, variables));
        Ok(merged)
    }

    fn expand(&mut self, tree: &mut Node, variables: &Variables) -> Result<()> {
        interpolate::tree(tree, variables, &mut self.warnings)?;
        to_long_form(tree)
    }

    fn open(&mut self, file: &Path, base: &Path) -> Result<Vec<Node>> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(Error::new(format!(
                "more than {MAX_FILES} files are extended or included"
            )));
        }
        let trees = parse(file, base)?;
        trees.iter().try_for_each(|tree| self.count_size(tree)).map(|()| trees)
    }

    fn count_size(&mut self, node: &Node) -> Result<()> {
        self.weight += node.measure().0;
        if self.weight > MAX_WEIGHT {
            return Err(node.error("`extends` and `include` make the project too large"));
        }
        Ok(())
    }

    /// Merges `service`, which is in the file `root`, over the one that it extends.
    fn extend(
        &mut self,
        service: &mut Node,
        root: &Node,
        variables: &Variables,
        depth: usize,
    ) -> Result<()> {
        let Some(extends) = service.remove("extends") else { return Ok(()) };
        if depth == MAX_CHAIN {
            return Err(
                extends.error(format!("`extends` has a cycle, or is over {MAX_CHAIN} levels deep"))
            );
        }
        let (name, file) = extends.fields(|fields| {
            Ok((fields.get("service", Node::text)?, fields.get("file", |it| it.path(variables))?))
        })?;
        let name = name.ok_or_else(|| extends.error("`extends` needs a `service`"))?;
        let (other, is_elsewhere) = (&mut Node::null(&extends.at), file.is_some());
        let root = match file {
            None => root,
            Some(file) => {
                let base = file.parent().unwrap_or(&file);
                let mut trees = self.open(&file, base).map_err(|error| error.or_at(&extends.at))?;
                trees.iter_mut().try_for_each(|tree| self.expand(tree, variables))?;
                trees.into_iter().for_each(|tree| merge::merge(other, tree, ""));
                &*other
            }
        };
        let services = root.get("services").map(Node::map).transpose()?;
        let (_, base) = services.and_then(|it| it.get(name)).ok_or_else(|| {
            let names = services.into_iter().flatten().map(|(name, _)| name.as_str());
            extends.error(unknown("service", name, names))
        })?;
        self.count_size(base)?;
        let mut base = base.clone();
        self.extend(&mut base, root, variables, depth + 1)?;
        if is_elsewhere {
            merge::settle_tags(&mut base);
        }
        base.at = service.at.clone();
        let own = std::mem::replace(service, base);
        let merging = own.merging;
        merge::merge(service, Node { merging: Merging::Merge, ..own }, "");
        service.merging = merging;
        Ok(())
    }

    fn include(&mut self, entry: &Node, outer: &Variables) -> Result<Option<Node>> {
        let paths = |node: &Node| {
            let mut list = node.clone();
            listed(&mut list);
            list.each(|path| path.path(outer))
        };
        let (files, directory, env_files) = match entry.map() {
            Err(_) => (Some(paths(entry)?), None, None),
            Ok(_) => entry.fields(|fields| {
                let directory = fields.get("project_directory", |it| it.path(outer))?;
                Ok((fields.get("path", paths)?, directory, fields.get("env_file", paths)?))
            })?,
        };
        let files = files.unwrap_or_default();
        let first = files.first().ok_or_else(|| entry.error("`include` needs a `path`"))?;
        if self.including.contains(first) || self.including.len() == MAX_CHAIN {
            let why =
                format!("{} includes itself, or is over {MAX_CHAIN} levels deep", first.display());
            return Err(entry.error(why));
        }
        let directory = directory.unwrap_or_else(|| first.parent().unwrap_or(first).into());
        let variables = variables(outer, &env_files.unwrap_or_default(), &directory)?;
        let trees: Vec<_> =
            files.iter().map(|file| self.open(file, &directory)).collect::<Result<_, _>>()?;
        self.including.push(first.clone());
        let project = self.project(trees.concat(), &variables);
        self.including.pop();
        project
    }
}

/// Adds what an included project defines. An entry of the same name in `tree` overrides it.
fn add_included(tree: &mut Node, included: &Node) -> Result<()> {
    for section in SECTIONS {
        for (name, node) in included.get(section).into_iter().flat_map(Node::entries) {
            let Some(own) = tree.section(section) else { continue };
            let mut merged = node.clone();
            let known = own.map()?.get(name).map(|(_, known)| known);
            match known.filter(|it| it.merging != Merging::Reset) {
                // Two projects may include the same file.
                Some(known) if known.at.base == node.at.base && plain(known) == plain(node) => {
                    continue;
                }
                Some(known) => {
                    let over = Node { merging: Merging::Merge, ..known.clone() };
                    merge::merge(&mut merged, over, "");
                    merged.merging = known.merging;
                }
                None => {}
            }
            own.insert(name, merged);
        }
    }
    Ok(())
}
