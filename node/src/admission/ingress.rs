//! What a change means for the ingress: the checks that take a clock or cryptography, and warnings.

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, ServiceIngress, Setting, Submission},
    ingress::has_traefik_labels,
    model::{IngressSetting, ServiceSpec, Template, Tls},
    text,
};
use mesh_os::clock;

use super::Admission;
use crate::certificates::check_own;

const WARNINGS_SHOWN: usize = 32;

pub(super) fn check_certificates(catalog: &Catalog, specs: &[ServiceSpec]) -> Result<(), Failure> {
    let mut faults = specs.iter().flat_map(|spec| {
        own_certificate_faults(catalog, &spec.template).map(|why| format!("{}, {why}", spec.name))
    });
    faults.next().map_or(Ok(()), |why| Err(FailureKind::Invalid.because(why)))
}

fn own_certificate_faults(catalog: &Catalog, template: &Template) -> impl Iterator<Item = String> {
    template.networking.ingress.iter().filter_map(|rule| {
        let Tls::Own { cert, key } = &rule.tls else { return None };
        let why = check_own(catalog, &rule.host, [cert, key], clock::wall()).err()?;
        Some(format!("for {}: {why}", rule.host))
    })
}

/// Of the labels of `services`, as `catalog` has them.
pub(super) fn label_warnings(catalog: &Catalog, services: &[Submission]) -> Vec<String> {
    let changed = services.iter().filter_map(|it| catalog.services.get(&it.id));
    let labelled: Vec<_> =
        changed.filter(|it| has_traefik_labels(&it.settings.labels)).map(|it| &it.name).collect();
    if labelled.is_empty() {
        return Vec::new();
    }
    if !catalog.settings.ingress.traefik_labels {
        return vec![format!(
            "Traefik's labels on {} make no ingress rules; `meshnode settings set traefik-labels true` has them do so",
            text::list(labelled)
        )];
    }
    let all = catalog.ingress();
    let own = all.iter().filter(|it| labelled.contains(&&it.service.name));
    own.flat_map(label_problems).take(WARNINGS_SHOWN).collect()
}

fn label_problems(ingress: &ServiceIngress) -> impl Iterator<Item = String> {
    ingress.current().problems.iter().map(|why| format!("{}: {why}", ingress.service.name))
}

impl Admission {
    pub async fn set(&self, setting: Setting) -> Result<Changed, Failure> {
        let reads_labels = setting == Setting::Ingress(IngressSetting::TraefikLabels(true));
        let mut changed = self.write(|_| Ok(Command::Set(setting))).await?;
        if reads_labels {
            let catalog = self.replica.catalog();
            changed
                .warnings
                .extend(catalog.ingress().iter().flat_map(label_problems).take(WARNINGS_SHOWN));
        }
        Ok(changed)
    }
}

/// `catalog` has the secret `name` in it. A certificate and its key are set one at a time, so a mismatch
/// is no reason to refuse.
pub(super) fn certificate_warnings(catalog: &Catalog, name: &str) -> Vec<String> {
    let faults =
        catalog.ingress_users_of(name).flat_map(|it| own_certificate_faults(catalog, it.target()));
    let warning = |why| format!("{why}; the last pair that worked is served until that is mended");
    faults.map(warning).take(WARNINGS_SHOWN).collect()
}
