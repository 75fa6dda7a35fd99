//! `meshnode policy`.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use mesh_api::{
    DecisionView, DefaultPolicy, Failure, FailureKind, PolicyView, StoredModule, Why, client,
    client::{Client, Method, escape},
};
use mesh_compose::{MAX_MODULE_BYTES, read_bytes};
use mesh_core::{
    catalog::refuse_older_nodes,
    policy::{BUILT_IN, Hook},
    text,
};

use serde_json::{Map, Value, json};

use super::{scaffold, scaffold::Language, simulate};
use crate::{
    flags, modules, output,
    output::{or_dash, say, show, table},
    replay::{Replayed, complete},
};

const MAX_QUESTION_BYTES: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a module a name in the mesh, or replace the module behind a name
    #[command(allow_missing_positional = true)]
    Add {
        /// [default: the file's, without its extension]
        name: Option<String>,
        file: PathBuf,
    },
    /// List the policies that have names
    Ls,
    /// Remove a policy that nothing uses
    Rm { name: String },
    /// Choose the policy for a hook, in every service that chooses none; `builtin` undoes that
    Default {
        hook: Hook,
        name: String,
        /// A JSON object for the policy to read
        #[arg(long, default_value = "{}", value_name = "JSON", value_parser = flags::json_object)]
        settings: Map<String, Value>,
        /// Only ask it and record its answers, beside the policy that decides
        #[arg(long)]
        shadow: bool,
    },
    /// Write a policy project that builds as it is
    New {
        #[arg(long, value_name = "L", default_value = "rust")]
        lang: Language,
        /// Begin with this hook, and not with the example for on-failure
        #[arg(long)]
        hook: Option<Hook>,
        #[arg(default_value = "policy")]
        directory: PathBuf,
    },
    /// Answer the JSON question on standard input; needs no node
    Run {
        /// A file, or the name of a policy
        module: String,
        hook: Hook,
    },
    /// Run Compose files and their policies through scenarios, on made-up time; needs no node
    Simulate(simulate::Options),
    /// Put a service's recorded questions to a module, and show where it decides otherwise
    Replay {
        /// A file, or the name of a policy
        module: String,
        service: String,
        /// Only this hook's questions
        #[arg(long)]
        hook: Option<Hook>,
        /// The module's settings, in place of those that were recorded
        #[arg(long, value_name = "JSON", value_parser = flags::json_object)]
        settings: Option<Map<String, Value>>,
    },
}

pub async fn policy(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Add { name, file } => add(client, name, &file).await,
        Command::Ls => list(client).await,
        Command::Rm { name } => client
            .send(Method::DELETE, &format!("policies/{}", escape(&name)), Vec::new())
            .await
            .map(drop),
        Command::Default { hook, name, settings, shadow } => {
            // An older node cannot read a new hook's name. It would ignore `shadow`, and follow the policy.
            let is_new = shadow || !hook.is_of_first_format();
            let nodes = if is_new { client.nodes().await? } else { Vec::new() };
            refuse_older_nodes(2, nodes.iter().map(|it| (&*it.name, it.format)))
                .map_err(Failure::from)?;
            client
                .change("default-policy", &DefaultPolicy { hook, name, settings, shadow })
                .await
                .map(drop)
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
    let sent = client
        .send(
            Method::POST,
            &format!("policies/{}", escape(&name)),
            read_bytes(file, MAX_MODULE_BYTES)?,
        )
        .await;
    let stored: StoredModule =
        client::json(sent.with_context(|| format!("cannot add {}", file.display()))?).await?;
    show(&stored, |it| {
        say(format_args!("{name} is {}, for {}", it.digest.short(), text::list(&it.hooks)))
    });
    Ok(())
}

async fn list(client: &Client) -> Result<()> {
    let row = |it: &PolicyView| {
        let digest = or_dash(it.digest.map(|digest| digest.short()));
        [
            it.name.clone(),
            digest,
            text::list(&it.hooks),
            text::list(&it.default_for),
            text::list(&it.used_by),
        ]
    };
    let policies: Vec<PolicyView> = client.get("policies?all=true").await?;
    show(&policies, |all| {
        table(["NAME", "DIGEST", "HOOKS", "DEFAULT FOR", "USED BY"], all.iter().map(row))
    });
    Ok(())
}

async fn run(client: &Client, module: &str, hook: Hook) -> Result<()> {
    let question = read_question(hook).map_err(|error| {
        FailureKind::Invalid.because(format!("standard input is no {hook} question: {error:#}"))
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

/// A question, with defaults for the fields that it leaves out; or the one in a recorded decision.
fn read_question(hook: Hook) -> Result<Value> {
    let mut given: Map<String, Value> =
        serde_json::from_reader(std::io::stdin().lock().take(MAX_QUESTION_BYTES))?;
    if let Some(Value::Object(recorded)) = given.remove("question") {
        given = recorded;
    }
    if let Some(other) = given.insert("hook".into(), json!(hook)).filter(|it| *it != hook.word()) {
        bail!("it is for {other}");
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
    // A command cannot say which hooks it is for. So take those that it has answered, or else those
    // for which any policy was chosen.
    let has_answered = decisions.iter().any(|it| it.digest == Some(digest));
    let was_chosen = |it: &DecisionView| {
        if has_answered { it.digest == Some(digest) } else { it.policy != BUILT_IN }
    };
    if program.is_command() && hook.is_none() && decisions.iter().any(was_chosen) {
        let chosen: Vec<_> =
            decisions.iter().filter(|it| was_chosen(it)).map(|it| it.hook).collect();
        decisions.retain(|it| chosen.contains(&it.hook));
    }
    let mut replayed = Vec::new();
    for recorded in decisions {
        replayed.push(Replayed::by(&program, recorded, settings.as_ref()).await?);
    }
    show(&replayed, |all| {
        for Replayed { recorded, answer, error, .. } in all.iter().filter(|it| it.differs) {
            say(format_args!(
                "{} {}\n  {} said {}",
                recorded.at, recorded.hook, recorded.policy, recorded.answer
            ));
            answer.iter().for_each(|answer| say(format_args!("  {module} says {answer}")));
            error.iter().for_each(|error| say(format_args!("  {module} fails: {error}")));
        }
        say(format_args!(
            "{} of {} would differ",
            all.iter().filter(|it| it.differs).count(),
            text::count(all.len(), "decision")
        ));
    });
    Ok(())
}
