//! Serving HTTP to clients.

mod access_log;
mod body;
mod client;
mod connection;
mod forward;
mod headers;
mod request;
mod watchdog;

pub use connection::serve;
