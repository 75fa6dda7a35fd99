//! A volume's files: copied in rounds to another node, a mirror or a standby copy, and written to
//! and read from tar archives.
//!
//! A task may be changing the tree meanwhile, and the daemon may be root. So every name is opened
//! from its directory's descriptor, and no link is ever followed.
//!
//! Memory grows with the names of one directory and with the files that have several names, and not
//! with the size of the tree. Everything here blocks.

mod export;
mod import;
mod journal;
mod mapped;
mod mirror;
mod sender;
mod spool;
mod standby;
mod tree;
mod writer;

pub use export::export;
pub use import::import;
pub use mirror::{Mirror, Stopped};
pub use sender::{Findings, Sender, Sink};
pub use standby::StandbyCopy;
pub use tree::{
    changed_since, count_files, exchange, free_space, measure, remove_all, spare_space,
};
pub use writer::Writer;
