//! Serving HTTP to clients.

mod access_log;
mod body;
mod client;
mod compress;
mod connection;
mod forward;
mod headers;
mod http2;
mod own_answer;
mod request;
mod upload;
mod watchdog;

pub use connection::serve;
