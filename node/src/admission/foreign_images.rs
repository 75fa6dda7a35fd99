//! Keeping a project from running another's images.
