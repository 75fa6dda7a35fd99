//! Reading a mapping key by key, so that whatever is left over is an error.

use crate::{
    Warning,
    error::Result,
    yaml::{Map, Node},
};

pub struct Fields<'a> {
    map: Option<&'a Map>,
    /// Every key that has been asked for.
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub(crate) fn of(node: &'a Node) -> Result<Self> {
        let map = if node.is_null() { None } else { Some(node.map()?) };
        Ok(Self { map, known: Vec::new() })
    }

    pub fn node(&mut self, key: &'static str) -> Option<&'a Node> {
        self.known.push(key);
        self.map?.get(key).map(|(_, node)| node).filter(|node| !node.is_null())
    }

    pub fn get<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<Option<T>> {
        self.node(key).map(read).transpose().map_err(|error| error.within(key))
    }

    /// Overwrites `field` if the key is there.
    pub fn set<T>(
        &mut self,
        key: &'static str,
        field: &mut T,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<()> {
        self.get(key, read)?.into_iter().for_each(|value| *field = value);
        Ok(())
    }

    /// Overwrites `field` with the value that goes with the key's word in `choices`.
    pub fn choose<T: Copy>(
        &mut self,
        key: &'static str,
        field: &mut T,
        choices: &[(&str, T)],
    ) -> Result<()> {
        self.set(key, field, |node| node.one_of(choices))
    }

    /// A string, of which an empty one counts as absent.
    pub fn non_empty(&mut self, key: &'static str) -> Result<Option<String>> {
        Ok(self.get(key, Node::owned)?.filter(|it| !it.is_empty()))
    }

    /// A boolean that is false by default.
    pub fn flag(&mut self, key: &'static str) -> Result<bool> {
        Ok(self.get(key, Node::boolean)? == Some(true))
    }

    /// Reads a nested mapping, if it is there.
    pub fn nested(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.get(key, |node| node.fields(read)).map(drop)
    }

    /// Warns about keys that are safe to ignore, each with its reason.
    pub fn ignore(&mut self, keys: &[(&'static str, &str)], warnings: &mut Vec<Warning>) {
        for (key, why) in keys {
            if let Some((at, _)) = self.node(key).and(self.map).and_then(|map| map.get(*key)) {
                warnings.push(at.warning(format!("`{key}` is ignored: {why}")));
            }
        }
    }

    /// Refuses keys that are valid Compose but that meshnode cannot enforce.
    pub fn refuse(&mut self, keys: &[&'static str], why: &str) -> Result<()> {
        for key in keys {
            if let Some((at, _)) = self.node(key).and(self.map).and_then(|map| map.get(*key)) {
                return Err(at.error(format!("`{key}` {why}")));
            }
        }
        Ok(())
    }

    pub(crate) fn refuse_leftovers(&self) -> Result<()> {
        let mut entries = self.map.into_iter().flatten();
        // Any `x-` key is allowed, except a typo of `x-mesh`, whose settings would be lost.
        let is_extension = |key: &str| {
            key.starts_with("x-")
                && !(self.known.contains(&"x-mesh") && strsim::osa_distance(key, "x-mesh") == 1)
        };
        let Some((key, (at, _))) =
            entries.find(|(key, _)| !self.known.contains(&key.as_str()) && !is_extension(key))
        else {
            return Ok(());
        };
        Err(at.error(match key.as_str() {
            "replicas" if self.known.contains(&"deploy") => "put `replicas` under `deploy`".into(),
            "judge" if self.known.contains(&"policies") => "put `judge` under `policies`".into(),
            "replication" | "replay_requests" | "sleep_after" if self.known.contains(&"x-mesh") => {
                format!("put `{key}` under `x-mesh`")
            }
            _ => unknown("key", key, self.known.iter().copied()),
        }))
    }
}

/// "unknown key `replcas`; did you mean `replicas`?"
pub fn unknown<'a>(what: &str, word: &str, valid: impl Iterator<Item = &'a str>) -> String {
    let word = mesh_core::text::clip(word, 60);
    let likeness =
        |other: &&str| strsim::normalized_damerau_levenshtein(&word.to_lowercase(), other);
    match valid.max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(&nearest) >= 0.5 => {
            format!("unknown {what} `{word}`; did you mean `{nearest}`?")
        }
        Some(nearest) => format!("unknown {what} `{word}`; the closest valid one is `{nearest}`"),
        None => format!("unknown {what} `{word}`"),
    }
}
