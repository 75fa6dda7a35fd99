//! Tasks on lost nodes, and the duplicates that appear when such a node comes back.

mod duplicates;
mod lost;

pub use duplicates::{duplicates, resolve_duplicate};
pub use lost::handle_lost_tasks;
