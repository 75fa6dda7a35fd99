//! A project's credential reaches neither another project nor a host.

use std::{collections::BTreeSet, sync::Arc};

use crate::common::{NOW, apply, checked, plan, profile, service};
use mesh_core::{
    catalog::{
        Catalog, Command, Holder, Proposal, ServiceCommand, Setting,
        view::{self, foreign_images},
    },
    codec::Since,
    ids::{Digest, MeshId, RequestId, ServiceName},
    model::{
        AccessRole, Container, Credential, EnvValues, Healthcheck, Image, ImagePin, IngressSetting,
        LifecycleHook, Login, Mount, MountSource, NamedVolume, Port, PortMode, Profile, Protocol,
        Runtime, ServiceSpec, StoredImage, Underlay,
    },
    routes::{Routes, relay_address},
};

const DAEMON_PORT: u16 = 7000;

fn host() -> Profile {
    Profile {
        address: ([192, 0, 2, 1], DAEMON_PORT).into(),
        has_engine: true,
        underlay: Some(Underlay { mtu: 1500, subnets: Vec::new() }),
        ..profile(1)
    }
}

fn credential(project: &str) -> Credential {
    Credential {
        name: format!("{project}-ci"),
        role: AccessRole::Deploy,
        projects: [project.into()].into(),
        grants: BTreeSet::new(),
        proof_key: [0; 32],
        created_at: NOW,
        expires_at: None,
    }
}

/// At level 2, as just after an upgrade, with a credential for `shop` and one for `blog`.
fn mesh() -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", host(), NOW);
    catalog.format = 2;
    for project in ["shop", "blog"] {
        let key = Digest::of(project.as_bytes());
        apply(&mut catalog, Command::AddCredential(key, credential(project))).unwrap();
    }
    catalog
}

fn spec(name: &str, edit: impl FnOnce(&mut ServiceSpec)) -> ServiceSpec {
    let mut spec = ServiceSpec { name: ServiceName::within("", name), ..ServiceSpec::default() };
    let mut container = Container::default();
    container.image.name = "base".into();
    spec.template.runtime = Runtime::Container(container.into());
    edit(&mut spec);
    spec
}

fn deploy(spec: &ServiceSpec) -> Command {
    Command::Deploy { services: vec![spec.clone()], prune: None }
}

/// `by` is the project of a credential, or empty for an admin.
fn proposal(catalog: &Catalog, by: &str, command: Command) -> Proposal {
    let by = Some(by).filter(|it| !it.is_empty());
    Proposal {
        credential: Since(by.map(|it| Digest::of(it.as_bytes()))),
        actor: Since(by.map(|it| credential(it).actor())),
        ..Proposal::new(RequestId(catalog.index), NOW, command)
    }
}

#[track_caller]
fn allowed(catalog: &mut Catalog, by: &str, command: Command) {
    *catalog = checked(catalog, &proposal(catalog, by, command)).unwrap();
}

#[track_caller]
fn refused(catalog: &Catalog, by: &str, command: Command, words: &str) {
    let proposal = proposal(catalog, by, command);
    let why = checked(catalog, &proposal).unwrap_err().to_string();
    assert!(why.contains(words), "{why}");
}

/// As version 0.2 would, without this version's checks.
fn unchecked(catalog: &mut Catalog, by: &str, command: Command) {
    catalog.apply(&proposal(catalog, by, command)).unwrap();
}

/// Gives how many of its tasks have a node.
fn place(catalog: &mut Catalog, name: &str) -> usize {
    while let Some(plan) = plan(catalog, name) {
        apply(catalog, Command::Plan(plan)).unwrap();
    }
    service(catalog, name).tasks.values().filter(|it| it.node.is_some()).count()
}

fn port(ip: &str, number: u16, mode: PortMode) -> Port {
    let (published, host_ip) = (Some(number), ip.parse().ok());
    Port { published, target: 80, protocol: Protocol::Tcp, host_ip, mode }
}

