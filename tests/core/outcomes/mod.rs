//! Commands end, and report what came of their own work.

mod world;

use std::time::Duration;

use mesh_core::{
    catalog::{Command, Effect, NodeCommand, Rejection, ServiceCommand, state},
    codec::FORMAT,
    ids::{NodeId, ServiceName},
    model::{
        Condition, Order, Phase, ReleaseOutcome, Role, RolloutState, Schedule, ServiceSpec,
        TaskState,
    },
    policy::{Action, FailureAction, Hook, Module, PolicyChoice},
    status::{Ended, Follower, Goal},
};
use mesh_planner::Waiting;
use world::{World, spec};

/// The level of release 2, at which an upgraded mesh stays. The planner must do as well there.
const UPGRADED: u8 = 2;

/// `web` depends on `api`, and neither keeps an old revision for longer than it must.
fn release(api: &str, web: &str) -> Vec<ServiceSpec> {
    let mut services = vec![spec("api", api, 1), spec("web", web, 1)];
    services[1].needs.push((ServiceName::new("app", "api"), Condition::Healthy));
    services.iter_mut().for_each(|it| it.settings.keep_revisions = Some(0));
    services
}

/// A release whose services keep their earlier revisions.
fn keeping(api: &str, web: &str) -> Vec<ServiceSpec> {
    let mut services = release(api, web);
    services.iter_mut().for_each(|it| it.settings.keep_revisions = None);
    services
}

fn with_policy(mut spec: ServiceSpec, hook: Hook, name: &str) -> ServiceSpec {
    let choice = PolicyChoice { module: Module::Named(name.into()), settings: "{}".into() };
    spec.settings.policies.insert(hook, choice);
    spec
}

fn judged(version: &str, replicas: u32, order: Order) -> Vec<ServiceSpec> {
    let mut spec = spec("web", version, replicas);
    spec.settings.update.order = order;
    vec![with_policy(spec, Hook::Judge, "regression-guard")]
}

fn scheduled(version: &str) -> Vec<ServiceSpec> {
    let mut spec = spec("job", version, 1);
    *spec.settings.schedule = Some(Schedule::new("30 2 * * *"));
    vec![spec]
}

impl World {
    fn runs(&self) -> Vec<&str> {
        [self.versions("api"), self.versions("web")].concat()
    }

    fn steer(&mut self, name: &str, command: ServiceCommand) {
        self.run(Command::Service(self.service(name).id, command));
    }

    fn suspend(&mut self, name: &str, is_suspended: bool) {
        self.run(Command::Suspend([self.service(name).id].into(), is_suspended));
    }

    fn scale(&mut self, name: &str, count: u32) {
        self.run(Command::Scale(vec![(self.service(name).id, count)]));
    }

    fn drain(&mut self, node: NodeId, is_drained: bool) {
        self.run(Command::Node(node, NodeCommand::Drain(is_drained)));
    }

    fn node_of(&self, role: Role) -> NodeId {
        self.tasks("web", role)[0].node.unwrap()
    }

    #[track_caller]
    fn assert_halted(&self, name: &str, goal: Goal, text: &str) {
        let ended = self.ended(name, goal);
        assert!(matches!(&ended, Some(Ended::Halted(why)) if why.contains(text)), "{ended:?}");
    }
}

fn is_superseded(ended: Option<Ended>) -> bool {
    matches!(ended, Some(Ended::Superseded(_)))
}

