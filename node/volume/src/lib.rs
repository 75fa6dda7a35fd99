//! A volume's files: copied to another node in rounds, and written to and read from tar archives.
//!
//! A task may be changing the tree meanwhile, and the daemon may be root. So every name is opened
//! from its directory's descriptor, and no link is ever followed.
//!
//! Memory grows with the names of one directory and with the files that have several names, and not
//! with the size of the tree. Everything here blocks.

mod export;
mod import;
mod journal;
mod sender;
mod spool;
mod tree;
mod writer;

pub use export::export;
pub use import::import;
pub use sender::Sender;
pub use tree::{exchange, free_space, measure, remove_all};
pub use writer::Writer;
