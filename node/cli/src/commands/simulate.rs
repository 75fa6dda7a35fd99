//! `policy simulate`.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail};
use futures::{FutureExt, future::try_join_all};
use mesh_api::client::Client;
use mesh_compose::Project;
use mesh_core::{
    catalog::MeshPolicy,
    catalog::PolicyModule,
    ids::Digest,
    policy::PolicyChoice,
    policy::{BUILT_IN, Hook, Module},
    text,
};
use mesh_policy_host::{Modules, Program, Run, cache};
use mesh_simulation::{BUILT_IN_SCENARIOS, Report, Scenario, Setup};
use serde_json::Value;

use super::deploy::Files;
use crate::{
    exit::invalid,
    flags, modules,
    output::{say, say_line, show},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// A built-in scenario, such as good, failing, not-found, quiet-failing or node-lost, or a file
    /// [default: all built in]
    #[arg(long = "scenario", value_name = "NAME|FILE")]
    scenarios: Vec<String>,
    /// The service to test [default: the one with the most policies]
    #[arg(long)]
    service: Option<String>,
    /// Exit 1 unless the scenario has this outcome. Without a name, applies to all scenarios
    #[arg(long, value_name = "[SCENARIO=]OUTCOME")]
    expect: Vec<String>,
    /// A default policy for a hook, like `policy default`. MODULE is a file or a name
    #[arg(long = "default", value_name = "HOOK=MODULE", value_parser = flags::pair)]
    defaults: Vec<(String, String)>,
    /// Make the --default policies required ones, which are added after the first deploy
    #[arg(long, requires = "defaults")]
    required: bool,
    /// The settings of the --default policies, as a JSON object
    #[arg(long, default_value = "{}", value_name = "JSON", value_parser = flags::json_object)]
    settings: serde_json::Map<String, Value>,
}

#[derive(Default)]
struct Loaded {
    programs: BTreeMap<Digest, Arc<Program>>,
    names: BTreeMap<String, Digest>,
}

impl Modules for Loaded {
    async fn run(&self, name: &str, digest: Option<Digest>, hook: Hook, question: &Value) -> Run {
        match digest.or(self.shipped_digest(name)).and_then(|it| self.programs.get(&it)) {
            Some(program) => program.ask(hook, question.clone(), None).await,
            None => Run::failed(format!("there is no policy `{name}`")),
        }
    }

    fn shipped_digest(&self, name: &str) -> Option<Digest> {
        self.names.get(name).copied()
    }
}

pub async fn simulate(client: &Client, options: Options) -> Result<()> {
    let names = match &options.scenarios[..] {
        [] => BUILT_IN_SCENARIOS.iter().map(|(name, _)| *name).collect(),
        given => Vec::from_iter(given.iter().map(String::as_str)),
    };
    let expected = Vec::from_iter(options.expect.iter().map(|it| match it.rsplit_once('=') {
        Some((scenario, outcome)) => (Some(scenario), outcome),
        None => (None, it.as_str()),
    }));
    if let Some(name) = expected.iter().filter_map(|(name, _)| *name).find(|it| !names.contains(it))
    {
        let known = text::list(names);
        return Err(invalid(format!("--expect: unknown scenario `{name}`; choose from {known}")));
    }
    let scenarios = names.into_iter().map(Scenario::load).collect::<Result<Vec<_>, _>>()?;
    let (setup, loaded) = prepare(client, options.files.read()?, &options).await?;
    let mut reports = Vec::new();
    let is_asked_for = |name: &str| {
        !options.scenarios.is_empty() || expected.iter().any(|(it, _)| *it == Some(name))
    };
    for scenario in scenarios.iter().filter(|it| is_asked_for(&it.name) || setup.suits(it)) {
        let ran = mesh_simulation::run(&setup, scenario, &loaded).await;
        let mut report =
            ran.map_err(|error| invalid(format!("cannot run {}: {error:#}", scenario.name)))?;
        let own = expected.iter().filter(|(name, outcome)| {
            name.is_none_or(|it| it == scenario.name) && *outcome != report.outcome
        });
        let unmet = Vec::from_iter(own.map(|(_, outcome)| {
            format!("{}: expected outcome {outcome:?}, found {:?}", scenario.name, report.outcome)
        }));
        report.unmet.extend(unmet);
        reports.push(report);
    }
    show(&reports, |reports| print(reports));
    let unmet =
        Vec::from_iter(reports.iter().flat_map(|it| &it.unmet).map(|it| text::one_line(it)));
    if !unmet.is_empty() {
        bail!("{} not met:\n  {}", text::count(unmet.len(), "expectation"), unmet.join("\n  "));
    }
    Ok(())
}