#[test]
fn a_release_that_fails_during_an_atomic_one_takes_both_back() {
    // Each service fails in turn: one that the first release has finished, and one that it has not.
    for (api, web) in [("v2", "bad"), ("bad", "slow"), ("v3", "bad")] {
        for (is_atomic, action) in [
            (true, FailureAction::Abort),
            (true, FailureAction::Rollback),
            (false, FailureAction::Rollback),
        ] {
            let mut world = World::new(1, FORMAT);
            world.deploy(release("v1", "v1"));
            world.deploy_atomic(release("v2", "slow")).unwrap();
            assert_eq!(world.runs(), ["v2", "slow"]);
            let mut second = release(api, web);
            second.iter_mut().for_each(|it| it.settings.update.failure_action = action);
            let submissions =
                if is_atomic { world.deploy_atomic(second).unwrap() } else { world.deploy(second) };
            assert_eq!(world.runs(), ["v1", "v1"], "{api}, {web}, {is_atomic}, {action}");
            for it in submissions {
                let ended = world.ended(&it.name.name, Goal::Rollout(it.rollout));
                assert!(matches!(ended, Some(Ended::RolledBack(_))), "{ended:?}");
            }
            let outcomes = Vec::from_iter(
                state::releases_of(&world.catalog, "app").iter().map(|it| it.outcome),
            );
            assert_eq!(outcomes[1..], [ReleaseOutcome::Superseded, ReleaseOutcome::RolledBack]);
        }
    }
}

#[test]
fn a_release_that_was_taken_over_still_takes_the_later_one_back_when_it_fails() {
    let mut world = World::new(1, FORMAT);
    world.deploy(release("v1", "v1"));
    let added = |version| [release("v2", "slow"), vec![spec("added", version, 1)]].concat();
    world.deploy_atomic(added("v2")).unwrap();
    world.deploy_atomic(added("v3")).unwrap();
    assert_eq!(world.versions("added"), ["v3"]);
    world.fates.insert("slow", TaskState::Failed);
    world.settle();
    assert_eq!((world.runs(), world.versions("added").len()), (vec!["v1", "v1"], 0));
}

#[test]
fn an_atomic_release_that_cuts_a_plain_one_short_goes_back_to_before_that() {
    let mut world = World::new(1, FORMAT);
    world.deploy(keeping("v1", "v1"));
    world.deploy(keeping("v2", "slow"));
    world.deploy_atomic(keeping("v2", "bad")).unwrap();
    assert_eq!(world.runs(), ["v1", "v1"]);
}

#[test]
fn releases_that_overlapped_are_confirmed_together_and_each_can_be_gone_back_to() {
    let mut world = World::new(1, FORMAT);
    world.deploy(keeping("v1", "v1"));
    world.deploy_atomic(keeping("v2", "slow")).unwrap();
    for it in world.deploy_atomic(keeping("v2", "v3")).unwrap() {
        assert_eq!(world.ended(&it.name.name, Goal::Rollout(it.rollout)), Some(Ended::Done));
    }
    world.fates.remove("slow");
    for (to, runs) in [(None, ["v1", "v1"]), (Some(2), ["v2", "slow"]), (Some(3), ["v2", "v3"])] {
        world.run(Command::UndoRelease { project: "app".into(), to });
        assert_eq!(world.runs(), runs);
    }
}

#[test]
fn an_atomic_release_goes_back_however_many_other_deploys_come_meanwhile() {
    let mut world = World::new(1, FORMAT);
    world.deploy(release("v1", "v1"));
    world.deploy_atomic(release("v2", "slow")).unwrap();
    for number in 0..40 {
        world.deploy(vec![spec("other", &number.to_string(), 1)]);
    }
    world.fates.insert("slow", TaskState::Failed);
    world.settle();
    assert_eq!(world.runs(), ["v1", "v1"]);
}

#[test]
fn an_upgraded_mesh_refuses_only_the_overlap_that_it_could_not_take_back() {
    let mut world = World::new(1, UPGRADED);
    world.deploy(release("v1", "v1"));
    world.deploy_atomic(release("v1", "slow")).unwrap();
    world.deploy_atomic(release("v1", "bad")).unwrap();
    assert_eq!(world.runs(), ["v1", "v1"]);

    world.deploy_atomic(release("v2", "slow")).unwrap();
    world.deploy_atomic(release("v2", "slow")).unwrap();
    let refusal = world.deploy_atomic(release("v2", "bad")).unwrap_err();
    assert!(
        matches!(&refusal, Rejection::Refused(why) if why.contains("release 4 of app")),
        "{refusal}"
    );
    assert_eq!(world.catalog.format, UPGRADED);
}

