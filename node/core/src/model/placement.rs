//! Where a task may run, and what it takes up there.

use std::{borrow::Cow, fmt, ops::Add, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Node;
use crate::ids::ServiceName;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    pub constraints: Vec<Constraint>,
    /// Spread evenly over the values of each, the first taking precedence.
    pub spread_over: Vec<Attribute>,
    pub max_per_node: Option<u32>,
    pub with: Vec<ServiceName>,
    pub apart_from: Vec<ServiceName>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    pub millicpus: u64,
    pub memory: u64,
}

impl Resources {
    /// Combines CPU with CPU and memory with memory.
    pub fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            millicpus: combine(self.millicpus, other.millicpus),
            memory: combine(self.memory, other.memory),
        }
    }

    pub fn minus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

/// A property of a node that constraints and spreading can use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Attribute {
    Id,
    Hostname,
    Role,
    Os,
    Arch,
    Label(String),
}

impl Attribute {
    const FIXED: [(&str, Self); 5] = [
        ("node.id", Self::Id),
        ("node.hostname", Self::Hostname),
        ("node.role", Self::Role),
        ("node.platform.os", Self::Os),
        ("node.platform.arch", Self::Arch),
    ];

    pub fn of<'a>(&self, node: &'a Node) -> Option<Cow<'a, str>> {
        match self {
            Self::Id => Some(node.id.to_string().into()),
            Self::Hostname => Some(node.name().into()),
            // A label rather than Raft membership: the voters change, and tasks must not follow
            // them.
            Self::Role => Some(node.labels.get("role").map_or("manager", String::as_str).into()),
            Self::Os => Some(Cow::from(&node.profile.os)),
            Self::Arch => Some(Cow::from(&node.profile.arch)),
            Self::Label(key) => node.labels.get(key).map(Cow::from),
        }
    }
}

impl FromStr for Attribute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Swarm has separate engine and node labels; here both prefixes name the same set. As in
        // Swarm, only the label's own name is case-sensitive.
        let label = ["node.labels.", "engine.labels."].into_iter().find_map(|prefix| {
            let (start, key) = text.split_at_checked(prefix.len())?;
            start.eq_ignore_ascii_case(prefix).then_some(key)
        });
        if let Some(key) = label.filter(|key| !key.is_empty()) {
            return Ok(Self::Label(key.into()));
        }
        let fixed = Self::FIXED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        fixed.map(|(_, attribute)| attribute).ok_or_else(|| {
            let names = Self::FIXED.map(|(name, _)| name).join(", ");
            format!("`{text}` is not one of {names} or node.labels.KEY")
        })
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Label(key) = self {
            return write!(f, "node.labels.{key}");
        }
        let mut names = Self::FIXED.into_iter().filter(|(_, attribute)| attribute == self);
        names.try_for_each(|(name, _)| f.write_str(name))
    }
}

/// `ATTRIBUTE == VALUE` or `ATTRIBUTE != VALUE`. As in Swarm, values match in any case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Constraint {
    pub attribute: Attribute,
    pub equal: bool,
    pub value: String,
}

impl Constraint {
    pub fn admits(&self, node: &Node) -> bool {
        let wanted = match (&self.attribute, self.value.as_str()) {
            (Attribute::Arch, "amd64") => "x86_64",
            (Attribute::Arch, "arm64") => "aarch64",
            (_, value) => value,
        };
        self.attribute.of(node).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
            == self.equal
    }
}

impl FromStr for Constraint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let split = |operator, equal| Some((text.split_once(operator)?, equal));
        let ((attribute, value), equal) = split("==", true)
            .or_else(|| split("!=", false))
            .filter(|((_, value), _)| !value.trim().is_empty())
            .ok_or_else(|| {
                format!("`{text}` is not `ATTRIBUTE == VALUE` or `ATTRIBUTE != VALUE`")
            })?;
        Ok(Self { attribute: attribute.trim().parse()?, equal, value: value.trim().into() })
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.attribute, if self.equal { "==" } else { "!=" }, self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn as_in_swarm_only_a_labels_own_name_has_a_case() {
        for text in ["node.labels.Zone", "node.Labels.Zone", "ENGINE.LABELS.Zone"] {
            assert_eq!(text.parse(), Ok(Attribute::Label("Zone".into())));
        }
        assert!("node.Labels.".parse::<Attribute>().is_err());
    }
}