fn publishing(name: &str, port: Port) -> ServiceSpec {
    spec(name, |it| it.template.networking.ports.push(port))
}

#[test]
fn nobody_publishes_the_daemons_port_and_no_credential_that_of_sshd_or_the_tunnel() {
    let mut catalog = mesh();
    for mode in [PortMode::Ingress, PortMode::Host] {
        let web = publishing("blog/web", port("", DAEMON_PORT, mode));
        for by in ["", "blog"] {
            refused(&catalog, by, deploy(&web), "meshnode itself listens");
        }
        refused(&catalog, "blog", deploy(&publishing("blog/web", port("", 22, mode))), "SSH");
        let tunnel = Port { protocol: Protocol::Udp, ..port("", 7423, mode) };
        refused(&catalog, "blog", deploy(&publishing("blog/web", tunnel)), "encryption");
    }
    let ingress = Command::Set(Setting::Ingress(IngressSetting::HttpsPort(DAEMON_PORT)));
    refused(&catalog, "", ingress, "meshnode itself listens");

    let mut git = publishing("blog/git", port("", 22, PortMode::Ingress));
    allowed(&mut catalog, "", deploy(&git));
    git.template.command.push("newer".into());
    allowed(&mut catalog, "blog", deploy(&git));
}

#[test]
fn a_credential_takes_no_port_of_another_project_by_any_spelling() {
    use PortMode::{Host, Ingress};
    let udp = |it| Port { protocol: Protocol::Udp, ..it };
    for (held, wanted) in [
        (port("", 5432, Ingress), port("192.0.2.1", 5432, Ingress)),
        (port("192.0.2.1", 5432, Ingress), port("0.0.0.0", 5432, Ingress)),
        (port("192.0.2.1", 5432, Ingress), port("::ffff:192.0.2.1", 5432, Host)),
        (port("", 5432, Host), port("", 5432, Host)),
        (port("", 5432, Host), udp(port("127.0.0.1", 5432, Host))),
    ] {
        let mut catalog = mesh();
        allowed(&mut catalog, "shop", deploy(&publishing("shop/db", held)));
        let web = deploy(&publishing("blog/web", wanted));
        refused(&catalog, "blog", web, "another project has that port");
    }
}

#[test]
fn a_port_is_taken_neither_by_an_undo_nor_from_a_rollback() {
    let mut catalog = mesh();
    let host_port = port("", 5432, PortMode::Host);
    allowed(&mut catalog, "blog", deploy(&publishing("blog/web", host_port)));
    allowed(&mut catalog, "blog", deploy(&spec("blog/web", |_| {})));
    let id = service(&catalog, "web").id;

    let mut unproven = catalog.clone();
    Arc::make_mut(&mut unproven.services[&id]).revisions[&1].stable_at = Some(1);
    let db = publishing("shop/db", port("", 5432, PortMode::Ingress));
    refused(&unproven, "", deploy(&db), "blog/web has");

    allowed(&mut catalog, "shop", deploy(&publishing("shop/db", host_port)));
    let undo = Command::Service(id, ServiceCommand::Undo { to: Some(1) });
    refused(&catalog, "blog", undo, "another project has that port");
}

