//! The listeners that carry the services' traffic: published ports, relays and names.
//!
//! They serve by [routes](mesh_core::routes), which are plain data, and know nothing of the catalog.

pub mod dns;
pub mod proxy;

/// So that a filter such as `meshnode=debug` covers this crate too.
const LOG_TARGET: &str = "meshnode::gateway";
