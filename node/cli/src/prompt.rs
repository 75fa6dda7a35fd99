//! Asking the person at the terminal.

use std::io::{IsTerminal, stdin};

use anyhow::Result;
use mesh_api::FailureKind;

use crate::output;

pub fn ask(question: &str) -> Result<bool> {
    output::note(format_args!("{question} [y/N]"));
    let answer = stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Fails unless the answer is yes.
pub fn confirm() -> Result<()> {
    match ask("Continue?")? {
        true => Ok(()),
        false => Err(FailureKind::Refused.because("cancelled; nothing was changed").into()),
    }
}

/// Like [`confirm`], for a change that a script too must agree to, with `--yes`.
pub fn require_consent(is_given: bool) -> Result<()> {
    match (is_given, stdin().is_terminal()) {
        (true, _) => Ok(()),
        (false, true) => confirm(),
        (false, false) => {
            Err(FailureKind::Refused.because("nothing was changed; add --yes to go ahead").into())
        }
    }
}