#[test]
fn no_published_port_gets_the_connections_for_a_provider() {
    let mut catalog = mesh();
    let db = spec("shop/db", |_| {});
    let web = spec("shop/web", |it| {
        (it.template.runtime, it.template.command) = (Runtime::Process, vec!["true".into()]);
        it.needs.push((db.name.clone(), mesh_core::model::Condition::Started));
    });
    allowed(&mut catalog, "", deploy(&db));
    allowed(&mut catalog, "", deploy(&web));
    place(&mut catalog, "shop/db");
    // Placed by hand, as it would wait for its provider to start.
    let mut task = service(&catalog, "shop/db").tasks.values().next().unwrap().clone();
    (task.id.0, task.revision) = (task.id.0 ^ 1, 1);
    let id = service(&catalog, "shop/web").id;
    Arc::make_mut(&mut catalog.services[&id]).tasks.insert(task.id, task);

    let (me, provider) = (host().id(), service(&catalog, "shop/db").id);
    let relay = relay_address(me, &db.name);
    for ip in [&relay.ip().to_string(), "", "0.0.0.0"] {
        for mode in [PortMode::Ingress, PortMode::Host] {
            let thief = deploy(&publishing("blog/thief", port(ip, relay.port(), mode)));
            refused(&catalog, "blog", thief, "reach their providers");
        }
        let mut upgraded = catalog.clone();
        let thief = publishing("blog/thief", port(ip, relay.port(), PortMode::Ingress));
        unchecked(&mut upgraded, "blog", deploy(&thief));
        let routes = Routes::new(&upgraded, me, &Default::default(), &Default::default());
        let reached = routes.listeners.iter().filter(|(it, _)| {
            it.port == relay.port()
                && it.ip.is_none_or(|it| it.is_unspecified() || it == relay.ip())
        });
        assert_eq!(Vec::from_iter(reached.map(|(_, it)| it.service)), [provider], "at {ip:?}");
    }
}

#[test]
fn a_host_is_asked_about_each_address_at_which_the_mesh_had_nothing() {
    let mut before = mesh();
    let udp = Port { protocol: Protocol::Udp, ..port("", 2222, PortMode::Ingress) };
    allowed(&mut before, "blog", deploy(&publishing("blog/udp", udp)));
    let narrow = port("127.0.0.9", 2223, PortMode::Ingress);
    allowed(&mut before, "blog", deploy(&publishing("blog/web", narrow)));
    let asked = |port| {
        let mut after = before.clone();
        allowed(&mut after, "blog", deploy(&publishing("blog/web", port)));
        let opened = view::ports::ports_opened_since(&after, &before, &before.nodes[&host().id()]);
        Vec::from_iter(opened.iter().map(|it| it.host_ip.unwrap().to_string())).join(" ")
    };
    assert_eq!(asked(port("", 2222, PortMode::Host)), "0.0.0.0 ::");
    assert_eq!(asked(port("", 2223, PortMode::Ingress)), "127.0.0.1 192.0.2.1 ::");
    assert_eq!(asked(Port { target: 81, ..narrow }), "");
}

fn repelling() -> ServiceSpec {
    spec("blog/web", |it| it.template.placement.apart_from.push(ServiceName::new("shop", "db")))
}

#[test]
fn a_credential_places_nothing_by_another_projects_services() {
    let mut catalog = mesh();
    refused(&catalog, "blog", deploy(&repelling()), "`apart_from`");
    let beside = spec("blog/web", |it| it.template.placement.with.push(ServiceName::new("x", "y")));
    refused(&catalog, "blog", deploy(&beside), "`with`");
    let own = |it: &mut ServiceSpec| it.template.placement.apart_from.push(beside.name.clone());
    allowed(&mut catalog, "blog", deploy(&spec("blog/other", own)));
}

#[test]
fn from_level_3_only_an_admins_apart_from_keeps_another_project_off_a_node() {
    for (by, level, placed) in [("blog", 2, 0), ("blog", 3, 1), ("", 3, 0)] {
        let mut catalog = mesh();
        unchecked(&mut catalog, by, deploy(&repelling()));
        assert_eq!(place(&mut catalog, "blog/web"), 1);
        apply(&mut catalog, Command::RaiseFormat(level)).unwrap();
        allowed(&mut catalog, "shop", deploy(&spec("shop/db", |_| {})));
        assert_eq!(place(&mut catalog, "shop/db"), placed, "by {by:?} at level {level}");
    }
}

