//! What each format level adds. Code asks for a feature, and never for a number.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// Traffic between hosts is encrypted unless an admin turns that off.
    DefaultEncryption,
    /// A task's main port may be its image's lowest, for a Traefik router that names none.
    LowestImagePort,
    /// An operation's outcome is recorded for the command that waits on it.
    OperationOutcomes,
    /// Names that are shared across the mesh record their project.
    ProjectIsolation,
    /// The catalog records the volumes that images declare, and the data that removed nodes held.
    VolumeSafety,
}

impl Feature {
    pub const fn level(self) -> u8 {
        match self {
            Self::DefaultEncryption => 3,
            Self::LowestImagePort => 3,
            Self::OperationOutcomes => 3,
            Self::ProjectIsolation => 3,
            Self::VolumeSafety => 3,
        }
    }
}
