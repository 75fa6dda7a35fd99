//! Changing the mesh-wide settings, of which the format level is one.

use ipnet::Ipv4Net;

use super::{Write, health, policies};
use crate::{
    catalog::{
        Rejection, Result, Setting, Subnet, refuse, reject,
        state::{self, SUBNET_PREFIX},
    },
    codec::Feature,
    ids::{Index, NodeId},
    model::{CatalogEvent, IngressSetting, Service},
    text,
};

pub fn set(write: &mut Write, setting: &Setting) -> Result<()> {
    let encrypts_by_default = write.catalog.has(Feature::DefaultEncryption);
    let settings = &mut write.catalog.settings;
    let (key, value) = match setting {
        Setting::DisableCascadingDeletion(value) => {
            settings.disable_cascading_deletion = *value;
            ("disable-cascading-deletion", value.to_string())
        }
        Setting::TimeZone(zone) => {
            if settings.time_zone.replace(zone.clone()).as_ref() != Some(zone) {
                // The times of past ticks have changed with the zone.
                let now = write.now;
                write.edit_all(Service::is_scheduled, |it| it.skip_ticks_until(now));
            }
            policies::end_holds(write);
            ("time-zone", zone.clone())
        }
        Setting::EncryptTraffic(value) => {
            *settings.encrypt_traffic = *value;
            *settings.encryption_declined = encrypts_by_default && !*value;
            ("encrypt-traffic", value.to_string())
        }
        Setting::EncryptByDefault { tested_at } => return encrypt_by_default(write, *tested_at),
        Setting::ContainerSubnet(subnet) => return set_subnet(write, *subnet),
        Setting::Ingress(setting) => set_ingress(write, setting)?,
    };
    write.event(None, CatalogEvent::SettingChanged(key.into(), value.into()));
    Ok(())
}

fn encrypt_by_default(write: &mut Write, tested_at: Index) -> Result<()> {
    let catalog = &mut write.catalog;
    if *catalog.settings.encrypt_traffic
        || *catalog.settings.encryption_declined
        || catalog.nodes.values().any(|it| it.changed_at > tested_at)
        || state::wireguard_port_publisher(catalog).is_some()
    {
        return Err(Rejection::Outdated("the mesh has changed since its tunnel was tested".into()));
    }
    *catalog.settings.encrypt_traffic = true;
    write.event(None, CatalogEvent::EncryptedByDefault);
    Ok(())
}

/// Returns the setting's key and its new value, as an event shows them.
fn set_ingress(write: &mut Write, setting: &IngressSetting) -> Result<(&'static str, String)> {
    let settings = &mut write.catalog.settings.ingress;
    let before = settings.acme_directory.clone();
    let or = |value: &Option<String>, absent: &str| value.clone().unwrap_or(absent.into());
    let (key, value) = match setting {
        IngressSetting::AcmeDirectory(url) => {
            settings.acme_directory.clone_from(url);
            ("acme-directory", or(url, "off"))
        }
        IngressSetting::AcmeEmail(address) => {
            settings.acme_email.clone_from(address);
            ("acme-email", or(address, "none"))
        }
        IngressSetting::TraefikLabels(is_on) => {
            settings.traefik_labels = *is_on;
            ("traefik-labels", is_on.to_string())
        }
        IngressSetting::TrustedProxies(networks) => {
            settings.trusted_proxies.clone_from(networks);
            let list = if networks.is_empty() { "none".into() } else { text::list(networks) };
            ("trusted-proxies", list)
        }
        IngressSetting::HttpPort(port) => {
            settings.http_port = *port;
            ("http-port", port.to_string())
        }
        IngressSetting::HttpsPort(port) => {
            settings.https_port = *port;
            ("https-port", port.to_string())
        }
        IngressSetting::AcmeExternalAccount(account) => {
            settings.acme_external_account.0.clone_from(account);
            ("acme-eab", or(&account.as_ref().map(|it| it.id.clone()), "none"))
        }
        IngressSetting::AcmeDnsCommand(program) => {
            settings.acme_dns_command.0.clone_from(program);
            ("acme-dns-command", or(program, "none"))
        }
        IngressSetting::AcmeDnsPort(port) => {
            *settings.acme_dns_port = Some(*port);
            ("acme-dns-port", port.to_string())
        }
        IngressSetting::AcmeResolver(address) => {
            *settings.acme_resolver = *address;
            ("acme-resolver", or(&address.map(|it| it.to_string()), "none"))
        }
    };
    if settings.http_port == settings.https_port {
        return Err(Rejection::Invalid("http-port and https-port must differ".into()));
    }
    let may_fix_orders = matches!(
        setting,
        IngressSetting::AcmeEmail(_)
            | IngressSetting::AcmeExternalAccount(_)
            | IngressSetting::AcmeDnsCommand(_)
            | IngressSetting::AcmeDnsPort(_)
    );
    if settings.acme_directory != before || may_fix_orders {
        write.catalog.certificates.forget_failures();
    }
    Ok((key, value))
}

