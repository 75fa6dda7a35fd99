//! Refusing a standby that could never take over.

use crate::{
    catalog::{Catalog, Rejection, Result, state, view::standby::redeployed},
    model::Service,
    policy::Reschedule,
};

/// For a deploy. It covers every service, as one may share the volume of another that asks.
pub fn check_effect(before: &Catalog, after: &Catalog) -> Result<()> {
    let asking = after.services.values().flat_map(|it| it.settings.standbys.keys());
    let asked = Vec::from_iter(asking);
    for service in redeployed(before, after) {
        let mut mounted = service.target().local_volumes();
        let copied =
            mounted.find(|it| asked.iter().any(|name| state::may_be_equal(name, &it.name)));
        if let Some(volume) = copied {
            let why = |why| format!("volume {} cannot have a standby: {why}", volume.name);
            check_user(after, service).map_err(|it| Rejection::invalid(&service.name, why(it)))?;
        }
    }
    Ok(())
}

fn check_user(catalog: &Catalog, service: &Service) -> Result<(), String> {
    let lease = catalog.nodes.values().map(|it| it.profile.lease()).max().unwrap_or_default();
    for policy in service.settings.standbys.values() {
        policy.check().and_then(|()| policy.check_against(lease))?;
    }
    if service.settings.reschedule == Reschedule::Always {
        return Err(
            "`reschedule: always` would start the service without its data; remove that".into()
        );
    }
    if let Some(volume) = service.target().local_volumes().find(|it| it.has_driver()) {
        return Err(format!(
            "volume {} has a driver or options, so it cannot be copied",
            volume.name
        ));
    }
    state::check_movable(service, service.target()).map_err(|it| it.to_string())
}
