//! `meshnode policy`.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use mesh_api::{
    DecisionView, DefaultPolicy, DefaultView, PolicyView, StoredModule, Why, client,
    client::{Client, Method, escape},
};
use mesh_compose::{MAX_MODULE_BYTES, read_bytes};
use mesh_core::{
    policy::{BUILT_IN, Hook},
    text,
};
use serde_json::{Map, Value, json};

use super::{scaffold, scaffold::Language, simulate};
use crate::{
    exit::invalid,
    flags, modules, output,
    output::{Column, or_dash, say, show, show_table},
    replay::{Replayed, complete, part_of},
};

const MAX_QUESTION_BYTES: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Upload a policy module under a name, or replace the module that has the name
    #[command(allow_missing_positional = true)]
    Add {
        /// The policy's name [default: the file name, without its extension]
        name: Option<String>,
        file: PathBuf,
    },
    /// List policies
    Ls,
    /// Put back the module that the last `policy add` replaced
    Undo { name: String },
    /// Remove a policy that nothing uses
    Rm { name: String },
    /// Set a hook's policy for services that do not choose one; `builtin` resets it
    Default {
        hook: Hook,
        name: String,
        /// The policy's settings, as a JSON object
        #[arg(long, default_value = "{}", value_name = "JSON", value_parser = flags::json_object)]
        settings: Map<String, Value>,
        /// Only record this policy's answers for comparison, without acting on them
        #[arg(long, conflicts_with_all = ["required", "add", "projects", "remove"])]
        shadow: bool,
        /// Ask it whatever a service chooses
        #[arg(long)]
        required: bool,
        /// Keep the hook's other defaults, which are otherwise replaced
        #[arg(long)]
        add: bool,
        /// Apply it only to these projects
        #[arg(short, long = "project", value_name = "PROJECT", value_delimiter = ',')]
        projects: Vec<String>,
        /// Remove it from the hook's defaults, and keep the others
        #[arg(long, conflicts_with_all = ["required", "add", "projects", "settings"])]
        remove: bool,
    },
    /// Create a policy project that is ready to build
    New {
        /// The language to write the policy in
        #[arg(long, value_name = "LANGUAGE", default_value = "rust")]
        lang: Language,
        /// Start from a template for this hook [default: an on-failure example]
        #[arg(long)]
        hook: Option<Hook>,
        #[arg(default_value = "policy")]
        directory: PathBuf,
    },
    /// Run a policy on a JSON question from standard input; needs no node
    Run {
        /// A file, or the name of a policy
        module: String,
        hook: Hook,
    },
    /// Test Compose files and their policies against simulated scenarios; needs no node
    Simulate(simulate::Options),
    /// Replay a service's recorded decisions with a policy, and show where it differs
    Replay {
        /// A file, or the name of a policy
        module: String,
        service: String,
        /// Replay only this hook's decisions
        #[arg(long)]
        hook: Option<Hook>,
        /// Use these settings instead of the recorded ones
        #[arg(long, value_name = "JSON", value_parser = flags::json_object)]
        settings: Option<Map<String, Value>>,
    },
}

pub async fn policy(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Add { name, file } => add(client, name, &file).await,
        Command::Ls => list(client).await,
        Command::Rm { name } => {
            let path = format!("policies/{}", escape(&name));
            client.send(Method::DELETE, &path, Vec::new()).await.map(drop)
        }
        Command::Undo { name } => {
            client.change(&format!("policies/{}/undo", escape(&name)), &()).await.map(drop)
        }
        Command::Default { hook, name, settings, shadow, required, add, projects, remove } => {
            let projects = projects.into_iter().collect();
            let request =
                DefaultPolicy { hook, name, settings, shadow, required, add, projects, remove };
            client.change("default-policy", &request).await.map(drop)
        }
        Command::New { lang, hook, directory } => scaffold::write(lang, hook, &directory),
        Command::Simulate(options) => simulate::simulate(client, options).await,
        Command::Run { module, hook } => run(client, &module, hook).await,
        Command::Replay { module, service, hook, settings } => {
            replay(client, &module, &service, hook, settings).await
        }
    }
}

async fn add(client: &Client, name: Option<String>, file: &Path) -> Result<()> {
    let name =
        name.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy().into_owned());
    let wasm = read_bytes(file, MAX_MODULE_BYTES)?;
    let sent = client.send(Method::POST, &format!("policies/{}", escape(&name)), wasm).await;
    let stored: StoredModule =
        client::json(sent.with_context(|| format!("cannot add {}", file.display()))?).await?;
    show(&stored, |it| {
        say(format_args!(
            "added policy {name} ({}) for {}",
            it.digest.short(),
            text::list(&it.hooks)
        ))
    });
    Ok(())
}

