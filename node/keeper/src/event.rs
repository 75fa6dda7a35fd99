//! What happens to a run, whether it is a process tree or a container.

use anyhow::{Result, anyhow};
use mesh_core::model::Exit;

pub enum Event {
    Started {
        pid: u32,
    },
    NotStarted(String),
    /// The error completes "the hook …".
    HookEnded(Result<()>),
    Ended(Exit),
}

impl Event {
    pub fn hook_exited(exit: Exit) -> Self {
        Self::HookEnded(if exit == Exit::Code(0) { Ok(()) } else { Err(anyhow!("{exit}")) })
    }
}