/// Compiles every module that the simulation needs, in parallel.
async fn prepare(client: &Client, project: Project, options: &Options) -> Result<(Setup, Loaded)> {
    let mut setup = Setup {
        services: project.services,
        service: options.service.clone(),
        policies: BTreeMap::new(),
        defaults: Vec::new(),
    };
    // By the name that each has in the mesh.
    let mut sources = BTreeMap::from([(BUILT_IN.to_owned(), BUILT_IN.to_owned())]);
    for (_, choice) in setup.services.iter().flat_map(|it| it.settings.choices()) {
        if let Module::Named(name) = &choice.module {
            sources.insert(name.clone(), name.clone());
        }
    }
    for (hook, module) in &options.defaults {
        let hook: Hook = hook.parse().map_err(|why| invalid(format!("--default: {why}")))?;
        let name = if cache::shipped(module).is_some() {
            module.clone()
        } else {
            match setup.defaults.iter().filter(|it| it.0 == hook).count() {
                0 => format!("default-{hook}"),
                earlier => format!("default-{hook}-{}", earlier + 1),
            }
        };
        sources.insert(name.clone(), module.clone());
        let choice = PolicyChoice {
            module: Module::Named(name),
            settings: serde_json::to_string(&options.settings)?,
        };
        setup.defaults.push((
            hook,
            MeshPolicy { choice, is_required: options.required, projects: Default::default() },
        ));
    }
    let load = async |name, source: String| {
        let advice = || format!("cannot load `{source}` (without a node, give its file's path)");
        anyhow::Ok((Some(name), modules::load(client, &source).await.with_context(advice)?))
    };
    let named = sources.into_iter().map(|(name, source)| load(name, source).boxed_local());
    let files = project.modules.into_values().map(|file| {
        let name = file.path.to_string_lossy().into_owned();
        async move { Ok((None, modules::compile(&name, file.bytes).await?)) }.boxed_local()
    });
    let mut loaded = Loaded::default();
    for (name, (digest, program)) in try_join_all(named.chain(files)).await? {
        if let Some(name) = name.clone().filter(|it| cache::shipped(it).is_none()) {
            setup.policies.insert(name, PolicyModule { digest, size: 0, hooks: program.hooks() });
        }
        loaded.names.extend(name.map(|it| (it, digest)));
        loaded.programs.insert(digest, program);
    }
    let defaults = setup.defaults.iter().map(|(hook, it)| (hook, &it.choice));
    for (hook, choice) in setup.services.iter().flat_map(|it| it.settings.choices()).chain(defaults)
    {
        let digest = match &choice.module {
            Module::Named(name) => loaded.names.get(name),
            Module::File { digest, .. } => Some(digest),
        };
        if let Some(program) = digest.and_then(|it| loaded.programs.get(it)) {
            modules::check_choice(program, *hook, choice).await?;
        }
    }
    Ok((setup, loaded))
}

fn print(reports: &[Report]) {
    for report in reports {
        say(format_args!("== {}", report.scenario));
        report
            .timeline
            .iter()
            .for_each(|it| say_line(format_args!("{:8.1}s  {}", it.seconds, it.text)));
        say("");
    }
    for Report { scenario, service, outcome, healthy, replicas, failed_requests, .. } in reports {
        let failed = text::count(*failed_requests as usize, "request");
        say(format_args!(
            "{scenario}: {outcome}; {service} has {healthy}/{replicas} healthy, and {failed} failed"
        ));
    }
}
