//! A mesh that is old enough to have filled its bounded histories answers every role.

use std::{sync::Arc, time::Duration};

use crate::common::*;
use mesh_core::{
    catalog::{
        Catalog, CertificateCommand, Changes, Command, NodeCommand, Plan, WebhookCommand, state,
        view,
    },
    codec::{self, Since},
    ids::{Digest, MeshId, NodeId, ServiceName, TaskId},
    model::{
        AccessRole, AlertKind, Credential, EndedTask, Ending, Event, History, Message, Profile,
        Service, ServiceSpec, TaskState, Template,
    },
    policy::{Action, Answer, Decision, Hook},
};

#[test]
fn a_history_past_its_bound_keeps_its_newest_entries_through_every_kind_of_change() {
    for limit in [1, 16, 64, 65, 256, 2000] {
        let (mut history, mut model) = (History::default(), Vec::new());
        for number in 0..limit * 2 + 7 {
            history.push_bounded(Arc::new(number), limit);
            model.push(Arc::new(number));
        }
        model.drain(..model.len() - limit);
        let (shared, before) = (history.clone(), model.clone());
        history.iter_mut().chain(&mut model).for_each(|it| *it = Arc::new(**it + 1));
        history.retain(|it| **it % 3 > 0);
        model.retain(|it| **it % 3 > 0);
        assert!(history.iter().eq(&model) && shared.iter().eq(&before), "limit {limit}");
        assert_eq!(codec::encode(&history), codec::encode(&model));
    }
}

fn spec(project: &str, version: u32) -> ServiceSpec {
    ServiceSpec {
        name: ServiceName::new(project, "web"),
        template: Template { command: vec![version.to_string()], ..Template::default() },
        ..ServiceSpec::default()
    }
}

fn numbered(key: u16) -> Profile {
    Profile { key: key.to_be_bytes().into(), ..profile(2) }
}

fn admit(catalog: &mut Catalog, profile: Profile) -> NodeId {
    let id = profile.id();
    apply(catalog, Command::Node(id, NodeCommand::Admit { profile, token: Digest::of(b"token") }))
        .unwrap();
    id
}

/// Ended tasks on `node`, decisions and alerts, as a supervisor would record them.
fn record_history(catalog: &mut Catalog, name: &str, node: NodeId, round: u64) {
    let Service { id, supervisor, version, rollout, .. } = service(catalog, name);
    let ending = Ending::of(TaskState::Stopped);
    let ended = EndedTask {
        id: TaskId(round),
        slot: 1,
        revision: rollout.target,
        node,
        created_at: NOW,
        ending,
    };
    let decision = Decision {
        at: NOW,
        hook: Hook::Pace,
        policy: "builtin".into(),
        opinions: Default::default(),
        digest: None,
        question: "{}".into(),
        answer: Answer::new(Action::Advance, "test"),
        error: None,
        output: String::new(),
        overruled: None,
        shadow: Since(None),
    };
    let alerts = Since([(AlertKind::Rollback, Message::text("test"))].into());
    let changes =
        Changes { ended: vec![ended], decisions: vec![decision], alerts, ..Changes::default() };
    let plan = Plan { service: *id, epoch: supervisor.epoch, version: *version, changes };
    apply(catalog, Command::Plan(plan.into())).unwrap();
}

/// With each of its histories past its bound. The node is the one that the ended tasks ran on.
fn aged() -> (Catalog, NodeId) {
    let mut catalog = deployed(Vec::new());
    for mesh in 2..20 {
        catalog = catalog.recovered(MeshId(mesh), profile(1), NOW);
    }
    for key in 0..4100 {
        let id = admit(&mut catalog, numbered(key));
        for command in [NodeCommand::Remove { force: true }, NodeCommand::Forget] {
            apply(&mut catalog, Command::Node(id, command)).unwrap();
        }
    }
    let node = admit(&mut catalog, numbered(5000));
    let webhook = WebhookCommand::Set {
        url: "http://127.0.0.1/".into(),
        key: vec![1],
        kinds: [AlertKind::Rollback].into(),
    };
    apply(&mut catalog, Command::Webhook("ops".into(), webhook)).unwrap();
    for (version, project) in (0..260).flat_map(|it| [(it, "blog"), (it, "shop")]) {
        apply(
            &mut catalog,
            Command::Deploy { services: vec![spec(project, version)], prune: None },
        )
        .unwrap();
    }
    for round in 0..300 {
        ["blog/web", "shop/web"]
            .iter()
            .for_each(|name| record_history(&mut catalog, name, node, round));
        let order = CertificateCommand::Begin {
            host: format!("h{round}.test"),
            after: 0,
            pause: Duration::ZERO,
        };
        apply(&mut catalog, Command::Certificate(order)).unwrap();
    }
    let ids = Vec::from_iter(catalog.services.keys().copied());
    for round in 0..1010 {
        let counts = ids.iter().map(|id| (*id, 2 + round % 2)).collect();
        apply(&mut catalog, Command::Scale(counts)).unwrap();
    }
    (catalog, node)
}

fn lengths(catalog: &Catalog) -> [usize; 8] {
    let web = service(catalog, "shop/web");
    [
        catalog.ancestors.len(),
        catalog.revoked.len(),
        catalog.webhooks.by_name["ops"].queue.len(),
        state::releases_of(catalog, "shop").len(),
        web.revisions.len(),
        web.past_rollouts.len(),
        web.ended.len(),
        web.decisions.len(),
    ]
}

#[test]
fn a_catalog_with_full_histories_answers_every_role_and_takes_changes_to_them() {
    let (mut catalog, node) = aged();
    let full = [16, 4096, 256, 32, 256, 16, 256, 32];
    assert_eq!((lengths(&catalog), catalog.events.len()), (full, 2000));

    for (role, projects) in
        AccessRole::WORDS.iter().flat_map(|(_, role)| [(role, vec![]), (role, vec!["shop"])])
    {
        let credential = Credential {
            name: "ci".into(),
            role: *role,
            projects: projects.iter().map(|it| it.to_string()).collect(),
            grants: [].into(),
            proof_key: [0; 32],
            created_at: NOW,
            expires_at: None,
        };
        let part =
            view::ownership::restricted_to(&Arc::new(catalog.clone()), &Arc::new(credential));
        let is_seen = |it: &&Arc<Event>| projects.is_empty() || it.project() == Some("shop");
        assert!(part.events.iter().eq(catalog.events.iter().filter(is_seen)));
        assert_eq!((lengths(&part), part.events.len()), (full, 2000 / (1 + projects.len())));
    }

    // Taking over rewrites every ended task in place.
    let lose = NodeCommand::Lose { seen: catalog.nodes[&node].changed_at };
    apply(&mut catalog, Command::Node(node, lose)).unwrap();
    let successor = admit(&mut catalog, numbered(5001));
    apply(&mut catalog, Command::Node(successor, NodeCommand::TakeOver { former: node })).unwrap();
    assert!(service(&catalog, "shop/web").ended.iter().all(|it| it.node == successor));
    let restored = codec::decode::<Catalog>(&codec::encode(&catalog)).unwrap().reindexed();
    assert_eq!(lengths(&restored), full);
}
