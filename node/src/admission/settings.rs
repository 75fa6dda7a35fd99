//! Changing one of the mesh's settings.

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Command, Setting, Subnet},
    codec::FORMAT,
    model::IngressSetting,
};

use super::{Admission, ingress};
use crate::catalog::{proposal, write_deadline};

pub async fn set(admission: &Admission, key: &str, value: String) -> Result<Changed, Failure> {
    let command = parse(key, value)
        .map_err(|why| FailureKind::Invalid.because(format!("cannot set {key}: {why}")))?;
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let change = admission.check(&catalog, proposal(command)).await?;
    let mut changed = admission.commit(&change, deadline).await?;
    match change.proposal.command {
        Command::RaiseFormat(level) if level != change.after().format => {
            let current = change.after().format;
            changed.warnings.push(format!(
                "the mesh already uses format {current}, and a format is never lowered"
            ));
        }
        Command::Set(Setting::Ingress(IngressSetting::TraefikLabels(true))) => {
            changed.warnings.extend(ingress::label_problems(change.after(), |_| true));
        }
        _ => {}
    }
    Ok(changed)
}

fn parse(key: &str, value: String) -> Result<Command, String> {
    if let Some(setting) = IngressSetting::parse(key, &value) {
        return Ok(Command::Set(Setting::Ingress(setting?)));
    }
    let flag = || value.parse().map_err(|_| "expected true or false");
    Ok(Command::Set(match key {
        "format" => {
            let level = value.trim().parse().ok().filter(|it| (1..=FORMAT).contains(it));
            let level = level.ok_or_else(|| format!("give a level from 1 to {FORMAT}"))?;
            return Ok(Command::RaiseFormat(level));
        }
        "disable-cascading-deletion" => Setting::DisableCascadingDeletion(flag()?),
        "encrypt-traffic" => Setting::EncryptTraffic(flag()?),
        "time-zone" => {
            jiff::tz::TimeZone::get(&value).map_err(|_| "expected a name such as Europe/Paris")?;
            Setting::TimeZone(value)
        }
        "container-subnet" => {
            let subnet = value.parse().map_err(|_| "expected a subnet such as 10.210.0.0/16")?;
            Setting::ContainerSubnet(Subnet(subnet))
        }
        _ => {
            let known = "acme-directory, acme-dns-command, acme-dns-port, acme-eab, acme-email, \
                         acme-resolver, container-subnet, disable-cascading-deletion, \
                         encrypt-traffic, format, http-port, https-port, time-zone, \
                         traefik-labels and trusted-proxies";
            return Err(format!("the settings are {known}"));
        }
    }))
}
