//! Whose fault it is that a policy module cannot be loaded.

use mesh_api::{Failure, FailureKind};
use mesh_policy_host::LoadError;

pub fn load_failure(error: LoadError) -> Failure {
    match error {
        LoadError::Unusable(why) => FailureKind::Invalid.because(why),
        LoadError::Unavailable(error) => error.into(),
    }
}
