//! The commands that replicate a database, and what a service must be like to use them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    model::{MountSource, Scale, ServiceSpec, Template},
    policy::Reschedule,
    words::words,
};

/// Each copy must answer an election, and is named in the primary's settings.
pub const MAX_COPIES: u32 = 16;
/// The path of a shipped recipe's script, in the environment of its tasks.
pub const SCRIPT_VARIABLE: &str = "MESH_RECIPE";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Recipe {
    Postgres,
    Redis,
    Custom(Box<RecipeCommands>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RecipeCommands {
    /// A commit waits until a replica has it.
    pub synchronous: bool,
    /// Runs as the task, with the task's own command as its arguments.
    pub start: Vec<String>,
    pub position: Vec<String>,
    pub fence: Vec<String>,
    pub promote: Vec<String>,
    pub follow: Vec<String>,
    pub rejoin: Vec<String>,
}

words! {
    RecipeStep {
        Start = "start",
        Position = "position",
        Fence = "fence",
        Promote = "promote",
        Follow = "follow",
        /// The `rejoin` command, for a copy that has diverged.
        Rewind = "rewind",
        /// The `rejoin` command, for a copy that has to start from nothing.
        Clone = "clone",
    }
}

impl Recipe {
    pub fn is_synchronous(&self) -> bool {
        match self {
            Self::Postgres => true,
            Self::Redis => false,
            Self::Custom(commands) => commands.synchronous,
        }
    }

    pub fn default_port(&self) -> Option<u16> {
        match self {
            Self::Postgres => Some(5432),
            Self::Redis => Some(6379),
            Self::Custom(_) => None,
        }
    }

    /// The port of a task of `template` that replicas connect to.
    pub fn port_in(&self, template: &Template) -> Option<u16> {
        let targets = || template.networking.targets();
        targets().find(|it| Some(*it) == self.default_port()).or_else(|| targets().next())
    }

    pub fn command(&self, step: RecipeStep) -> Vec<String> {
        let Self::Custom(commands) = self else {
            let script = format!("exec sh \"${SCRIPT_VARIABLE}\" \"$@\"");
            return ["sh", "-c", &script, "sh", step.word()].map(String::from).into();
        };
        match step {
            RecipeStep::Start => &commands.start,
            RecipeStep::Position => &commands.position,
            RecipeStep::Fence => &commands.fence,
            RecipeStep::Promote => &commands.promote,
            RecipeStep::Follow => &commands.follow,
            RecipeStep::Rewind | RecipeStep::Clone => &commands.rejoin,
        }
        .clone()
    }

    fn check(&self, template: &Template) -> Result<(), String> {
        match self {
            Self::Postgres => check_postgres_flags(template),
            Self::Redis => check_redis_command(template),
            Self::Custom(it) => {
                let commands = [
                    ("position", &it.position),
                    ("fence", &it.fence),
                    ("promote", &it.promote),
                    ("follow", &it.follow),
                    ("rejoin", &it.rejoin),
                ];
                let missing = commands.into_iter().find(|(_, words)| words.is_empty());
                missing.map_or(Ok(()), |(key, _)| Err(format!("the recipe needs `{key}`")))
            }
        }
    }
}

/// The recipe checks the running server too, which covers its configuration files.
fn check_postgres_flags(template: &Template) -> Result<(), String> {
    const ON: &[&str] = &["on", "true", "yes", "1"];
    for word in template.argv().flat_map(|it| it.split_whitespace()) {
        let word = word.replace(['"', '\''], "").to_lowercase();
        let setting = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(&word);
        let Some((name, value)) = setting.split_once('=') else { continue };
        let name = name.replace('-', "_");
        let is_allowed = match name.as_str() {
            "fsync" | "full_page_writes" | "wal_log_hints" | "hot_standby" => ON.contains(&value),
            "synchronous_commit" => ON.contains(&value) || value == "remote_apply",
            "wal_level" => value != "minimal",
            "synchronous_standby_names" | "primary_conninfo" => false,
            _ => true,
        };
        if !is_allowed {
            return Err(format!(
                "the command sets `{name}={value}`, with which a failover could lose commits; \
                 remove that flag"
            ));
        }
    }
    Ok(())
}

/// The recipe appends a flag, which a shell would swallow. Redis would then start as a primary.
fn check_redis_command(template: &Template) -> Result<(), String> {
    let is_script = template.argv().any(|it| it.contains("-server ") || it.contains("-server\n"));
    if is_script {
        return Err(
            "the `redis` recipe adds flags to the command, so that must be `redis-server` \
                    with its arguments, and not a shell script"
                .into(),
        );
    }
    Ok(())
}

impl Scale {
    pub(crate) fn check_copies(self) -> Result<(), String> {
        match self {
            Self::Replicas(..=MAX_COPIES) => Ok(()),
            Self::Replicas(_) => {
                Err(format!("with `x-mesh.replication` the limit is {MAX_COPIES} replicas"))
            }
            Self::Global => {
                Err("`x-mesh.replication` needs `deploy.replicas`, not `global`".into())
            }
        }
    }
}

impl ServiceSpec {
    pub fn check_replication(&self) -> Result<(), String> {
        let Self { template, settings, .. } = self;
        let Some(recipe) = &*template.recipe else { return Ok(()) };
        let conflicts = [
            (template.singleton, "`x-mesh.singleton`"),
            (template.sidecar().is_some(), "another service's network or volumes"),
            (template.placement.max_per_node != Some(1), "more than one replica on a node"),
            (template.networking.proxy_protocol.is_some(), "`x-mesh.proxy_protocol`"),
            (settings.schedule.is_some(), "`x-mesh.schedule`"),
            (settings.scale_bounds.is_some(), "`x-mesh.scale`"),
            (settings.must_complete, "`service_completed_successfully`"),
            (settings.reschedule == Reschedule::Always, "`reschedule: always`"),
            (!settings.standbys.is_empty(), "a volume's `x-mesh.standby`"),
            (template.data_paths().next().is_some(), "a writable bind mount; mark that `ro`"),
        ];
        if let Some((_, other)) = conflicts.into_iter().find(|(is_used, _)| *is_used) {
            return Err(format!("`x-mesh.replication` cannot be used with {other}"));
        }
        let written = template.mounts.iter().filter(|it| !it.read_only && !it.shared);
        let volumes = Vec::from_iter(written.filter_map(|it| match &it.source {
            MountSource::Volume(volume) => Some(volume),
            _ => None,
        }));
        if volumes.is_empty() {
            return Err("`x-mesh.replication` needs a named volume for the data".into());
        }
        if volumes.iter().any(|it| it.external || !it.is_per_slot()) {
            return Err("each replica gets a volume of its own, so a replicated service's volume \
                        cannot be `external` or named after a node; give an existing one by `name`"
                .into());
        }
        if recipe.port_in(template).is_none() || !template.may_listen() {
            return Err("the replicas need a port to reach the primary; add `expose`".into());
        }
        recipe.check(template)
    }
}
