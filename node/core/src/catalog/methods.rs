//! The method syntax of functions in `state`, `view` and `check`, until their callers have moved.
//! Call the functions themselves in new code.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::*;
pub use super::{
    check::{MAX_PROPOSAL_BYTES, SHIPPED, check_change_size},
    state::{SUBNET_PREFIX, can_be_forgotten, is_orderable, no_webhook},
    view::{
        consistency::{Comparison, compare_digests},
        images::IMAGE_COPIES,
        ingress::ServiceIngress,
        node_removal::RemovalMode,
    },
};
use crate::{
    ids::*,
    model::*,
    policy::{CommandKind, Hook, Question},
    time::Timestamp,
};

impl Catalog {
    pub fn admission_of(&self, command: &Command) -> Option<CommandKind> {
        view::admit::kind(self, command)
    }

    pub fn admit_questions(
        &self,
        after: &Catalog,
        command: CommandKind,
        actor: &str,
        dry_run: bool,
        now: Timestamp,
    ) -> Vec<(Arc<Service>, Question)> {
        view::admit::questions(self, after, command, actor, dry_run, now)
    }

    pub fn check_entry(
        &self,
        credential: &Credential,
        service: &Service,
        template: &Template,
    ) -> Result<(), Rejection> {
        check::check_entry(self, credential, service, template)
    }

    pub fn stable_before_release(&self, service: &Service) -> Option<RevisionNo> {
        view::rollouts::stable_before_release(self, service)
    }

    pub fn content_users(
        &self,
        key: &(ContentKind, String),
    ) -> impl Iterator<Item = &Arc<Service>> {
        state::content_users(self, key)
    }

    pub fn content_user_names(&self, key: &(ContentKind, String)) -> Vec<&ServiceName> {
        state::content_user_names(self, key)
    }

    pub fn releases_of(&self, project: &str) -> Vec<Arc<Release>> {
        state::releases_of(self, project)
    }

    pub fn undo_targets(
        &self,
        project: &str,
        to: Option<ReleaseNo>,
    ) -> Result<(ReleaseNo, BTreeMap<ServiceId, Option<RevisionNo>>), Rejection> {
        state::undo_targets(self, project, to)
    }

    pub fn dependents<'a>(&'a self, provider: &'a Service) -> impl Iterator<Item = &'a Service> {
        state::dependents(self, provider)
    }

    pub fn move_of(&self, volume: &str) -> Option<&VolumeMove> {
        state::move_of(self, volume)
    }

    pub fn refuse_if_moving(&self, volume: &str) -> Result<(), Rejection> {
        state::refuse_if_moving(self, volume)
    }

    pub fn home_of(&self, name: &str) -> Result<NodeId, Rejection> {
        state::home_of(self, name)
    }

    pub fn has_frozen_volume(&self, service: &Service, task: &Task) -> bool {
        view::data::has_frozen_volume(self, service, task)
    }

    pub fn tasks_using(&self, volumes: &BTreeSet<String>, node: NodeId) -> Vec<(&Service, bool)> {
        state::tasks_using(self, volumes, node)
    }

    pub fn plan_move(&self, name: &str, to: NodeId) -> Result<MovePlan, Rejection> {
        state::plan_move(self, name, to)
    }

    pub fn volume_users(&self) -> BTreeMap<String, Vec<&Arc<Service>>> {
        state::volume_users(self)
    }

    pub fn unrecorded(
        &self,
        copies: &BTreeSet<VolumeCopy>,
        leaving: Option<NodeId>,
    ) -> Option<Command> {
        view::data::record_new_copies(self, copies, leaving)
    }

    pub fn unused_volume(&self, name: &str) -> Result<&Volume, Rejection> {
        state::unused_volume(self, name)
    }

    pub fn spare_copies(&self, name: &str) -> Result<&BTreeSet<NodeId>, Rejection> {
        state::spare_copies(self, name)
    }

    pub fn published_ports(&self) -> BTreeSet<u16> {
        state::published_ports(self)
    }

    pub fn ports_opened_since(&self, before: &Catalog, node: &Node) -> BTreeSet<Port> {
        view::ports::ports_opened_since(self, before, node)
    }

    pub fn hosts_to_certify(&self) -> BTreeSet<String> {
        view::ingress::hosts_to_certify(self)
    }