/// Picks the first private subnet that no host has a route to, unless there is one already.
pub fn choose_subnet(write: &mut Write) -> Result<()> {
    if write.catalog.addresses.subnet.is_some() {
        return Ok(());
    }
    // These avoid the defaults of Docker, Swarm, Kubernetes and common routers.
    let starts = (210..240).map(|it| [10, it]).chain((90..100).map(|it| [100, it]));
    let starts = starts.chain([[172, 16], [198, 19]]);
    let mut subnets =
        starts.map(|[a, b]| Subnet(Ipv4Net::new_assert([a, b, 0, 0].into(), SUBNET_PREFIX)));
    let free =
        subnets.find(|it| write.catalog.nodes.values().all(|node| it.clash_on(node).is_none()));
    match free {
        Some(subnet) => set_subnet(write, subnet),
        None => refuse!(
            "the hosts already use every default subnet for containers; choose one with `meshnode \
             settings set container-subnet`"
        ),
    }
}

fn set_subnet(write: &mut Write, subnet: Subnet) -> Result<()> {
    let Subnet(range) = subnet;
    if write.catalog.addresses.subnet == Some(subnet) {
        return Ok(());
    }
    if range.prefix_len() != SUBNET_PREFIX || range.trunc() != range {
        reject!(Invalid, "{range} is not a whole /{SUBNET_PREFIX}, such as 10.210.0.0/16");
    }
    let clash = write.catalog.nodes.values().find_map(|it| Some((it, subnet.clash_on(it)?)));
    if let Some((node, own)) = clash {
        refuse!("{range} overlaps {own}, which node {} uses", node.name());
    }
    let mut services = write.catalog.services.values();
    if let Some(service) = services.find(|it| it.templates_in_use().any(|it| it.is_networked())) {
        let name = &service.name;
        refuse!("the subnet cannot change while {name} uses it; remove the containers first");
    }
    write.catalog.addresses.subnet = Some(subnet);
    write.event(None, CatalogEvent::SubnetChosen(range.to_string().into()));
    Ok(())
}

/// `leaving` is a node that is about to be removed, and so need not support `format`.
pub fn raise_format(write: &mut Write, format: u8, leaving: Option<NodeId>) -> Result<()> {
    let staying = write.catalog.nodes.values().filter(|it| Some(it.id) != leaving);
    refuse_older_nodes(format, staying.map(|it| (it.name(), it.profile.format())))?;
    if format > write.catalog.format {
        write.catalog.format = format;
        write.event(None, CatalogEvent::FormatRaised(format));
        if write.catalog.has(Feature::Health) {
            health::extend_subscriptions(write);
        }
    }
    Ok(())
}

/// `nodes` has each node's name, and the highest level that it supports.
pub fn refuse_older_nodes<'a>(
    format: u8,
    nodes: impl Iterator<Item = (&'a str, u8)>,
) -> Result<()> {
    let mut older: Vec<_> = nodes.filter(|(_, it)| *it < format).map(|(name, _)| name).collect();
    older.sort_unstable();
    let (run, them) = match older.len() {
        0 => return Ok(()),
        1 => ("runs", "it"),
        _ => ("run", "them"),
    };
    refuse!(
        "this change needs format {format}, and {} {run} an older meshnode; upgrade {them} first, \
         or remove {them} with `meshnode node rm`",
        text::list(older)
    )
}
