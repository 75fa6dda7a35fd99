//! The tasks that traffic goes to: choosing one, and talking to it.

pub mod assets;
mod http1;
mod login;
mod pool;
mod registry;
mod request_body;
mod send;
mod task;

pub use login::Logins;
pub use pool::{Members, Pool, Search};
pub use registry::Registry;
pub use request_body::{BodyError, RequestBody};
pub use send::{SendError, SendOptions, TaskBody};
pub use task::Backend;
