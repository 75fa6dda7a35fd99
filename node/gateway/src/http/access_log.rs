//! One line of a service's access log.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{StatusCode, Version, header::USER_AGENT, request::Parts};
use mesh_core::{ids::TaskId, text};
use mesh_wire::log::Stream;

const FIELD_BYTES: usize = 2048;

/// Written when dropped, so a request that the client abandons is logged too.
pub struct Entry {
    log: Arc<mesh_log::Writer>,
    began: Instant,
    client: IpAddr,
    request: String,
    agent: String,
    pub user: Option<String>,
    pub status: Option<StatusCode>,
    pub task: Option<TaskId>,
    pub bytes: u64,
}

impl Entry {
    pub fn new(
        log: Arc<mesh_log::Writer>,
        request: &Parts,
        version: Version,
        client: IpAddr,
        host: &str,
    ) -> Self {
        let agent =
            request.headers.get(USER_AGENT).map(|it| String::from_utf8_lossy(it.as_bytes()));
        let line = format!("{} {host}{}", request.method, request.uri);
        Self {
            log,
            began: Instant::now(),
            client,
            request: format!("{} {version:?}", text::clip(&line, FIELD_BYTES)),
            agent: text::clip(&agent.unwrap_or_default(), FIELD_BYTES),
            user: None,
            status: None,
            task: None,
            bytes: 0,
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Self { client, request, agent, bytes, .. } = &*self;
        let or_dash = |field: Option<String>| field.unwrap_or("-".into());
        let line = format!(
            "{client} {} {request:?} {} {bytes} {:.1}ms {} {agent:?}",
            or_dash(self.user.as_ref().map(|it| format!("{it:?}"))),
            or_dash(self.status.map(|it| it.as_str().into())),
            self.began.elapsed().as_secs_f64() * 1000.0,
            or_dash(self.task.map(|it| it.to_string())),
        );
        self.log.push(mesh_log::record(Stream::Stdout, &line).as_bytes(), Duration::ZERO);
    }
}
