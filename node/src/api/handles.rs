//! The parts of the node that handlers use. Each handler asks for just those that it needs.

use std::sync::Arc;

use axum::extract::{FromRef, State};
use mesh_os::data_dir::DataDir;

use crate::{
    admission::Admission, catalog::Replica, doctor::Doctor, host_control::HostControl,
    images::ImageLibrary, membership::Membership, monitor::Monitor, net::Net,
    policy::PolicyLibrary, supervisor::Supervisors, traffic::Gateway,
};

pub type Handle<T> = State<Arc<T>>;

macro_rules! handles {
    ($($field:ident: $part:ty,)+) => {
        #[derive(Clone)]
        pub struct Handles {
            $(pub $field: Arc<$part>,)+
        }

        $(impl FromRef<Handles> for Arc<$part> {
            fn from_ref(handles: &Handles) -> Self {
                handles.$field.clone()
            }
        })+
    };
}

handles! {
    admission: Admission,
    data: DataDir,
    doctor: Doctor,
    gateway: Gateway,
    host_control: HostControl,
    images: ImageLibrary,
    membership: Membership,
    monitor: Monitor,
    net: Net,
    policies: PolicyLibrary,
    replica: Replica,
    supervisors: Supervisors,
}
