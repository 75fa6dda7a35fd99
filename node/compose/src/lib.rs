//! Reads Compose files into meshnode's model.
//!
//! Each file is parsed into a tree that keeps positions, interpolated, expanded to the long syntax
//! and merged over the files before it. That gives a [`Resolved`] project, as Compose sees it. It
//! is then read key by key. Every key is applied, warned about or refused, never dropped silently.

mod assemble;
mod build;
mod complete;
mod env_file;
mod error;
mod fields;
mod interpolate;
mod json;
mod long_form;
mod merge;
mod read;
mod source;
pub mod swarm_template;
mod values;
mod yaml;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub use build::{Build, BuildSecret};
pub use error::{Error, Position, Warning};
pub use fields::Fields;
use mesh_core::{ids::Digest, model::ServiceSpec};
pub use source::{read_bytes, read_text};
pub use yaml::Node;

pub const MAX_MODULE_BYTES: u64 = 64 << 20;

type Variables = BTreeMap<String, String>;

/// What reading depends on, besides the files.
#[derive(Default)]
pub struct Options {
    pub project: Option<String>,
    /// The caller's environment, which takes precedence over `.env`.
    pub environment: BTreeMap<String, String>,
}

pub struct Project {
    pub name: String,
    pub services: Vec<ServiceSpec>,
    /// The policy files that the services name.
    pub modules: BTreeMap<Digest, PolicyFile>,
    /// The images to build, by service.
    pub builds: BTreeMap<String, Build>,
    pub warnings: Vec<Warning>,
    /// Configs and secrets that could not be read. The Compose files are valid, but cannot be
    /// deployed from this machine.
    pub unreadable: Vec<Error>,
    pub source: Source,
}

/// The merged files, for pointing at a key that the mesh has refused.
pub struct Source(Node);

impl Source {
    /// `keys` lead to a value from the top of the file. A list's item goes by its index.
    pub fn error_at(&self, keys: &[String], message: &str) -> Option<Error> {
        let mut node = &self.0;
        let mut named = Vec::new();
        for key in keys {
            node = match node.list() {
                Ok(items) => items.get(key.parse::<usize>().ok()?)?,
                Err(_) => node.get(key).inspect(|_| named.push(key))?,
            };
        }
        Some(named.into_iter().rfold(node.error(message), |error, key| error.within(key)))
    }
}

/// A project as Compose sees it, before meshnode has checked that it can run it.
pub struct Resolved {
    name: String,
    root: Node,
    variables: Variables,
    warnings: Vec<Warning>,
    builds_all: bool,
}

pub struct PolicyFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

/// Reads `files` for a deploy.
pub fn load(files: &[PathBuf], options: &Options) -> Result<Project, Error> {
    resolve(files, options)?.load()
}

/// Merges `files`, the later ones overriding. Relative paths start from the first one's directory.
pub fn resolve(files: &[PathBuf], options: &Options) -> Result<Resolved, Error> {
    let first = files.first().ok_or_else(|| Error::new("no Compose file was given"))?;
    let absolute = std::path::absolute(first)
        .map_err(|error| Error::new(format!("{}: {error}", first.display())))?;
    let directory = source::tidy(absolute.parent().unwrap_or(Path::new("/")));
    let mut variables = assemble::variables(&options.environment, &[], &directory)?;
    let trees = files.iter().map(|file| assemble::parse(file, &directory));
    let trees = trees.collect::<Result<Vec<_>, _>>()?.concat();
    let name = project_name(&trees, &directory, options, &variables)?;
    variables.insert("COMPOSE_PROJECT_NAME".into(), name.clone());

    let mut assembler = assemble::Assembler::default();
    let is_empty =
        || Position::in_file(first, 1, 1).error("the file is empty; it needs `services`");
    let mut root = assembler.project(trees, &variables)?.ok_or_else(is_empty)?;
    complete::drop_empty_values(&mut root);
    complete::project(&mut root, &variables);
    complete::read_files(&mut root, &variables)?;
    Ok(Resolved { name, root, variables, warnings: assembler.warnings, builds_all: false })
}

/// Parses one of meshnode's other YAML files, with the same limits. `file` is for messages.
pub fn parse_yaml(text: &str, file: &Path) -> Result<Node, Error> {
    let whole = Position::in_file(file, 1, 1);
    let documents: Result<[_; 1], _> = yaml::parse(text, file, &whole.base)?.try_into();
    documents
        .map(|[only]| only)
        .map_err(|_| whole.error("the file must have exactly one YAML document"))
}

/// Reads a file like an `env_file`. Its values may refer to the variables of `environment`.
pub fn read_env_file(
    path: &Path,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<BTreeMap<String, String>, Error> {
    let mut variables = Variables::new();
    env_file::read(path, &environment, &mut variables).map(|()| variables)
}

impl Resolved {
    /// As `docker compose config --format json` prints it.
    pub fn json(&self) -> serde_json::Value {
        json::resolved(&self.root, &self.name, &self.variables)
    }

    /// With `all`, a service that has an `image` is built too, if it has a `build`.
    #[must_use]
    pub fn building(self, all: bool) -> Self {
        Self { builds_all: all, ..self }
    }

    /// Like [`Self::read`], but an unreadable config or secret is an error.
    pub fn load(&self) -> Result<Project, Error> {
        let mut project = self.read()?;
        std::mem::take(&mut project.unreadable).into_iter().next().map_or(Ok(project), Err)
    }

    pub fn read(&self) -> Result<Project, Error> {
        read::project(self)
    }
}

/// As Compose finds it: the flag, the variable, the last file's `name`, or the directory's.
fn project_name(
    trees: &[Node],
    directory: &Path,
    options: &Options,
    environment: &BTreeMap<String, String>,
) -> Result<String, Error> {
    let given = options.project.as_ref().or(environment.get("COMPOSE_PROJECT_NAME"));
    let normal = |name: &str| {
        let kept = name
            .to_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_', "");
        kept.trim_start_matches(['-', '_']).to_owned()
    };
    let mut in_files = trees.iter().rev().filter_map(|tree| tree.get("name"));
    let in_file = in_files.find(|it| it.text().ok() != Some(""));
    let source = match (given.filter(|name| !name.is_empty()), in_file) {
        (Some(name), _) if normal(name) == *name => name.clone(),
        (Some(name), _) => {
            return Err(Error::new(format!(
                "{name:?} is not a valid project name: use lower-case letters, digits, `-` and \
                 `_`, and start with a letter or digit"
            )));
        }
        (None, Some(node)) => {
            let mut node = node.clone();
            interpolate::tree(&mut node, environment, &mut Vec::new())?;
            node.text()?.to_owned()
        }
        (None, None) => directory.file_name().unwrap_or_default().to_string_lossy().into_owned(),
    };
    let name = normal(&source);
    if name.is_empty() {
        return Err(Error::new(format!(
            "{source:?} has no ASCII letter or digit to make a project name from; set one with \
             -p, or with `name` in the file"
        )));
    }
    mesh_core::ids::check_name("project", &name)
        .map_err(|why| Error::new(format!("{why}; set one with -p, or with `name` in the file")))?;
    Ok(name)
}
