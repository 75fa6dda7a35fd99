//! Adding and revoking credentials.

use std::sync::Arc;

use super::{Write, volumes};
use crate::{
    catalog::{Rejection, Result, refuse},
    codec::Feature,
    ids::{Digest, check_name},
    model::{AccessRole, CatalogEvent, Credential, check_project_pattern},
};

const MAX_CREDENTIALS: usize = 1024;
const MAX_PROJECTS: usize = 256;

pub fn add(write: &mut Write, key: Digest, credential: &Credential) -> Result<()> {
    check_form(credential, write.catalog.has(Feature::Previews)).map_err(Rejection::Invalid)?;
    let (all, Credential { name, role, .. }) =
        (Arc::make_mut(&mut write.catalog.credentials), credential);
    if all.values().any(|it| it.name == *name) {
        refuse!(
            "there is a credential `{name}` already; choose another name, or revoke it with \
             `meshnode access rm {name}`"
        );
    }
    if all.len() >= MAX_CREDENTIALS {
        refuse!("the mesh has {MAX_CREDENTIALS} credentials already; remove one");
    }
    all.insert(key, Arc::new(credential.clone()));
    volumes::record_volume_projects(write);
    write.event(None, CatalogEvent::CredentialCreated(name.into(), *role));
    Ok(())
}

pub fn remove(write: &mut Write, name: &str) -> Result<()> {
    let all = Arc::make_mut(&mut write.catalog.credentials);
    if all.extract_if(.., |_, it| it.name == name).count() == 0 {
        return Err(Rejection::not_found("credential", name, "access ls"));
    }
    write.event(None, CatalogEvent::CredentialRevoked(name.into()));
    Ok(())
}

fn check_form(credential: &Credential, takes_patterns: bool) -> Result<(), String> {
    check_name("credential", &credential.name)?;
    credential.projects.iter().try_for_each(|it| match takes_patterns {
        true => check_project_pattern(it),
        false => check_name("project", it),
    })?;
    let why = match credential.role {
        _ if credential.projects.len() > MAX_PROJECTS => {
            format!("a credential can cover at most {MAX_PROJECTS} projects")
        }
        AccessRole::Admin if !credential.projects.is_empty() => {
            "an admin has access to the hosts, and so to every project; leave --project out, or \
             use --role deploy"
                .into()
        }
        AccessRole::Read | AccessRole::Admin if !credential.grants.is_empty() => {
            "--allow is for --role deploy".into()
        }
        _ => return Ok(()),
    };
    Err(why)
}