    pub fn blobs(&self) -> BTreeSet<Digest> {
        view::policies::policy_blobs(self)
    }

    pub fn chosen_policies(&self) -> impl Iterator<Item = &str> {
        view::policies::chosen_policies(self)
    }

    pub fn policy_users(&self, name: &str) -> Vec<(String, Hook)> {
        state::policy_users(self, name)
    }

    pub fn place_one_off(
        &self,
        service: &Service,
        slot: Option<SlotNo>,
    ) -> Result<OneOff, Vec<(String, Unfit)>> {
        view::one_offs::place_one_off(self, service, slot)
    }

    pub fn refuse_second_copy(&self, service: &Service, one_off: &OneOff) -> Result<(), Rejection> {
        view::one_offs::refuse_second_copy(self, service, one_off)
    }

    pub fn ingress(&self) -> Vec<ServiceIngress<'_>> {
        view::ingress::ingress_rules(self)
    }

    pub fn secret<'a>(&'a self, source: &'a SecretSource) -> Result<Cow<'a, str>, String> {
        view::contents::read_secret(self, source)
    }

    pub fn ingress_users_of(&self, name: &str) -> impl Iterator<Item = &Service> {
        state::ingress_users_of(self, name)
    }

    pub fn images(&self) -> impl Iterator<Item = (&Service, &Image)> {
        view::images::kept_images(self)
    }

    pub fn image_keys(&self) -> BTreeSet<ImageKey> {
        view::images::image_keys(self)
    }

    pub fn images_of_no_registry(&self) -> BTreeMap<ImageKey, &ServiceName> {
        view::images::images_without_registry(self)
    }

    pub fn images_kept_by(&self, node: NodeId) -> BTreeSet<Vec<ImageKey>> {
        view::images::images_kept_by(self, node)
    }

    pub fn image_holders(&self, service: &ServiceName) -> Vec<NodeId> {
        view::images::image_holders(self, service)
    }

    pub fn architectures_for(&self, constraints: &[Constraint]) -> BTreeSet<&str> {
        view::images::architectures_for(self, constraints)
    }

    pub fn volumes_homed_on(&self, node: NodeId) -> impl Iterator<Item = (&String, &Volume)> {
        state::volumes_homed_on(self, node)
    }

    pub fn waits_for_lost_data(&self, service: &Service) -> bool {
        view::data::waits_for_lost_data(self, service)
    }

    pub fn awaited_node(
        &self,
        service: &Service,
        slot: SlotNo,
        revision: RevisionNo,
    ) -> Option<NodeId> {
        view::data::awaited_node(self, service, slot, revision)
    }

    pub fn find_former_node(&self, text: &str) -> Option<NodeId> {
        view::node_removal::find_former_node(self, text)
    }

    pub fn refuse_namesake(&self, text: &str, node: &Node) -> Result<(), Rejection> {
        view::node_removal::refuse_reused_name(self, text, node)
    }

    pub fn users_of_copy(&self, name: &str, node: NodeId) -> Vec<&Service> {
        state::users_of_copy(self, name, node)
    }

    pub fn check_copy_choice(&self, name: &str, node: NodeId) -> Result<(), Rejection> {
        state::check_copy_choice(self, name, node)
    }

    pub fn main_service(&self, service: &Service, template: &Template) -> Option<&Service> {
        state::main_service(self, service, template)
    }

    pub fn main_task(&self, service: &Service, template: &Template, slot: SlotNo) -> Option<&Task> {
        state::main_task(self, service, template, slot)
    }

    pub fn can_be_joined(&self, task: &Task) -> bool {
        state::can_be_joined(self, task)
    }

    pub fn is_judged(&self, service: &Service) -> bool {
        state::is_judged(self, service)
    }

    pub fn is_being_judged(&self, service: &Service) -> bool {
        view::rollouts::is_being_judged(self, service)
    }

    pub fn traffic_share(&self, service: &Service) -> Option<(RevisionNo, f64)> {
        view::traffic::traffic_share(self, service)
    }

    pub fn withdraw<T>(
        &self,
        service: &Service,
        healthy: &mut Vec<T>,
        revision_of: impl Fn(&T) -> RevisionNo,
    ) {
        view::traffic::withdraw_tasks(self, service, healthy, revision_of)
    }

    pub fn data_advice(&self, service: &Service) -> Vec<String> {
        view::data::data_advice(self, service)
    }

    pub fn outdated_secrets<'a>(&self, template: &'a Template) -> BTreeSet<&'a str> {
        view::contents::outdated_secrets(self, template)
    }

    pub fn services_behind<'a>(
        &'a self,
        key: &'a (ContentKind, String),
    ) -> impl Iterator<Item = &'a Arc<Service>> {
        view::contents::services_behind(self, key)
    }

    pub fn restricted_to(self: &Arc<Self>, credential: &Arc<Credential>) -> Arc<Catalog> {
        view::restriction::restricted_to(self, credential)
    }

    pub fn release_id_of(&self, service: &Service) -> Index {
        state::release_id_of(self, service)
    }

    pub fn successor_of(&self, former: &Node) -> Option<&Arc<Node>> {
        state::successor_of(self, former)
    }

    pub fn volumes_on(&self, node: NodeId) -> impl Iterator<Item = VolumeCopy> {
        view::node_removal::volumes_on(self, node)
    }

    pub fn data_paths_on(&self, node: NodeId) -> BTreeSet<String> {
        view::node_removal::data_paths_on(self, node)
    }

    pub fn removal_of(
        &self,
        node: &Node,
        mode: RemovalMode,
        copies: &BTreeSet<VolumeCopy>,
        has_paths: bool,
    ) -> Result<Vec<Command>, Rejection> {
        view::node_removal::removal_of(self, node, mode, copies, has_paths)
    }

    pub fn check(&self, proposal: &Proposal, encoded_at: u8) -> Result<u8, Rejection> {
        let proposal = &Proposal { min_format: encoded_at, ..proposal.clone() };
        match check::is_needed(self, proposal) {
            true => Ok(check::check(self, proposal)?.after.format),
            false => Ok(self.format),
        }
    }

    pub fn preview(&self, proposal: &Proposal) -> Result<(Self, Receipt), Rejection> {
        check::check(self, proposal).map(|it| (it.after, it.receipt))
    }

    pub fn check_growth(&self, proposal: &Proposal) -> Result<(), Rejection> {
        check::check(self, proposal).map_or(Ok(()), |it| it.check_growth(self))
    }
}

