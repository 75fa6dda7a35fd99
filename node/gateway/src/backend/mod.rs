//! The tasks that traffic goes to: choosing one, and talking to it.

pub mod assets;
mod hang;
mod http1;
mod login;
mod pool;
mod progress;
mod registry;
mod request_body;
mod response_body;
mod send;
mod task;
mod usage;

pub use login::Logins;
pub use pool::{Members, Pool, Search};
pub use registry::Registry;
pub use request_body::{BodyError, ClientBody, RequestBody};
pub use response_body::{TaskBody, is_endless};
pub use send::{SendError, SendOptions};
pub use task::Backend;