async fn list(client: &Client) -> Result<()> {
    let columns: [Column<PolicyView>; _] = [
        ("NAME", |it| it.name.clone()),
        ("DIGEST", |it| or_dash(it.digest.map(|digest| digest.short()))),
        ("HOOKS", |it| if it.hooks == Hook::ALL { "all".into() } else { text::list(&it.hooks) }),
        ("DEFAULT FOR", describe_defaults),
        ("USED BY", |it| text::list(&it.used_by)),
        ("PREVIOUS", |it| or_dash(it.previous_digest.map(|digest| digest.short()))),
    ];
    client.get("policies?all=true").await.map(|all: Vec<_>| show_table(&all, columns))
}

fn describe_defaults(policy: &PolicyView) -> String {
    let describe = |DefaultView { hook, required, projects, .. }: &DefaultView| match (
        required,
        Vec::from_iter(projects.iter().cloned()).join(" "),
    ) {
        (false, projects) if projects.is_empty() => hook.to_string(),
        (true, projects) if projects.is_empty() => format!("{hook} (required)"),
        (false, projects) => format!("{hook} (in {projects})"),
        (true, projects) => format!("{hook} (required in {projects})"),
    };
    match policy.defaults.is_empty() {
        true => text::list(&policy.default_for),
        false => text::list(policy.defaults.iter().map(describe)),
    }
}

async fn run(client: &Client, module: &str, hook: Hook) -> Result<()> {
    let question = read_question(hook).map_err(|error| {
        invalid(format!("standard input is not a valid {hook} question: {error:#}"))
    })?;
    let (_, program) = modules::load(client, module).await?;
    modules::require(&program, module, hook)?;
    let run = program.ask(hook, question, None).await;
    run.output.lines().for_each(output::note);
    match run.answer {
        Ok(answer) => output::print_json(&answer.to_json()),
        Err(error) => {
            let fallback = hook
                .fallback()
                .map_or("ask the built-in policy".into(), |action| format!("answer {action}"));
            bail!("the policy failed, so a mesh would {fallback}: {error}");
        }
    }
    Ok(())
}

/// Reads a question or a recorded decision, and fills in defaults for missing fields.
fn read_question(hook: Hook) -> Result<Value> {
    let mut given: Map<String, Value> =
        serde_json::from_reader(std::io::stdin().lock().take(MAX_QUESTION_BYTES))?;
    if let Some(Value::Object(recorded)) = given.remove("question") {
        given = recorded;
    }
    if let Some(other) = given.insert("hook".into(), json!(hook)).filter(|it| *it != hook.word()) {
        bail!("its `hook` is {other}");
    }
    complete(given.into())
}

async fn replay(
    client: &Client,
    module: &str,
    service: &str,
    hook: Option<Hook>,
    settings: Option<Map<String, Value>>,
) -> Result<()> {
    let mut decisions = client.get::<Why>(&format!("why/{}", escape(service))).await?.decisions;
    let (digest, program) = modules::load(client, module).await?;
    hook.map_or(Ok(()), |hook| modules::require(&program, module, hook))?;
    decisions
        .retain(|it| program.hooks().contains(&it.hook) && hook.is_none_or(|hook| hook == it.hook));
    // A WASI command does not declare its hooks. Use those that it has answered before, or else
    // those that had a custom policy.
    let is_own = |it: &DecisionView| {
        it.digest == Some(digest) || it.answers.iter().any(|it| it.digest == Some(digest))
    };
    let has_answered = decisions.iter().any(is_own);
    let was_chosen = |it: &DecisionView| {
        if has_answered { is_own(it) } else { it.policy != BUILT_IN || !it.answers.is_empty() }
    };
    if program.hooks() == Hook::ALL
        && module != BUILT_IN
        && hook.is_none()
        && decisions.iter().any(was_chosen)
    {
        let chosen: Vec<_> =
            decisions.iter().filter(|it| was_chosen(it)).map(|it| it.hook).collect();
        decisions.retain(|it| chosen.contains(&it.hook));
    }
    let mut replayed = Vec::new();
    for recorded in decisions {
        replayed.push(
            Replayed::by(&program, part_of(recorded, module, digest), settings.as_ref()).await?,
        );
    }
    show(&replayed, |all| {
        for Replayed { recorded, answer, error, .. } in all.iter().filter(|it| it.differs) {
            let DecisionView { at, hook, policy, .. } = recorded;
            say(format_args!("{at} {hook}\n  {policy} answered {}", recorded.answer));
            answer.iter().for_each(|answer| say(format_args!("  {module} answers {answer}")));
            error.iter().for_each(|error| say(format_args!("  {module} fails: {error}")));
        }
        let differing = all.iter().filter(|it| it.differs).count();
        say(format_args!("{differing} of {} would differ", text::count(all.len(), "decision")));
    });
    Ok(())
}
