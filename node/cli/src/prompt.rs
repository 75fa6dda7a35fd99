//! Asking the person at the terminal.

use anyhow::Result;
use mesh_api::FailureKind;

use crate::output;

/// Fails unless the answer is yes.
pub fn confirm() -> Result<()> {
    output::note("Continue? [y/N]");
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        return Err(FailureKind::Refused.because("cancelled; nothing was changed").into());
    }
    Ok(())
}
