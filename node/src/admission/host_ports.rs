//! Keeping a service from publishing a port that its host needs.