#[test]
fn a_release_that_fails_while_the_last_is_being_taken_back_does_not_go_back_to_that() {
    for level in [UPGRADED, FORMAT] {
        let mut world = World::new(1, level);
        world.deploy(release("v1", "old"));
        // `api` proves itself at v2, and goes back only after `web`, which takes its time.
        world.fates.insert("old", TaskState::Starting);
        world.deploy_atomic(release("v2", "bad")).unwrap();
        assert_eq!(world.runs(), ["v2", "old"]);
        let mut third = release("bad", "v3");
        third[0].settings.update.failure_action = FailureAction::Rollback;
        world.deploy_atomic(third).unwrap();
        world.fates.remove("old");
        world.settle();
        assert_eq!(world.runs(), ["v1", "old"]);
    }
}

#[test]
fn a_release_that_was_taken_over_and_rolled_back_is_not_taken_over_again() {
    let mut world = World::new(1, FORMAT);
    world.deploy(keeping("v1", "old"));
    world.deploy_atomic(keeping("v2", "slow")).unwrap();
    // `web` is slow to go back, so the rollback is still under way at the next deploy.
    world.fates.insert("old", TaskState::Starting);
    world.deploy_atomic(vec![spec("added", "bad", 1)]).unwrap();
    world.deploy_atomic(keeping("v1", "v3").split_off(1)).unwrap();
    assert_eq!(world.runs(), ["v1", "v3"]);

    world.deploy(keeping("v4", "v4"));
    world.run(Command::UndoRelease { project: "app".into(), to: Some(4) });
    assert_eq!(world.runs(), ["v1", "v3"]);
}

#[test]
fn a_service_that_two_overlapping_releases_brought_is_stopped_whatever_its_own_policy() {
    let mut world = World::new(1, FORMAT);
    world.deploy(release("v1", "v1"));
    for version in ["v2", "bad"] {
        let mut added = spec("added", version, 1);
        added.settings.update.failure_action = FailureAction::Rollback;
        world.deploy_atomic([release("v1", "slow"), vec![added]].concat()).unwrap();
    }
    assert_eq!((world.runs(), world.versions("added").len()), (vec!["v1", "v1"], 0));
    assert_eq!(world.status("added").rollout.failed, 1);
}

#[test]
fn an_update_that_loses_its_slots_while_it_is_judged_waits_for_them_and_for_its_verdict() {
    type Switch = fn(&mut World, bool);
    let ways: [(Switch, &str); 2] = [
        (|world, is_off| world.suspend("web", is_off), "`meshnode resume app/web`"),
        (|world, is_off| world.scale("web", if is_off { 0 } else { 4 }), "replicas"),
    ];
    for (switch, remedy) in ways {
        for (order, verdict, version) in
            [(Order::StopFirst, Action::Pass, "v2"), (Order::StartFirst, Action::Rollback, "v1")]
        {
            let mut world = World::new(2, UPGRADED);
            world.deploy(judged("v1", 4, order));
            let goal = Goal::Rollout(world.deploy(judged("v2", 4, order))[0].rollout);
            switch(&mut world, true);
            world.assert_halted("web", goal, remedy);
            assert_eq!(world.ended("web", Goal::Settled), Some(Ended::Done));

            switch(&mut world, false);
            assert_eq!(world.versions("web")[1..], ["v1"; 3]);
            assert_eq!(
                (world.ended("web", Goal::Settled), world.ended("web", goal)),
                (Some(Ended::Done), None)
            );
            world.verdict = verdict;
            world.settle();
            assert_eq!(world.versions("web"), [version; 4]);
        }
    }
}

