//! What is checked before a volume is moved.

use std::{collections::BTreeSet, time::Duration};

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, Effect, MoveCommand, MovePlan, VolumeCopy},
    codec::Feature,
    ids::{NodeId, ServiceName},
    model::MountSource,
    text,
};
use mesh_wire::{
    peer::{Collect, MeasureVolumes, TakeInventory},
    volume::Measures,
};

use super::{
    Admission,
    inquiry::{INVENTORY_TIMEOUT, take_inventory},
};
use crate::catalog::{proposal, write_deadline};

/// It walks the whole tree.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(3600);

impl Admission {
    /// Its services are those that move. It is safe to repeat, during the move and after it.
    pub async fn move_volume(&self, name: String, node: &str) -> Result<Changed, Failure> {
        let catalog = self.replica.fresh(write_deadline()).await?;
        let to = catalog.find_node(node)?.id;
        if catalog.move_of(&name).map_or(catalog.home_of(&name)?, |it| it.to) == to {
            let users = catalog.volume_users().remove(&name).unwrap_or_default();
            let services =
                users.iter().map(|it| it.submission(Effect::Nothing, Vec::new())).collect();
            return Ok(Changed { services, ..Changed::default() });
        }
        let begin = |bytes| Command::Move(MoveCommand::Begin { name: name.clone(), to, bytes });
        catalog.preview(&proposal(begin(0)))?;
        let (plan, in_engine) = (catalog.plan_move(&name, to)?, catalog.volume(&name)?.in_engine);
        let measure = |node| self.measure(&catalog, node, plan.volumes.clone(), in_engine);
        let (source, destination, ()) = tokio::try_join!(
            measure(plan.from),
            measure(to),
            self.check_paths(&catalog, &plan, to)
        )?;
        let refuse = |why: String| {
            Err(FailureKind::Refused.because(format!("volume {name} cannot move to {node}: {why}")))
        };
        if self.is_same_copy(&catalog, &name, to).await? {
            return refuse("the two nodes share a container engine".into());
        }
        if let Some(service) = self.with_unrecorded_volume(&catalog, &plan).await {
            return refuse(format!(
                "the image of {service} declares a volume too, which would stay behind; run `meshnode \
                 settings set format {}`, and try again",
                Feature::VolumeSafety.level()
            ));
        }
        if !source.used.contains_key(&name) {
            return refuse(format!("{} does not have it", catalog.node_name(plan.from)));
        }
        let is_outdated =
            |name: &String| catalog.volumes.0.get(name).is_some_and(|it| it.outdated.contains(&to));
        if let Some((other, _)) =
            destination.used.iter().find(|(name, it)| it.files > 0 && !is_outdated(name))
        {
            let in_engine = catalog.volumes.0.get(other).is_some_and(|it| it.in_engine);
            let copy = VolumeCopy { name: other.clone(), in_engine, node: to };
            let copy = self.describe_copy(&catalog, copy).await;
            return refuse(format!(
                "that has other data under the name {other}: {copy}. If you do not need that, delete it \
                 there, or delete every unused copy with `meshnode volume rm --unused {other}`"
            ));
        }
        let (bytes, files) = source
            .used
            .values()
            .fold((0, 0), |(bytes, files), it| (bytes + it.bytes, files + it.files));
        let free = destination.free;
        if bytes > free.bytes || files > free.files {
            let room = if files > free.files {
                format!("room for {} files", free.files)
            } else {
                format!("{} free", text::bytes(free.bytes))
            };
            return refuse(format!(
                "it takes {} in {}, and that has {room}",
                text::bytes(bytes),
                text::count(files as usize, "file")
            ));
        }
        self.write(|_| Ok(begin(bytes))).await
    }

    pub async fn cancel_move(&self, name: &str) -> Result<Changed, Failure> {
        let cancel = |catalog: &Catalog| {
            let it = catalog.move_of(name).ok_or_else(|| {
                FailureKind::Refused.because(format!("volume {name} is not being moved"))
            })?;
            Ok(Command::Move(MoveCommand::Abort(it.id, "an operator asked".into())))
        };
        self.write(cancel).await
    }

    pub(super) async fn measure(
        &self,
        catalog: &Catalog,
        node: NodeId,
        names: BTreeSet<String>,
        in_engine: bool,
    ) -> Result<Measures, Failure> {
        let measured =
            self.net.call(node, MeasureVolumes { names, in_engine }, MEASURE_TIMEOUT).await;
        let measured = measured.unwrap_or_else(|error| Err(format!("{error:#}")));
        measured.map_err(|why| {
            FailureKind::Refused.because(format!(
                "cannot look at the volumes of {}: {why}",
                catalog.node_name(node)
            ))
        })
    }

    /// A service of `plan` whose tasks have a volume of their image that the catalog does not list.
    async fn with_unrecorded_volume<'a>(
        &self,
        catalog: &'a Catalog,
        plan: &MovePlan,
    ) -> Option<&'a ServiceName> {
        for service in plan.slots.keys().map(|id| &catalog.services[id]) {
            if service
                .templates_in_use()
                .all(|it| it.container().is_none() || it.image_volumes.is_confirmed)
            {
                continue;
            }
            let report =
                self.net.call(plan.from, Collect { service: service.id }, INVENTORY_TIMEOUT).await;
            let mut tasks = report.ok().flatten().into_iter().flat_map(|it| it.tasks.into_values());
            if tasks.any(|it| it.image_volumes.0.is_some_and(|paths| !paths.is_empty())) {
                return Some(&service.name);
            }
        }
        None
    }

    async fn check_paths(
        &self,
        catalog: &Catalog,
        plan: &MovePlan,
        to: NodeId,
    ) -> Result<(), Failure> {
        let mounts = plan.slots.keys().flat_map(|id| &catalog.services[id].target().mounts);
        let paths = mounts
            .filter_map(|it| {
                if let MountSource::Bind { path, .. } = &it.source {
                    Some(path.clone())
                } else {
                    None
                }
            })
            .collect();
        let (images, volumes, directories, ports) = Default::default();
        let inventory = take_inventory(
            &self.net,
            to,
            TakeInventory { images, volumes, directories, paths, ports },
        )
        .await;
        match inventory.and_then(|(_, mut it)| it.missing_paths.pop_first()) {
            Some(path) => Err(FailureKind::Refused.because(format!(
                "{} lacks {path}, which a service of that volume mounts",
                catalog.node_name(to)
            ))),
            None => Ok(()),
        }
    }
}
