//! Scenarios: small YAML files that list what happens in a simulation.

use std::{collections::BTreeMap, path::Path, time::Duration};

use mesh_compose::{Error, Fields, Node, Position};
use mesh_core::{
    ids::{RevisionNo, SlotNo},
    time::{Timestamp, millis},
};

macro_rules! scenarios {
    ($($name:literal),+) => {
        &[$(($name, include_str!(concat!("../scenarios/", $name, ".yaml")))),+]
    };
}

/// Each name, with its file.
pub const BUILT_IN_SCENARIOS: &[(&str, &str)] = scenarios![
    "good",
    "crashing",
    "failing",
    "slow",
    "node-lost",
    "node-back",
    "failover",
    "stale-standby",
    "surge"
];

/// Monday, 1 January 2024, at 10:00 UTC.
const START: Timestamp = Timestamp(1_704_103_200_000);
const LATENCY: Duration = Duration::from_millis(20);
const MAX_NODES: usize = 500;
const MAX_STEPS: usize = 1000;
const MAX_REQUESTS: u32 = 100_000;
const STEPS: &str =
    "a step: deploy, undo, resume, scale, secret, wait, lose, return, load or expect";

pub struct Scenario {
    pub name: String,
    pub start: Timestamp,
    /// The service that the steps apply to.
    pub service: Option<String>,
    /// Each node's labels. If empty, there are three nodes, which meet every constraint.
    pub nodes: BTreeMap<String, BTreeMap<String, String>>,
    /// The age of each standby copy when its home is cut off.
    pub standby_age: Option<Duration>,
    pub steps: Vec<(Position, Step)>,
}

pub enum Step {
    Deploy(Release),
    Undo,
    Resume,
    Scale(u32),
    Secret(String),
    Wait(Duration),
    Lose(Option<String>),
    Return,
    Load { requests: Option<u32>, signals: BTreeMap<String, f64> },
    Expect(Expectation),
}

#[derive(Default)]
pub struct Release {
    pub labels: BTreeMap<String, String>,
    /// If empty, the release changes the image instead.
    pub environment: BTreeMap<String, String>,
    /// The other services that get a new revision with it.
    pub with: Vec<String>,
    pub behaviour: Behaviour,
}

/// How the tasks of a revision behave.
#[derive(Clone)]
pub struct Behaviour {
    /// The fraction of their requests that fail.
    pub errors: f64,
    pub latency: Duration,
    pub exit: Option<i32>,
    pub after: Duration,
    pub output: String,
    /// The slots whose tasks exit. If empty, all of them.
    pub slots: Vec<SlotNo>,
    /// How many more times a task exits.
    pub times: u32,
}

impl Default for Behaviour {
    fn default() -> Self {
        let (errors, exit, after, output, slots) = Default::default();
        Self { errors, latency: LATENCY, exit, after, output, slots, times: u32::MAX }
    }
}

pub struct Expectation {
    pub outcome: Option<String>,
    pub revisions: Option<Vec<RevisionNo>>,
    pub healthy: Option<u32>,
    pub replicas: Option<u32>,
    /// Part of a line of the timeline since the last expectation.
    pub says: Option<String>,
}

impl Scenario {
    /// `name` is a built-in scenario or a file.
    pub fn load(name: &str) -> Result<Self, Error> {
        let text = match BUILT_IN_SCENARIOS.iter().find(|(it, _)| *it == name) {
            Some((_, text)) => (*text).into(),
            None if !name.contains(['.', '/']) && !Path::new(name).exists() => {
                let names = mesh_core::text::list(BUILT_IN_SCENARIOS.iter().map(|(it, _)| it));
                let why = format!("unknown scenario `{name}`; use a file, or one of {names}");
                return Err(Error::new(why));
            }
            None => mesh_compose::read_text(name.as_ref())?,
        };
        let root = mesh_compose::parse_yaml(&text, name.as_ref())?;
        let scenario = root.fields(|fields| {
            let nodes = |node: &Node| {
                node.each_value(|it| if it.is_null() { Ok(BTreeMap::new()) } else { it.texts() })
            };
            let steps = |node: &Node| node.each(|it| Ok((it.at.clone(), step(it)?)));
            Ok(Self {
                name: name.into(),
                start: fields.get("start", time)?.unwrap_or(START),
                service: fields.get("service", Node::owned)?,
                nodes: fields.get("nodes", nodes)?.unwrap_or_default(),
                standby_age: fields.get("standby_age", Node::duration)?,
                steps: fields.get("steps", steps)?.unwrap_or_default(),
            })
        })?;
        if !(1..=MAX_STEPS).contains(&scenario.steps.len()) || scenario.nodes.len() > MAX_NODES {
            return Err(root.error(format!(
                "a scenario needs 1 to {MAX_STEPS} `steps`, and up to {MAX_NODES} `nodes`"
            )));
        }
        Ok(scenario)
    }
}