#[test]
fn a_revision_that_is_deployed_to_a_suspended_service_gets_one_step_before_its_verdict() {
    let mut world = World::new(1, UPGRADED);
    world.deploy(judged("v1", 4, Order::StopFirst));
    world.suspend("web", true);
    let goal = Goal::Rollout(world.deploy(judged("v2", 4, Order::StopFirst))[0].rollout);
    assert_eq!(world.ended("web", goal), Some(Ended::Done));
    world.suspend("web", false);
    assert_eq!(world.versions("web"), ["v2", "v1", "v1", "v1"]);
    world.verdict = Action::Pass;
    world.settle();
    assert_eq!(world.versions("web"), ["v2"; 4]);
}

#[test]
fn a_suspension_gets_an_update_past_neither_its_pace_nor_its_watch() {
    let mut world = World::new(1, UPGRADED);
    let paced = |version| vec![with_policy(spec("web", version, 2), Hook::Pace, "deploy-window")];
    world.deploy(paced("v1"));
    world.pace = Action::Hold;
    world.deploy(paced("v2"));
    world.suspend("web", true);
    world.suspend("web", false);
    assert_eq!(world.versions("web"), ["v1"; 2]);

    (world.pace, world.verdict) = (Action::Advance, Action::Pass);
    let mut watched = judged("v3", 2, Order::StopFirst);
    *watched[0].settings.watch = Duration::from_secs(3600);
    let goal = Goal::Rollout(world.deploy(watched)[0].rollout);
    world.suspend("web", true);
    world.assert_halted("web", goal, "suspended");
    world.suspend("web", false);
    assert!(world.status("web").waiting_for[0].contains("x-mesh.watch"));
}

#[test]
fn what_depends_on_an_update_that_has_lost_its_slots_is_held_and_says_so() {
    let mut world = World::new(1, UPGRADED);
    world.deploy(release("v1", "v1"));
    let goal = Goal::Rollout(world.deploy_atomic(release("slow", "v2")).unwrap()[1].rollout);
    world.suspend("api", true);
    world.assert_halted("web", goal, "app/api, whose update cannot continue");
    assert_eq!(world.versions("web"), ["v1"]);
}

#[test]
fn a_first_deploy_that_is_suspended_midway_is_not_done() {
    let mut world = World::new(1, UPGRADED);
    let mut follower =
        Follower::new(Goal::Rollout(world.deploy(vec![spec("web", "slow", 1)])[0].rollout));
    assert_eq!(follower.ended(&world.status("web")), None);
    world.suspend("web", true);
    assert!(is_superseded(follower.ended(&world.status("web"))));
}

#[test]
fn rebalancing_a_scheduled_service_ends_and_holds_up_no_later_command() {
    let mut world = World::new(2, UPGRADED);
    let id = world.deploy(scheduled("v1"))[0].id;
    // This is what version 0.2 has left in the catalog for good.
    world.give(Command::Service(id, ServiceCommand::Rebalance));
    assert!(world.service("job").rebalancing);
    world.settle();
    assert_eq!(world.ended("job", Goal::Rebalanced), Some(Ended::Done));
    for command in [
        Command::Deploy { services: scheduled("v2"), prune: None },
        Command::Trigger(id),
        Command::Service(id, ServiceCommand::Rebalance),
        Command::Service(id, ServiceCommand::Restart),
        Command::Scale(vec![(id, 2)]),
        Command::Suspend([id].into(), true),
        Command::Service(id, ServiceCommand::Rebalance),
    ] {
        world.run(command);
        assert_eq!(
            world.ended("job", Goal::Rollout(world.service("job").rollout.id)),
            Some(Ended::Done)
        );
    }
}