impl Service {
    pub fn is_one_shot_at(&self, revision: Option<RevisionNo>) -> bool {
        state::is_one_shot_at(self, revision)
    }

    pub fn end_of_hold(&self) -> Option<Command> {
        view::rollouts::end_of_hold(self)
    }

    pub fn has_interrupted_update(&self) -> bool {
        view::rollouts::has_interrupted_update(self)
    }

    pub fn volumes_of_new_slots(&self, count: u32) -> BTreeSet<(String, bool)> {
        view::data::volumes_of_new_slots(self, count)
    }

    pub fn is_halted(&self) -> bool {
        state::is_halted(self)
    }
}

impl Node {
    pub fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Rejection> {
        state::check_labels(labels)
    }
}

impl Proposal {
    /// What goes just before this one, if it is the first to need `format`.
    #[must_use]
    pub fn raising_format_to(&self, format: u8) -> Self {
        let request = RequestId(mix(&[self.request.0, format.into()]));
        let command = match self.command.leaving_node() {
            Some(leaving) => Command::RaiseFormatWithout { format, leaving },
            None => Command::RaiseFormat(format),
        };
        Self::new(request, self.at, command)
    }
}

impl Command {
    /// A dead node cannot be upgraded, so it must not hold down the level that its removal needs.
    fn leaving_node(&self) -> Option<NodeId> {
        match self {
            Self::Node(_, NodeCommand::TakeOver { former }) => Some(*former),
            Self::Data(DataCommand::RemoveNode(node)) => Some(*node),
            Self::RecordCopies { leaving, .. } => *leaving,
            _ => None,
        }
    }
}

impl Command {
    pub fn affects_checks(&self) -> bool {
        matches!(
            self,
            Self::AddPolicy { .. }
                | Self::RemovePolicy(_)
                | Self::AddCredential(..)
                | Self::RemoveCredential(_)
                | Self::Set(_)
        ) || self.affects_ingress()
    }
}
