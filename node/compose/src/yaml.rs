//! A YAML document as a tree that keeps each value's text and position.
//!
//! Compose gives a scalar its type by its key, after interpolation: `1.10` is a version in
//! `environment`, and `"${N}"` is a number in `replicas`. So the tree is built from the parser's
//! events, before anything has guessed at types.

use std::{collections::HashMap, path::Path, sync::Arc};

use granit_parser::{Event, Parser, ScalarStyle, Span, StrInput, Tag};
use indexmap::IndexMap;

use crate::{Position, error::Result};

const MAX_DEPTH: usize = 64;
/// The size limit of a tree with its aliases expanded. A node counts [`NODE_WEIGHT`] plus its text.
pub const MAX_WEIGHT: usize = 64 << 20;
const NODE_WEIGHT: usize = 128;

#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    pub at: Position,
    pub merging: Merging,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    /// `plain` if it was written without quotes.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Map),
}

/// Each key with its position and its value.
pub type Map = IndexMap<String, (Position, Node)>;

/// How a value combines with that of an earlier file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merging {
    Merge,
    Override,
    Reset,
}

impl Node {
    pub fn new(value: Value, at: &Position) -> Self {
        Self { value, at: at.clone(), merging: Merging::Merge }
    }

    pub fn null(at: &Position) -> Self {
        Self::new(Value::Null, at)
    }

    pub fn string(text: impl Into<String>, at: &Position) -> Self {
        Self::new(Value::Scalar { text: text.into(), plain: false }, at)
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Map(map) = &self.value else { return None };
        map.get(key).map(|(_, node)| node).filter(|node| !node.is_null())
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        let Value::Map(map) = &mut self.value else { return None };
        map.get_mut(key).map(|(_, node)| node)
    }

    /// Does nothing unless this is a mapping.
    pub fn insert(&mut self, key: &str, node: Self) {
        if let Value::Map(map) = &mut self.value {
            map.insert(key.into(), (node.at.clone(), node));
        }
    }

    /// Returns `None` for a null or a `!reset`.
    pub fn remove(&mut self, key: &str) -> Option<Self> {
        let Value::Map(map) = &mut self.value else { return None };
        map.shift_remove(key)
            .map(|(_, node)| node)
            .filter(|node| !node.is_null() && node.merging != Merging::Reset)
    }

    /// The value of `key`, which becomes an empty mapping if there is none.
    pub fn section(&mut self, key: &str) -> Option<&mut Self> {
        if self.get(key).is_none() {
            self.insert(key, Self::new(Value::Map(Map::new()), &self.at));
        }
        self.get_mut(key)
    }