#[test]
fn rebalancing_behind_a_held_rollout_says_so_and_holds_up_no_other_command() {
    let mut world = World::new(2, UPGRADED);
    world.deploy(judged("v1", 2, Order::StartFirst));
    world.deploy(judged("v2", 2, Order::StartFirst));
    world.steer("web", ServiceCommand::Rebalance);
    world.assert_halted("web", Goal::Rebalanced, "its judge");
    world.scale("web", 3);
    assert_eq!(world.ended("web", Goal::Scaled(3)), Some(Ended::Done));
    world.steer("web", ServiceCommand::Pause);
    world.assert_halted("web", Goal::Rebalanced, "after its rollout");
    let id = world.service("web").rollout.id;
    world.steer("web", ServiceCommand::RestartSlot(1));
    world.assert_halted("web", Goal::Restarted(id), "web.1 cannot be replaced");

    world.verdict = Action::Pass;
    world.steer("web", ServiceCommand::Resume);
    assert_eq!(world.ended("web", Goal::Rebalanced), Some(Ended::Done));
}

#[test]
fn rebalancing_that_stopped_at_a_failure_is_not_done() {
    let mut world = World::new(2, UPGRADED);
    let node = world.catalog.find_node("n2").unwrap().id;
    world.drain(node, true);
    let id = world.deploy(vec![spec("web", "v1", 2)])[0].id;
    world.drain(node, false);
    world.fails_on = Some(("v1", node));
    world.give(Command::Service(id, ServiceCommand::Rebalance));
    let mut follower = Follower::new(Goal::Rebalanced);
    assert_eq!(follower.ended(&world.status("web")), None);
    world.settle();
    let ended = follower.ended(&world.status("web"));
    assert!(
        matches!(&ended, Some(Ended::Halted(why)) if why.contains("exited with 1")),
        "{ended:?}"
    );
}

#[test]
fn a_drain_ends_while_a_start_first_update_waits_for_its_judge() {
    // With a limit, the new task is on the other node, and has the only room there.
    for (limit, role) in
        [(None, Role::Primary), (Some(1), Role::Primary), (Some(1), Role::Candidate)]
    {
        let mut world = World::new(if role == Role::Candidate { 3 } else { 2 }, UPGRADED);
        for version in ["v1", "v2"] {
            let mut services = judged(version, 1, Order::StartFirst);
            services[0].template.placement.max_per_node = limit;
            world.deploy(services);
        }
        let node = world.node_of(role);
        world.fewest_healthy = 1;
        world.drain(node, true);
        assert_eq!(world.catalog.services_on(node).count(), 0, "{limit:?}, {role:?}");
        let status = world.status("web");
        assert!(status.waiting_for[0].starts_with("its judge"), "{status:#?}");
        if limit.is_none() || role == Role::Candidate {
            assert_eq!((world.versions("web"), world.fewest_healthy), (vec!["v1"], 1));
        }
        world.verdict = Action::Pass;
        world.settle();
        assert_eq!(world.versions("web"), ["v2"]);
    }
}

#[test]
fn a_drain_that_cannot_move_a_judged_slot_is_stuck_and_holds_up_no_update() {
    let mut world = World::new(1, UPGRADED);
    world.deploy(judged("v1", 1, Order::StartFirst));
    world.deploy(judged("v2", 1, Order::StartFirst));
    world.drain(world.node_of(Role::Primary), true);
    assert!(world.status("web").stuck.unwrap().contains("a node to relocate web.1 to"));

    let mut world = World::new(2, UPGRADED);
    world.deploy(judged("v1", 1, Order::StartFirst));
    world.deploy(judged("v2", 1, Order::StartFirst));
    let node = world.node_of(Role::Primary);
    world.fails_on = world.catalog.nodes.keys().find(|it| **it != node).map(|it| ("v1", *it));
    world.drain(node, true);
    assert!(world.status("web").stuck.unwrap().contains("its judge's verdict"));
    world.verdict = Action::Pass;
    world.settle();
    assert_eq!((world.versions("web"), world.catalog.services_on(node).count()), (vec!["v2"], 0));
}

