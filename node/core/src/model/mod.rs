//! The nouns of a mesh.

mod access;
mod binding;
mod container;
mod difference;
mod event;
mod history;
mod image;
mod image_volumes;
mod ingress;
mod local_data;
mod network;
mod node;
mod placement;
mod privileges;
mod release;
mod rollout;
mod schedule;
mod service;
mod settings;
mod signal;
mod storage;
mod task;
mod template;

pub use access::*;
pub use binding::*;
pub use container::*;
pub use difference::*;
pub use event::*;
pub use history::*;
pub use image::*;
pub use image_volumes::*;
pub use ingress::*;
pub use network::*;
pub use node::*;
pub use placement::*;
pub use release::*;
pub use rollout::*;
pub use schedule::*;
pub use service::*;
pub use settings::*;
pub use signal::*;
pub use storage::*;
pub use task::*;
pub use template::*;

pub use crate::policy::{Cause, DeleteAction, DuplicateAction, FailureAction, Reschedule};
