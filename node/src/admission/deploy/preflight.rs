//! Gathers a deploy's facts: where its volumes, images and host paths are.

use std::collections::BTreeSet;

use mesh_api::{Deploy, Failure};

use super::{
    pins::{self, Pins},
    survey::Survey,
    volumes,
};
use crate::admission::{
    Admission,
    images::{ownership, replication},
    volumes::choice,
};

/// Writes what it finds into the request's services, and returns warnings.
pub async fn run(admission: &Admission, request: &mut Deploy) -> Result<Vec<String>, Failure> {
    let Deploy { services: specs, dry_run, create_volumes, .. } = request;
    let (net, catalog) = (&admission.net, admission.replica.catalog());
    let survey = Survey::take(net, &admission.live_nodes(), &catalog, specs).await;
    let mut pins = Pins::ask_registries(net, &survey, specs).await;
    let mut warnings = BTreeSet::from_iter(survey.network_warnings(specs));

    for spec in &mut *specs {
        let mut found = std::mem::take(&mut spec.found.volumes);
        found.extend(survey.volumes_of(spec));
        warnings.extend(volumes::check_silent_nodes(&survey, spec, &found, *create_volumes)?);
        spec.found.volumes = choice::refuse_ambiguous(net, &catalog, spec, found).await?;

        let mut with_image = pins.pin(spec)?;
        let own = ownership::check(admission, &catalog, spec, survey.asker, *dry_run).await?;
        if let Some(digest) = own {
            pins.replace(spec, digest);
            with_image = None;
        }
        survey.find_equipped(spec, with_image);
        volumes::prefer_nodes_with_data(net, &survey, spec).await;
    }

    let catalog = admission.replica.catalog();
    for spec in &*specs {
        warnings.extend(pins::check_architectures(&catalog, spec)?);
    }
    if !*dry_run {
        let images = &admission.images;
        warnings.extend(replication::before_deploy(images, &catalog, specs, &pins.scarce).await?);
    }
    warnings.extend(pins.warnings);
    Ok(warnings.into_iter().collect())
}
