//! What one project's services may do to another's.
