//! Tasks on lost nodes, and the duplicates that appear when such a node comes back.

mod duplicates;
mod lost;
mod standby;
mod wiped;

pub use duplicates::{duplicates, resolve_duplicate};
pub use lost::handle_lost_tasks;
pub use standby::{await_failover, awaited_set, best_offer};
pub use wiped::stop_replaced_on_wiped_hosts;
