//! Warnings about the ingress, and its checks that need a clock or cryptography.

use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{
        Catalog, Submission,
        check::{RuleFault, deploy_fault},
        state,
        view::ingress::ingress_rules,
    },
    ids::ServiceName,
    ingress::has_traefik_labels,
    model::{ServiceSpec, Template, Tls},
    text,
};
use mesh_os::clock;

use crate::certificates::check_own;

const WARNINGS_SHOWN: usize = 32;

/// The catalog's check refuses the same, but cannot say which key of the file is at fault.
pub fn check_rules(visible: &Catalog, specs: &[ServiceSpec]) -> Result<(), Failure> {
    let Some(RuleFault { service, rule, key, why }) = deploy_fault(visible, specs) else {
        return Ok(());
    };
    let keys =
        ["services", &service.name, "x-mesh", "ingress", &rule.to_string(), key].map(String::from);
    Err(Failure { keys: keys.into(), ..FailureKind::Invalid.because(format!("{service} {why}")) })
}

pub fn check_certificates(catalog: &Catalog, specs: &[ServiceSpec]) -> Result<(), Failure> {
    let mut faults = specs.iter().flat_map(|spec| {
        own_certificate_faults(catalog, &spec.template).map(|why| format!("{}, {why}", spec.name))
    });
    faults.next().map_or(Ok(()), |why| Err(FailureKind::Invalid.because(why)))
}

/// For a `catalog` in which `secret` has just been set. A certificate and its key are set one at a
/// time, so a mismatch is no reason to refuse.
pub fn certificate_warnings(catalog: &Catalog, secret: &str) -> Vec<String> {
    let users = state::ingress_users_of(catalog, secret);
    let faults = users.flat_map(|it| own_certificate_faults(catalog, it.target()));
    let warning = |why| format!("{why}; the last pair that worked is served until you fix this");
    faults.map(warning).take(WARNINGS_SHOWN).collect()
}

fn own_certificate_faults(catalog: &Catalog, template: &Template) -> impl Iterator<Item = String> {
    template.networking.ingress.iter().filter_map(|rule| {
        let Tls::Own { cert, key } = &rule.tls else { return None };
        let why = check_own(catalog, &rule.host, [cert, key], clock::wall()).err()?;
        Some(format!("for {}: {why}", rule.host))
    })
}

/// For a `catalog` to which `deployed` have just been deployed.
pub fn label_warnings(catalog: &Catalog, deployed: &[Submission]) -> Vec<String> {
    let services = deployed.iter().filter_map(|it| catalog.services.get(&it.id));
    let labelled: Vec<_> =
        services.filter(|it| has_traefik_labels(&it.settings.labels)).map(|it| &it.name).collect();
    if labelled.is_empty() {
        return Vec::new();
    }
    if !catalog.settings.ingress.traefik_labels {
        return vec![format!(
            "the Traefik labels on {} are ignored; to turn them into ingress rules, run `meshnode \
             settings set traefik-labels true`",
            text::list(labelled)
        )];
    }
    label_problems(catalog, |name| labelled.contains(&name))
}

pub fn label_problems(catalog: &Catalog, is_wanted: impl Fn(&ServiceName) -> bool) -> Vec<String> {
    let all = ingress_rules(catalog);
    let problems = all.iter().filter(|it| is_wanted(&it.service.name)).flat_map(|it| {
        it.current().problems.iter().map(|why| format!("{}: {why}", it.service.name))
    });
    problems.take(WARNINGS_SHOWN).collect()
}
