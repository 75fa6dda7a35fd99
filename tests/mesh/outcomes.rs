//! A command reports what happened, and ends.