#[test]
fn a_failed_task_that_a_rollout_went_on_without_holds_up_no_drain() {
    let mut world = World::new(2, UPGRADED);
    world.deploy(vec![spec("web", "v1", 2)]);
    let mut lenient = vec![spec("web", "v2", 2)];
    let update = &mut lenient[0].settings.update;
    (update.order, update.failure_action) = (Order::StartFirst, FailureAction::Continue);
    let node = world.node_of(Role::Primary);
    world.fails_on = Some(("v2", node));
    world.fates.insert("v2", TaskState::Starting);
    world.deploy(lenient);
    assert_eq!(world.service("web").rollout.failed, [1].into());
    world.drain(node, true);
    assert_eq!(world.catalog.services_on(node).count(), 0);
}

#[test]
fn a_service_says_what_it_waits_for_where_no_duty_of_the_planner_does() {
    let mut world = World::new(1, UPGRADED);
    world.deploy(judged("v1", 1, Order::StopFirst));
    assert!(world.status("web").waiting_for.is_empty());
    world.deploy(judged("v2", 1, Order::StopFirst));
    world.fates.insert("v2", TaskState::Starting);
    assert_eq!(world.status("web").waiting_for, ["web.1 to become healthy (it is starting)"]);

    let id = world.deploy(scheduled("v1"))[0].id;
    world.run(Command::Trigger(id));
    assert_eq!(world.status("job").waiting_for, ["job.1 to complete"]);
}

#[test]
fn many_reasons_of_one_kind_hide_none_of_another() {
    let mut world = World::new(1, UPGRADED);
    let mut web = spec("web", "slow", 21);
    web.template.placement.max_per_node = Some(20);
    world.deploy(vec![web]);
    let waiting = world.plan(world.service("web")).waiting;
    assert_eq!(waiting.len(), 17);
    assert!(waiting.iter().any(Waiting::depends_on_any_service));
    assert!(waiting[16].to_string().starts_with("a node for web.21: n1 "), "{}", waiting[16]);
}

#[test]
fn a_trigger_whose_run_was_dropped_neither_waits_nor_takes_another_for_its_own() {
    let mut world = World::new(1, UPGRADED);
    let id = world.deploy(scheduled("v1"))[0].id;
    world.run(Command::Trigger(id));
    let queued = Goal::Run(world.run(Command::Trigger(id))[0].rollout);
    assert_eq!(world.ended("job", queued), None);
    world.suspend("job", true);
    world.suspend("job", false);
    assert!(is_superseded(world.ended("job", queued)));
    world.fates.insert("v1", TaskState::Completed);
    let later = Goal::Run(world.run(Command::Trigger(id))[0].rollout);
    assert_eq!(world.ended("job", later), Some(Ended::Done));
    assert!(is_superseded(world.ended("job", queued)));
}

#[test]
fn a_command_that_a_later_one_has_undone_is_superseded() {
    let mut world = World::new(1, UPGRADED);
    let id = world.deploy(vec![spec("web", "v1", 1)])[0].rollout;
    assert!(is_superseded(world.ended("web", Goal::Suspended(true))));
    world.deploy(vec![spec("web", "v2", 1)]);
    for goal in [Goal::Restarted(id), Goal::Scaled(2)] {
        assert!(is_superseded(world.ended("web", goal)));
    }
    // It is the end of its own rollout that counts, and not the one that is under way.
    world.deploy(vec![spec("web", "slow", 1)]);
    assert_eq!(world.ended("web", Goal::EarlierRollout(id)), Some(Ended::Done));
    world.suspend("web", true);
    assert!(is_superseded(world.ended("web", Goal::Suspended(false))));
}

#[test]
fn resuming_ends_a_hold_in_a_command_of_its_own() {
    let mut world = World::new(1, FORMAT);
    let id = world.deploy(vec![spec("web", "v1", 1)])[0].id;
    world.pace = Action::Hold;
    world.deploy(vec![spec("web", "v2", 1)]);
    world.pace = Action::Advance;
    world.settle();
    assert_eq!(world.service("web").rollout.phase(), Phase::Running);
    assert_eq!(
        world.run(Command::Service(id, ServiceCommand::Resume))[0].effect,
        Effect::Reconfigure
    );
    assert_eq!(world.status("web").rollout.state, RolloutState::Completed);
}
