//! A wiped host joins as a new node, and finds the tasks of its former node still running.

use std::collections::BTreeMap;

use mesh_core::{
    agent::{Action, Agent, Findings, Observation, Process},
    catalog::{Catalog, Changes, Command, NodeCommand, Plan},
    ids::{Digest, ServiceName, TaskId},
    model::{Intent, Port, PortMode, Profile, Protocol, Role, ServiceSpec, Task, Template},
    report::Reports,
};
use mesh_planner::Input;

use crate::common::{NOW, apply, deployed, plan, profile, service};

const NEW: TaskId = TaskId(1);

struct WipedHost {
    catalog: Catalog,
    agent: Agent,
    old: Task,
}

/// The same name and address as node 1.
fn successor() -> Profile {
    Profile { key: vec![2], ..profile(1) }
}

/// Steps `agent` until it rests, with every check passing. Returns the starts and the stops.
fn settle(agent: &mut Agent) -> Vec<(TaskId, &'static str)> {
    let mut done = Vec::new();
    while agent.wake_at().is_some_and(|at| at <= NOW) {
        for (task, action) in agent.step(NOW) {
            match action {
                Action::Check => {
                    agent.observe(task, Observation::Checked(Ok(Findings::default())), NOW)
                }
                Action::Open | Action::Close => {
                    agent.observe(task, Observation::Routed { cut_requests: 0 }, NOW)
                }
                Action::Start { .. } => done.push((task, "start")),
                Action::Stop => done.push((task, "stop")),
                _ => {}
            }
        }
    }
    done
}

impl WipedHost {
    fn new(mut template: Template) -> Self {
        template.command = vec!["run".into()];
        let name = ServiceName::new("app", "web");
        let mut catalog = deployed(vec![ServiceSpec { name, template, ..ServiceSpec::default() }]);
        let start = plan(&catalog, "web").unwrap();
        apply(&mut catalog, Command::Plan(start)).unwrap();
        let old = service(&catalog, "web").tasks.values().next().unwrap().clone();
        let mut former = Agent::new(profile(1).id(), 1);
        former.follow(&catalog, NOW);
        assert_eq!(settle(&mut former), [(old.id, "start")]);

        let join = NodeCommand::Admit { profile: successor(), token: Digest::of(b"token") };
        apply(&mut catalog, Command::Node(successor().id(), join)).unwrap();
        let mut agent = Agent::new(successor().id(), 1);
        agent.adopt(
            former.runner(old.id).unwrap().clone(),
            Process::Running { run: 1, pid: 1 },
            NOW,
        );
        Self { catalog, agent, old }
    }

    /// Commits a plan with these tasks, and returns what the new node's agent then does.
    fn record(&mut self, tasks: &[Task]) -> Vec<(TaskId, &'static str)> {
        let web = service(&self.catalog, "web");
        let tasks = tasks.iter().map(|it| (it.id, Some(it.clone()))).collect();
        let changes = Changes { tasks, ..Changes::default() };
        let plan =
            Plan { service: web.id, epoch: web.supervisor.epoch, version: web.version, changes };
        apply(&mut self.catalog, Command::Plan(plan.into())).unwrap();
        self.agent.follow(&self.catalog, NOW);
        settle(&mut self.agent)
    }

    /// Plans with the new node's report, and returns what its agent then does.
    fn supervise(&mut self) -> Vec<(TaskId, &'static str)> {
        let mut reports = Reports::default();
        for (_, report) in self.agent.take_reports() {
            reports.receive(successor().id(), report);
        }
        let input = Input {
            catalog: &self.catalog,
            service: service(&self.catalog, "web"),
            reports: &reports,
            decisions: &BTreeMap::new(),
            results: &BTreeMap::new(),
            now: NOW,
        };
        let edits = mesh_planner::plan(&input).plan.into_iter().flat_map(|it| it.changes.tasks);
        self.record(&Vec::from_iter(edits.filter_map(|(_, task)| task)))
    }

    fn new_task(&self, role: Role) -> Task {
        Task { id: NEW, node: Some(successor().id()), role, ..self.old.clone() }
    }
}

#[test]
fn a_start_first_update_on_a_wiped_host_stops_the_old_task_only_when_that_is_recorded() {
    let mut host = WipedHost::new(Template::default());
    assert_eq!(host.record(&[host.new_task(Role::Candidate)]), [(NEW, "start")]);
    let stopped = Task { intent: Intent::Stop, ..host.old.clone() };
    assert_eq!(host.record(&[stopped]), [(host.old.id, "stop")]);
}

#[test]
fn a_task_that_holds_the_host_port_of_its_replacement_stops_first() {
    let (protocol, mode) = (Protocol::Tcp, PortMode::Host);
    let mut template = Template::default();
    template.networking.ports =
        vec![Port { published: Some(80), target: 80, protocol, host_ip: None, mode }];
    let mut host = WipedHost::new(template);
    assert_eq!(host.record(&[host.new_task(Role::Candidate)]), [(host.old.id, "stop")]);
}

#[test]
fn a_rescheduled_task_of_a_wiped_host_runs_until_its_replacement_is_up() {
    let mut host = WipedHost::new(Template::default());
    let seen = host.catalog.nodes[&profile(1).id()].changed_at;
    apply(&mut host.catalog, Command::Node(profile(1).id(), NodeCommand::Lose { seen })).unwrap();
    let superseded = Task { role: Role::Superseded, ..host.old.clone() };
    assert_eq!(host.record(&[superseded, host.new_task(Role::Primary)]), [(NEW, "start")]);
    assert_eq!(host.supervise(), []);

    host.agent.observe(NEW, Observation::Process(Process::Running { run: 1, pid: 2 }), NOW);
    assert_eq!(settle(&mut host.agent), []);
    assert_eq!(host.supervise(), [(host.old.id, "stop")]);
}
