//! Read-only answers about a catalog: listings, advice, facts for policies, and the commands that a
//! request comes to. `apply` uses none of them, so they are free to change in any version.

pub mod admit;
mod admit_details;
pub mod alerts;
pub mod backups;
pub mod cascade;
pub mod certificates;
pub mod consistency;
pub mod contents;
pub mod data;
pub mod domains;
pub mod foreign_images;
pub mod hosts;
pub mod images;
pub mod ingress;
pub mod node_removal;
pub mod one_offs;
pub mod ownership;
pub mod policies;
pub mod ports;
pub mod previews;
pub mod replication;
pub mod risks;
pub mod rollouts;
pub mod rule_changes;
pub mod sleep;
pub mod standby;
