//! Scenarios: small YAML files that list what happens in a simulation.

use std::{collections::BTreeMap, path::Path, time::Duration};

use mesh_compose::{Error, Fields, Node, Position};
use mesh_core::{
    ids::{RevisionNo, SlotNo},
    model::check_replayed_path,
    signals::Outcome,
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
    "not-found",
    "empty",
    "redirecting",
    "broken-off",
    "grpc-failing",
    "cold-start",
    "new-assets",
    "one-route",
    "quiet-failing",
    "quiet-good",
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
const MAX_REQUESTS: f64 = 100_000.0;
const MAX_ROUTES: u32 = 999;
const STEPS: &str = "a step: deploy, undo, resume, approve, fact, scale, secret, remove, wait, \
     lose, return, load or expect";

pub struct Scenario {
    pub name: String,
    pub start: Timestamp,
    /// The mesh's `time-zone`.
    pub time_zone: Option<String>,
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
    /// By this user.
    Approve(String),
    /// An empty value removes the fact.
    Facts(BTreeMap<String, String>),
    /// With `cascade`, or without.
    Remove(bool),
    Scale(u32),
    Secret(String),
    Wait(Duration),
    Lose(Option<String>),
    Return,
    Load {
        requests: Option<f64>,
        paths: Option<Vec<String>>,
        scanners: Option<f64>,
        signals: BTreeMap<String, f64>,
    },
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
    /// The fraction of their requests to `paths` that get `answer`.
    pub errors: f64,
    pub answer: Outcome,
    /// If empty, all of them.
    pub paths: Vec<String>,
    pub latency: Duration,
    /// Each task's first so many requests take so long.
    pub warm_up: (u32, Duration),
    /// What each task reports, whatever the load.
    pub signals: BTreeMap<String, f64>,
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
        let (errors, paths, warm_up, exit, after, output, slots) = Default::default();
        let (answer, latency) = (Outcome::ServerError, LATENCY);
        Self {
            errors,
            answer,
            paths,
            latency,
            warm_up,
            signals: BTreeMap::new(),
            exit,
            after,
            output,
            slots,
            times: u32::MAX,
        }
    }
}

impl Behaviour {
    pub fn applies_to(&self, path: &str) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|it| it == path)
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
                time_zone: fields.get("time_zone", time_zone)?,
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
        match scenario.unrequested_route() {
            Some(path) => Err(root.error(format!(
                "a `deploy` step fails `{path}`, which nobody requests; add it to the `routes` \
                 of a `load` step"
            ))),
            None => Ok(scenario),
        }
    }

    fn unrequested_route(&self) -> Option<&String> {
        let (mut failing, mut requested) = (Vec::new(), Vec::new());
        for (_, step) in &self.steps {
            match step {
                Step::Deploy(release) => failing.extend(&release.behaviour.paths),
                Step::Load { paths, .. } => requested.extend(paths.iter().flatten()),
                _ => {}
            }
        }
        failing.into_iter().find(|it| *it != "/" && !requested.contains(it))
    }
}

fn time(node: &Node) -> Result<Timestamp, Error> {
    let time = humantime::parse_rfc3339_weak(node.text()?)
        .ok()
        .and_then(|it| it.duration_since(std::time::UNIX_EPOCH).ok());
    time.map(|it| Timestamp(millis(it)))
        .ok_or_else(|| node.expected("a time in UTC, such as 2024-01-06T22:00:00Z"))
}

fn time_zone(node: &Node) -> Result<String, Error> {
    let name = node.owned()?;
    jiff::tz::TimeZone::get(&name)
        .map(|_| name)
        .map_err(|_| node.expected("a time zone, such as Europe/Berlin"))
}

fn step(node: &Node) -> Result<Step, Error> {
    let bare = |word: &str| match word {
        "deploy" => Ok(Step::Deploy(Release::default())),
        "undo" => Ok(Step::Undo),
        "resume" => Ok(Step::Resume),
        "approve" => Ok(Step::Approve("reviewer".into())),
        "remove" => Ok(Step::Remove(false)),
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
            fields.get("approve", Node::owned)?.map(Step::Approve),
            fields
                .get("fact", |it| {
                    it.each_value(|it| if it.is_null() { Ok(String::new()) } else { it.owned() })
                })?
                .map(Step::Facts),
            fields.get("remove", |it| it.fields(|it| it.flag("cascade")))?.map(Step::Remove),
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
    let Behaviour {
        errors,
        answer,
        paths,
        latency,
        warm_up,
        signals,
        exit,
        after,
        output,
        slots,
        times,
    } = &mut release.behaviour;
    let given = fields.get("status", outcome)?;
    fields.set("routes", paths, |it| it.each(path))?;
    *answer = given.unwrap_or(*answer);
    *errors = f64::from(given.is_some() || !paths.is_empty());
    fields.set("errors", errors, Node::ratio)?;
    fields.set("warm_up", warm_up, |node| {
        let (requests, latency) = node.fields(|it| {
            Ok((it.get("requests", Node::count)?, it.get("latency", Node::duration)?))
        })?;
        requests.zip(latency).ok_or_else(|| node.expected("both `requests` and `latency`"))
    })?;
    fields.set("signals", signals, |it| it.each_value(number))?;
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

fn outcome(node: &Node) -> Result<Outcome, Error> {
    let word = node.text()?;
    let status = word.parse().ok().filter(|it| (200..600).contains(it)).map(Outcome::of_status);
    status.or(word.parse().ok()).ok_or_else(|| {
        node.expected("an HTTP status, or an outcome such as empty, broken or grpc-internal")
    })
}

fn path(node: &Node) -> Result<String, Error> {
    let path = node.owned()?;
    check_replayed_path(&path).map(|()| path).map_err(|why| node.error(why))
}

/// A list of paths, or a number of them.
fn routes(node: &Node) -> Result<Vec<String>, Error> {
    let paths = match node.count() {
        Ok(count) => (1..=count.min(MAX_ROUTES + 1)).map(|it| format!("/page-{it}")).collect(),
        Err(_) => node.each(path)?,
    };
    let fits = (1..=MAX_ROUTES as usize).contains(&paths.len());
    fits.then_some(paths).ok_or_else(|| node.expected(&format!("1 to {MAX_ROUTES} routes")))
}

fn number(node: &Node) -> Result<f64, Error> {
    let number = node.text()?.parse().ok().filter(|it: &f64| it.is_finite());
    number.ok_or_else(|| node.expected("a number"))
}

fn load(fields: &mut Fields) -> Result<Step, Error> {
    let rate = |it: &Node| {
        let rate = it.text()?.parse().ok().filter(|it| (0.0..=MAX_REQUESTS).contains(it));
        rate.ok_or_else(|| it.expected(&format!("at most {MAX_REQUESTS} requests per second")))
    };
    Ok(Step::Load {
        requests: fields.get("requests", rate)?,
        paths: fields.get("routes", routes)?,
        scanners: fields.get("scanners", Node::ratio)?,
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
