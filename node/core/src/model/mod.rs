//! The nouns of a mesh.

mod access;
mod binding;
mod container;
mod difference;
mod event;
mod image;
mod ingress;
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
pub use image::*;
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

/// Appends to a history, dropping its oldest entries beyond `limit`.
pub(crate) fn push_bounded<T: Clone>(history: &mut imbl::Vector<T>, entry: T, limit: usize) {
    history.push_back(entry);
    while history.len() > limit {
        history.pop_front();
    }
}
