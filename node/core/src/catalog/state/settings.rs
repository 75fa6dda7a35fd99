//! The mesh-wide settings.

use serde::{Deserialize, Serialize};

use crate::{codec::Since, model::IngressSettings};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeshSettings {
    pub disable_cascading_deletion: bool,
    /// An IANA name; UTC if absent.
    pub time_zone: Option<String>,
    pub ingress: Since<2, IngressSettings>,
    pub encrypt_traffic: Since<2, bool>,
    /// An admin has turned encryption off since it became the default, so it stays off.
    pub encryption_declined: Since<3, bool>,
}
