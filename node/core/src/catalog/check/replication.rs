//! Refusing a change that would start a replicated database on the wrong data.

use crate::{
    catalog::{Catalog, Command, Rejection, Result, view::replication::left_with_volumes},
    model::{Recipe, Scale, Service, Template},
};

pub fn check_command(command: &Command) -> Result<()> {
    let Command::Deploy { services, .. } = command else { return Ok(()) };
    services.iter().try_for_each(|spec| {
        spec.check_replication().map_err(|why| Rejection::invalid(&spec.name, why))
    })
}

/// Covers an undo too.
pub fn check_effect(before: &Catalog, after: &Catalog) -> Result<()> {
    for (old, new) in after.services_changed_since(before) {
        let Some(new) = new.filter(|new| old.is_none_or(|old| old.target() != new.target())) else {
            continue;
        };
        let checked = check_target(before, old, new);
        checked.map_err(|why| Rejection::Refused(format!("{}: {why}", new.name)))?;
    }
    Ok(())
}

fn check_target(catalog: &Catalog, old: Option<&Service>, new: &Service) -> Result<(), String> {
    let (target, record) = (new.target(), new.replication.as_ref());
    let has_copies = record.is_some_and(|it| !it.is_single());
    match (&*target.recipe, record) {
        (None, None) if left_with_volumes(catalog, target).is_some_and(|it| !it.is_single()) => Err(
            "the volume is one copy of a replicated service, and may not be the newest; deploy \
             with `x-mesh.replication` first, and then remove that"
                .into(),
        ),
        (None, Some(_)) if has_copies && new.slots.is_empty() => {
            Err("replication can be removed only while the service runs; resume it first".into())
        }
        (None, Some(_))
            if matches!(new.scale, Scale::Replicas(2..)) && !new.rollout.goes_back() =>
        {
            Err("without `x-mesh.replication` the replicas would share one volume; set \
                 `deploy.replicas: 1`"
                .into())
        }
        (Some(_), None) if new.slots.len() > 1 => Err(
            "replication can be added only to a service with one replica, whose data then becomes \
             the primary's; scale it to 1 first"
                .into(),
        ),
        (Some(recipe), Some(record)) => {
            if recipe.is_synchronous() != record.timelines.is_synchronous {
                return Err("`synchronous` cannot change; remove `x-mesh.replication` first".into());
            }
            let running = new.slots.get(&record.primary).map(|it| new.template(*it));
            let running = running.or(old.map(Service::target));
            running.map_or(Ok(()), |it| check_update(recipe, it, target))
        }
        _ => Ok(()),
    }
}

fn check_update(recipe: &Recipe, old: &Template, new: &Template) -> Result<(), String> {
    if let (Recipe::Postgres, Some(from), Some(to)) =
        (recipe, major_version(old), major_version(new))
        && from != to
    {
        return Err(format!(
            "PostgreSQL {to} cannot replicate or open the data of version {from}; dump the \
             database into a new service"
        ));
    }
    Ok(())
}

/// From the official image's tag. With any other image the recipe finds out, and its task fails.
fn major_version(template: &Template) -> Option<u32> {
    let name = &template.container()?.image.name;
    let tag = name.rsplit('/').next()?.strip_prefix("postgres:")?;
    tag.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}
