//! Logins that are bound to a connection.
//!
//! After an NTLM or Negotiate exchange, a server attributes every later request on that connection
//! to the same user. So such a connection is tied to the client's, and closes with it.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

use http::{HeaderMap, header::AUTHORIZATION};
use mesh_core::ids::TaskId;
use parking_lot::Mutex;

use super::{
    pool::Pool,
    task::{Backend, Reserved},
};

/// Per client connection. The client has to log in again after an eviction.
const MAX_LOGINS: usize = 4;
/// `nego` is the start of both Negotiate and Nego2.
const SCHEMES: [&str; 3] = ["ntlm", "nego", "kerberos"];

pub(super) fn binds_connection(headers: &HeaderMap) -> bool {
    headers.get_all(AUTHORIZATION).iter().any(|value| {
        let start = |length| value.as_bytes().trim_ascii_start().get(..length).unwrap_or_default();
        SCHEMES.iter().any(|it| start(it.len()).eq_ignore_ascii_case(it.as_bytes()))
    })
}

/// One client's own connection to one task.
struct Login {
    /// A trusted proxy may send the requests of many clients over one connection.
    client: IpAddr,
    backend: Weak<Backend>,
    connection: Arc<Reserved>,
}

/// The logins of one client connection, oldest first.
#[derive(Default)]
pub struct Logins(Mutex<Vec<Login>>);

impl Login {
    fn is_between(&self, client: IpAddr, backend: &Arc<Backend>) -> bool {
        self.client == client && self.backend.as_ptr() == Arc::as_ptr(backend)
    }
}

impl Logins {
    /// The task that `client` is logged in to.
    pub fn task_in(&self, pool: &Pool, client: IpAddr) -> Option<TaskId> {
        self.0.lock().iter().rev().find_map(|login| {
            let members = pool.members();
            members.backends.iter().find(|it| login.is_between(client, it)).map(|it| it.task.id)
        })
    }

    /// The reserved connection of the login that this request continues or begins, if any.
    pub fn for_request(
        &self,
        client: IpAddr,
        backend: &Arc<Backend>,
        headers: &HeaderMap,
    ) -> Option<Arc<Reserved>> {
        let mut all = self.0.lock();
        let known = all.iter().find(|it| it.is_between(client, backend));
        if known.is_some() || !binds_connection(headers) {
            return known.map(|it| it.connection.clone());
        }
        if all.len() == MAX_LOGINS {
            all.remove(0);
        }
        let connection = backend.reserve();
        all.push(Login {
            client,
            backend: Arc::downgrade(backend),
            connection: connection.clone(),
        });
        Some(connection)
    }
}
