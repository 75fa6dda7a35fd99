//! The mesh's data model.

mod access;
mod backup;
mod binding;
mod container;
mod difference;
mod event;
mod history;
mod image;
mod ingress;
mod ingress_settings;
mod local_data;
mod network;
mod node;
mod placement;
mod privileges;
mod release;
mod replay;
mod replication;
mod rollout;
mod schedule;
mod service;
mod settings;
mod standby;
mod storage;
mod task;
mod template;

pub use self::{
    access::*, backup::*, binding::*, container::*, difference::*, event::*, history::*, image::*,
    ingress::*, ingress_settings::*, local_data::*, network::*, node::*, placement::*, release::*,
    replay::*, replication::*, rollout::*, schedule::*, service::*, settings::*, standby::*,
    storage::*, task::*, template::*,
};
