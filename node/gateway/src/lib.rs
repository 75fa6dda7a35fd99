//! The gateway: the process that receives a node's service traffic. Like a keeper, it outlives the
//! daemon.
//!
//! It routes by the last [table](mesh_wire::gateway::Table) that it was sent, which is plain data,
//! and knows nothing of the catalog or of policies.

mod backend;
pub mod control;
pub mod dns;
mod http;
mod ingress;
mod limits;
mod observe;
pub mod process;
mod proxy_protocol;
mod relay;
mod routing;
mod server;
mod shared;
pub mod sockets;
pub mod tls;
