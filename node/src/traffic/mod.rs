//! Getting connections to healthy tasks: published ports, names, and the container network.
//!
//! [`mesh_core::routes`] decides what goes where. Here, `offers` exchanges the healthy tasks with
//! the other nodes, `reconciler` makes the gateway and the kernel match the routes, and [`Router`]
//! is the handle that the rest of the daemon uses.

pub mod drain;
mod failure;
mod gateway;
pub mod launcher;
mod netlink;
mod nft;
mod offers;
pub mod overlay;
mod process_walls;
mod reconciler;
mod router;
mod state;
mod task_ports;
pub mod trial;
pub mod tunnel;
mod wake;

use std::time::Duration;

pub use gateway::Gateway;
pub use offers::Offers;
pub use router::Router;
pub use task_ports::Exposure;

/// How long to wait for this node's catalog to reach the index that a peer names.
const CATCH_UP: Duration = Duration::from_secs(1);
/// How often the kernel's rules are rewritten, in case a firewall reload flushed them unnoticed.
const REPAIR_INTERVAL: Duration = Duration::from_secs(30);
/// The minimum time between repairs, in case another program keeps undoing them.
const REPAIR_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
