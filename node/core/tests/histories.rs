//! A mesh that is old enough to have filled its bounded histories answers every role.

mod common;

use std::sync::Arc;

use common::*;
use mesh_core::{
    catalog::{Catalog, Command, ServiceCommand},
    codec,
    ids::ServiceName,
    model::{AccessRole, Credential, Event, History, ServiceSpec, Template},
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

/// Its events, receipts and past rollouts have all passed their bounds.
fn aged() -> Arc<Catalog> {
    let spec = |project| ServiceSpec {
        name: ServiceName::new(project, "web"),
        template: Template { command: vec!["a".into()], ..Template::default() },
        ..ServiceSpec::default()
    };
    let mut catalog = deployed(vec![spec("blog"), spec("shop")]);
    let ids = Vec::from_iter(catalog.services.keys().copied());
    for id in &ids {
        for _ in 0..40 {
            apply(&mut catalog, Command::Service(*id, ServiceCommand::Restart)).unwrap();
        }
    }
    for round in 0..1100 {
        let counts = ids.iter().map(|id| (*id, 2 + round % 2)).collect();
        apply(&mut catalog, Command::Scale(counts)).unwrap();
    }
    assert!(catalog.events[0].number > 1, "no event has been dropped");
    Arc::new(catalog)
}

#[test]
fn each_role_sees_its_own_projects_part_of_a_full_history() {
    let catalog = aged();
    for (_, role) in AccessRole::WORDS {
        let credential = Credential {
            name: "ci".into(),
            role: *role,
            projects: ["shop".into()].into(),
            grants: [].into(),
            proof_key: [0; 32],
            created_at: NOW,
            expires_at: None,
        };
        let part = catalog.restricted_to(&Arc::new(credential));
        let of_shop = |it: &&Arc<Event>| it.service.as_ref().is_some_and(|it| it.project == "shop");
        assert!(part.events.iter().eq(catalog.events.iter().filter(of_shop)));
        assert_eq!((part.events.len(), catalog.events.len()), (1000, 2000));
    }
}
