//! Which project an image belongs to.