#[test]
fn what_release_2_let_a_project_have_can_still_be_updated_scaled_and_removed() {
    let (mut catalog, mut web) = (mesh(), repelling());
    web.template.networking.ports =
        [22, DAEMON_PORT, 19_100].map(|it| port("", it, PortMode::Ingress)).into();
    let option = r#"{"HostConfig":{"OomScoreAdj":-500}}"#;
    web.template.container_mut().unwrap().options.insert("oom_score_adj".into(), option.into());
    unchecked(&mut catalog, "blog", deploy(&web));
    let id = service(&catalog, "web").id;
    web.template.command.push("newer".into());
    allowed(&mut catalog, "blog", deploy(&web));
    allowed(&mut catalog, "blog", Command::Scale(vec![(id, 3)]));
    allowed(&mut catalog, "blog", Command::Service(id, ServiceCommand::Restart));
    let order = mesh_core::catalog::RemovalOrder { named: [id].into(), ..Default::default() };
    allowed(&mut catalog, "blog", Command::Remove(order));
    assert_eq!(catalog.format, 2);
}

#[test]
fn a_credential_puts_no_task_ahead_of_the_rest_of_its_host() {
    let mut catalog = mesh();
    let with = |option: &str| {
        deploy(&spec("blog/web", |it| {
            let json = format!(r#"{{"HostConfig":{{{option}}}}}"#);
            it.template.container_mut().unwrap().options.insert("any".into(), json);
        }))
    };
    for option in [
        r#""OomScoreAdj":-1000"#,
        r#""OomKillDisable":true"#,
        r#""Ulimits":[{"Name":"rtprio","Soft":0,"Hard":99}]"#,
        r#""Ulimits":[{"Name":"nice","Soft":40,"Hard":40}]"#,
    ] {
        refused(&catalog, "blog", with(option), "--allow privileges");
    }
    let modest = r#""OomScoreAdj":500,"Ulimits":[{"Name":"nofile","Soft":9,"Hard":9}]"#;
    allowed(&mut catalog, "blog", with(modest));
}

#[test]
fn dns_leads_to_no_container() {
    let mut catalog = mesh();
    allowed(&mut catalog, "shop", deploy(&spec("shop/db", |_| {})));
    let inside = catalog.addresses.of(Holder::Service(service(&catalog, "db").id)).unwrap();
    let asking = |ip| deploy(&spec("blog/web", |it| it.template.networking.nameservers.push(ip)));
    refused(&catalog, "blog", asking(inside.into()), "`dns`");
    refused(&catalog, "blog", asking(inside.to_ipv6_mapped().into()), "`dns`");
    allowed(&mut catalog, "blog", asking([192, 0, 2, 53].into()));
}

fn on_network(name: &str, network: &str, alias: &str) -> ServiceSpec {
    spec(name, |it| {
        let attachment = it.template.networking.networks.entry(network.into()).or_default();
        attachment.aliases.extend((!alias.is_empty()).then(|| alias.into()));
    })
}

#[test]
fn on_a_shared_network_a_credential_takes_no_name_that_means_something_else() {
    let mut catalog = mesh();
    for (name, alias) in [("shop/db", "db2"), ("shop/web", ""), ("blog/web", ""), ("edge/in", "")] {
        allowed(&mut catalog, "", deploy(&on_network(name, "proxy", alias)));
    }
    for alias in ["DB", "shop_db", "shop_later", "api.payments.example", "tasks.db"] {
        refused(
            &catalog,
            "blog",
            deploy(&on_network("blog/web", "proxy", alias)),
            "shared network",
        );
        let private = on_network("blog/web", "blog_default", alias);
        allowed(&mut catalog.clone(), "blog", deploy(&private));
    }
    refused(&catalog, "blog", deploy(&on_network("blog/db", "proxy", "")), "shared network");
    let named = |hostname: &str| {
        let mut web = on_network("blog/web", "proxy", "");
        web.template.container_mut().unwrap().hostname = Some(hostname.into());
        deploy(&web)
    };
    for hostname in ["db", "db{{.Task.Slot}}", "{{.Service.Labels.any}}"] {
        refused(&catalog, "blog", named(hostname), "shared network");
    }
    allowed(&mut catalog, "blog", named("page{{.Task.Slot}}"));
    allowed(&mut catalog, "blog", deploy(&on_network("blog/worker", "proxy", "jobs")));
}

#[test]
fn a_new_project_does_not_end_up_in_a_network_or_a_volume_that_was_named_for_it_beforehand() {
    let with_volume = |name: &str| {
        spec(name, |it| {
            let volume = NamedVolume { name: "shop_eu_data".into(), ..NamedVolume::default() };
            let (source, target) = (MountSource::Volume(volume), "/data".into());
            it.template.mounts.push(Mount { source, target, read_only: false, shared: false });
        })
    };
    let with_network = |name: &str| on_network(name, "shop_eu_default", "");
    for make in [&with_volume as &dyn Fn(&str) -> ServiceSpec, &with_network] {
        let mut catalog = mesh();
        allowed(&mut catalog, "shop", deploy(&make("shop/spy")));
        refused(&catalog, "", deploy(&make("shop_eu/db")), "took that name first");
    }
    let mut catalog = mesh();
    allowed(&mut catalog, "", deploy(&with_network("shop/client")));
    allowed(&mut catalog, "", deploy(&with_network("shop_eu/db")));
}

fn image(name: &str, pin: ImagePin) -> Image {
    Image { name: name.into(), pin, ..Image::default() }
}

fn on_nodes(name: &str, id: &str) -> Image {
    image(name, ImagePin::Local([id.into()].into()))
}

fn sent(name: &str, id: &str) -> Image {
    let stored = StoredImage { manifest: Digest::of(id.as_bytes()), id: id.into() };
    image(name, ImagePin::Stored([("amd64".into(), stored)].into()))
}

fn running(name: &str, image: Image) -> ServiceSpec {
    spec(name, |it| it.template.container_mut().unwrap().image = image)
}

#[test]
fn another_projects_image_is_foreign_by_every_name_and_a_nodes_own_is_not() {
    let mut catalog = mesh();
    let pulled = |name: &str, digest: &str| image(name, ImagePin::Digest(digest.into()));
    let mut private = running("shop/private", pulled("registry.test/private:1", "sha256:p"));
    private.logins.insert("registry.test".into(), Login::Token("t".into()));
    for spec in [
        running("shop/web", sent("secret:2", "sha256:aa")),
        running("shop/base", on_nodes("busybox", "sha256:bb")),
        running("shop/public", pulled("nginx:1", "sha256:n")),
        private,
        // Sending an image under another's name and id makes neither its own.
        running("blog/claim", sent("secret:2", "sha256:aa")),
    ] {
        allowed(&mut catalog, "", deploy(&spec));
    }
    let is_foreign = |catalog: &Catalog, image: &Image| {
        foreign_images::is_foreign_image(catalog, &credential("blog"), "blog", image)
    };
    let manifest = Digest::of(b"sha256:aa");
    for image in [
        on_nodes("secret:2", "sha256:aa"),
        on_nodes("docker.io/library/secret:1", "sha256:older"),
        on_nodes("another-tag", "sha256:aa"),
        on_nodes("loaded", &manifest.to_string()),
        on_nodes("shop-worker", "sha256:never-deployed"),
        on_nodes("sha256:c", "sha256:cc"),
        on_nodes("meshnode.invalid/image:cc", "sha256:cc"),
        on_nodes("x/../shop-worker", "sha256:cc"),
        on_nodes("%73hop-worker", "sha256:cc"),
        on_nodes("registry.test/private:1", "sha256:cc"),
        image("shop-worker", ImagePin::Unknown),
        image("registry.test/private@sha256:p", ImagePin::Unknown),
        image(&format!("any@{manifest}"), ImagePin::Unknown),
        pulled("registry.test/private:2", "sha256:q"),
    ] {
        assert!(is_foreign(&catalog, &image), "{image:?}");
    }
    for image in [
        on_nodes("busybox", "sha256:bb"),
        on_nodes("nginx:1", "sha256:cc"),
        on_nodes("blog-web", "sha256:cc"),
        pulled("redis:7", "sha256:r"),
    ] {
        assert!(!is_foreign(&catalog, &image), "{image:?}");
    }
    allowed(&mut catalog, "", deploy(&running("blog/web", on_nodes("shop-tool", "sha256:1"))));
    assert!(!is_foreign(&catalog, &on_nodes("shop-tool", "sha256:2")), "an admin has shared it");
}

#[test]
fn a_credentials_task_does_not_start_from_a_build_that_took_its_images_name_later() {
    for (by, is_foreign) in [("blog", true), ("", false)] {
        let mut catalog = mesh();
        allowed(&mut catalog, by, deploy(&running("blog/web", image("later", ImagePin::Unknown))));
        allowed(&mut catalog, "shop", deploy(&running("shop/api", sent("later", "sha256:aa"))));
        let id = service(&catalog, "web").id;
        assert_eq!(foreign_images::is_foreign_build(&catalog, id, 1, "sha256:aa"), is_foreign);
        assert!(!foreign_images::is_foreign_build(&catalog, id, 1, "sha256:bb"));
    }
}

#[test]
fn a_credential_sees_the_releases_of_its_own_projects_alone() {
    for (format, words) in [(2, "was made by credential:blog-ci"), (3, "was created")] {
        let mut catalog = mesh();
        apply(&mut catalog, Command::RaiseFormat(format)).unwrap();
        for project in ["shop", "blog"] {
            allowed(&mut catalog, project, deploy(&spec(&format!("{project}/web"), |_| {})));
        }
        let blog = Arc::new(credential("blog"));
        let seen = view::ownership::restricted_to(&Arc::new(catalog), &blog);
        let events = seen.events.iter().map(|it| (it.project(), it.message.to_string()));
        let releases = Vec::from_iter(events.filter(|(_, it)| it.starts_with("release")));
        assert_eq!(releases, [(Some("blog"), format!("release 1 of blog {words}"))]);
    }
}

#[test]
fn a_difference_has_no_environment_value_or_drivers_option_unless_asked() {
    let mut catalog = mesh();
    for value in ["plain-1", "plain-2"] {
        let web = spec("blog/web", |it| {
            let environment = [("STRIPE_SK".to_owned(), value.to_owned())];
            it.template.environment = environment.clone().into();
            let command = vec![value.to_owned()];
            (it.template.command, it.template.entrypoint) = (command.clone(), command.clone());
            it.template.healthcheck = Some(Healthcheck::new(command.clone()));
            it.template.post_start.push(LifecycleHook {
                command,
                environment: environment.clone().into(),
                ..LifecycleHook::default()
            });
            let (name, driver_options) = ("blog_data".into(), environment.into());
            let volume = NamedVolume { name, driver_options, ..NamedVolume::default() };
            let (source, target) = (MountSource::Volume(volume), "/data".into());
            it.template.mounts.push(Mount { source, target, read_only: false, shared: false });
            it.template.container_mut().unwrap().options.insert("logging".into(), value.into());
        });
        allowed(&mut catalog, "", deploy(&web));
    }
    let web = service(&catalog, "web");
    let (hidden, mut asked) = (
        web.differences_between(1, 2, EnvValues::Hidden).unwrap(),
        web.differences_between(1, 2, EnvValues::Shown).unwrap(),
    );
    assert_eq!(hidden.len(), 8);
    assert!(!format!("{hidden:?}").contains("plain"));
    assert!(asked.iter().all(|it| it.new.as_deref() == Some("plain-2")), "{asked:?}");
    asked.iter_mut().for_each(|it| it.hide_env());
    assert_eq!(asked, hidden);
}