    /// Empty unless this is a mapping.
    pub fn entries(&self) -> impl Iterator<Item = (&String, &Self)> {
        self.map().into_iter().flatten().map(|(key, (_, node))| (key, node))
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = (&String, &mut Self)> {
        let map = if let Value::Map(map) = &mut self.value { Some(map) } else { None };
        map.into_iter().flatten().map(|(key, (_, node))| (key, node))
    }

    /// The items of the list at `key`, if there is one.
    pub fn items(&self, key: &str) -> &[Self] {
        self.get(key).and_then(|node| node.list().ok()).unwrap_or_default()
    }

    pub fn text_at(&self, key: &str) -> Option<&str> {
        self.get(key)?.text().ok()
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Its weight and its height.
    pub fn measure(&self) -> (usize, usize) {
        let sum = |(weight, height): (usize, usize), (key, child): (usize, &Self)| {
            let (more, below) = child.measure();
            (weight + key + more, height.max(below + 1))
        };
        match &self.value {
            Value::Null => (NODE_WEIGHT, 0),
            Value::Scalar { text, .. } => (NODE_WEIGHT + text.len(), 0),
            Value::List(items) => items.iter().map(|item| (0, item)).fold((NODE_WEIGHT, 0), sum),
            Value::Map(map) => {
                map.iter().map(|(key, (_, it))| (key.len(), it)).fold((NODE_WEIGHT, 0), sum)
            }
        }
    }
}

/// Returns the documents that are not empty. Relative paths in them start from `base`.
pub fn parse(text: &str, file: &Path, base: &Path) -> Result<Vec<Node>> {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        file: file.into(),
        base: base.into(),
        anchors: HashMap::new(),
        weight: 0,
    };
    let mut documents = Vec::new();
    loop {
        match builder.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(documents),
            (event, at) if event.is_node() || event.is_alias() => {
                documents.extend(Some(builder.node(event, at, 0)?).filter(|it| !it.is_null()));
            }
            _ => {}
        }
    }
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    file: Arc<Path>,
    base: Arc<Path>,
    anchors: HashMap<usize, Node>,
    weight: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Position)> {
        let position = |line, column: usize| Position {
            file: self.file.clone(),
            base: self.base.clone(),
            line,
            column: column + 1,
        };
        loop {
            match self.parser.next() {
                Some(Ok((Event::Comment { .. } | Event::Anchor { .. }, _))) => {}
                Some(Ok((event, Span { start, .. }))) => {
                    return Ok((event, position(start.line(), start.col())));
                }
                Some(Err(error)) => {
                    let at = position(error.marker().line(), error.marker().col());
                    return Err(at.error(format!("invalid YAML: {}", error.info())));
                }
                None => return Err(position(1, 0).error("invalid YAML: unexpected end of file")),
            }
        }
    }

    fn check_limits(&mut self, (weight, depth): (usize, usize), at: &Position) -> Result<()> {
        self.weight += weight;
        if depth > MAX_DEPTH {
            return Err(at.error(format!("this value is nested more than {MAX_DEPTH} levels deep")));
        }
        if self.weight > MAX_WEIGHT {
            return Err(at.error("the file is too large once its aliases are expanded"));
        }
        Ok(())
    }

    fn node(&mut self, event: Event<'a>, at: Position, depth: usize) -> Result<Node> {
        self.check_limits((NODE_WEIGHT, depth), &at)?;
        let merging = merging(event.tag(), &at)?;
        let value = match &event {
            Event::Alias { anchor_id, .. } => {
                let node = self
                    .anchors
                    .get(anchor_id)
                    .ok_or_else(|| at.error("this alias is inside its own anchor"))?;
                let (weight, height) = node.measure();
                self.check_limits((weight, depth + height), &at)?;
                return Ok(self.anchors[anchor_id].clone());
            }
            Event::Scalar { value, style, tag, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. })
                    && !tag.as_ref().is_some_and(|it| it.is_yaml_core_schema_tag("str"));
                match &**value {
                    "" | "~" | "null" | "Null" | "NULL" if plain => Value::Null,
                    text if text.contains('\0') => {
                        return Err(at.error("a value cannot contain a NUL character"));
                    }
                    text => Value::Scalar { text: text.into(), plain },
                }
            }
            Event::SequenceStart { .. } => Value::List(self.list(depth)?),
            Event::MappingStart { .. } => Value::Map(self.map(depth)?),
            _ => return Err(at.error("invalid YAML: a value was expected")),
        };
        let node = Node { value, at, merging };
        if let Some(anchor) = event.anchor_id() {
            self.check_limits((node.measure().0, depth), &node.at)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(items),
                (event, at) => items.push(self.node(event, at, depth + 1)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Map> {
        let (mut map, mut inherited) = (Map::new(), Vec::new());
        loop {
            let key = match self.next()? {
                (Event::MappingEnd { .. }, _) => break,
                (event, at) => self.node(event, at, depth + 1)?,
            };
            let (event, at) = self.next()?;
            let mut node = self.node(event, at, depth + 1)?;
            match key.value {
                Value::Scalar { text, plain: true } if text == "<<" => match node.value {
                    Value::List(sources) => inherited.extend(sources),
                    _ => inherited.push(node),
                },
                Value::Scalar { text, .. } => {
                    if let Some((first, _)) = map.get(&text) {
                        let why = format!("duplicate key `{text}`, first on line {}", first.line);
                        return Err(key.at.error(why));
                    }
                    if node.is_null() {
                        node.at = key.at.clone();
                    }
                    map.insert(text, (key.at, node));
                }
                _ => return Err(key.at.error("a key must be a string")),
            }
        }
        for source in inherited {
            let Value::Map(entries) = source.value else {
                return Err(source.at.error("`<<` needs a mapping or a list of mappings"));
            };
            entries.into_iter().for_each(|(key, entry)| _ = map.entry(key).or_insert(entry));
        }
        Ok(map)
    }
}

fn merging(tag: Option<&Tag>, at: &Position) -> Result<Merging> {
    match tag.filter(|tag| !tag.is_yaml_core_schema()).map(Tag::original).as_deref() {
        None => Ok(Merging::Merge),
        Some("!override") => Ok(Merging::Override),
        Some("!reset") => Ok(Merging::Reset),
        Some(tag) => {
            Err(at.error(format!("unknown tag `{tag}`; quote the value if it is a string")))
        }
    }
}