fn time(node: &Node) -> Result<Timestamp, Error> {
    let time = humantime::parse_rfc3339_weak(node.text()?)
        .ok()
        .and_then(|it| it.duration_since(std::time::UNIX_EPOCH).ok());
    time.map(|it| Timestamp(millis(it)))
        .ok_or_else(|| node.expected("a time in UTC, such as 2024-01-06T22:00:00Z"))
}

fn step(node: &Node) -> Result<Step, Error> {
    let bare = |word: &str| match word {
        "deploy" => Ok(Step::Deploy(Release::default())),
        "undo" => Ok(Step::Undo),
        "resume" => Ok(Step::Resume),
        "lose" => Ok(Step::Lose(None)),
        "return" => Ok(Step::Return),
        _ => Err(node.expected(STEPS)),
    };
    if let Ok(word) = node.text() {
        return bare(word);
    }
    match &Vec::from_iter(node.entries())[..] {
        [(word, value)] if value.is_null() => return bare(word),
        [_] => {}
        _ => return Err(node.expected(&format!("{STEPS}, each as its own list item"))),
    }
    let steps = node.fields(|fields| {
        Ok([
            fields.get("deploy", |it| it.fields(release))?.map(Step::Deploy),
            fields.get("scale", Node::count)?.map(Step::Scale),
            fields.get("secret", Node::owned)?.map(Step::Secret),
            fields.get("wait", Node::duration)?.map(Step::Wait),
            fields.get("lose", Node::owned)?.map(Some).map(Step::Lose),
            fields.get("load", |it| it.fields(load))?,
            fields.get("expect", |it| it.fields(expectation))?.map(Step::Expect),
        ])
    })?;
    steps.into_iter().flatten().next().ok_or_else(|| node.expected(STEPS))
}

fn release(fields: &mut Fields) -> Result<Release, Error> {
    let mut release = Release::default();
    fields.set("labels", &mut release.labels, Node::texts)?;
    fields.set("environment", &mut release.environment, Node::texts)?;
    fields.set("with", &mut release.with, |it| it.each(Node::owned))?;
    let Behaviour { errors, latency, exit, after, output, slots, times } = &mut release.behaviour;
    fields.set("errors", errors, Node::ratio)?;
    fields.set("latency", latency, Node::duration)?;
    fields.set("exit", exit, |it| {
        let status = u8::try_from(it.count()?);
        Ok(Some(status.map_err(|_| it.expected("an exit status up to 255"))?.into()))
    })?;
    fields.set("after", after, Node::duration)?;
    fields.set("output", output, Node::owned)?;
    fields.set("slots", slots, |it| it.each(Node::count))?;
    fields.set("times", times, Node::count)?;
    Ok(release)
}

fn load(fields: &mut Fields) -> Result<Step, Error> {
    let rate = |it: &Node| {
        Some(it.count()?)
            .filter(|it| *it <= MAX_REQUESTS)
            .ok_or_else(|| it.expected(&format!("at most {MAX_REQUESTS} requests per second")))
    };
    let number = |it: &Node| {
        let number = it.text()?.parse().ok().filter(|it: &f64| it.is_finite());
        number.ok_or_else(|| it.expected("a number"))
    };

    Ok(Step::Load {
        requests: fields.get("requests", rate)?,
        signals: fields.get("signals", |it| it.each_value(number))?.unwrap_or_default(),
    })
}

fn expectation(fields: &mut Fields) -> Result<Expectation, Error> {
    Ok(Expectation {
        outcome: fields.get("outcome", Node::owned)?,
        revisions: fields.get("revisions", |it| it.each(Node::count))?,
        healthy: fields.get("healthy", Node::count)?,
        replicas: fields.get("replicas", Node::count)?,
        says: fields.get("says", Node::owned)?,
    })
}
