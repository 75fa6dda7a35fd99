//! Looking names up as the authority would.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use hickory_resolver::{
    TokioResolver,
    config::{LookupIpStrategy, NameServerConfig, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
    proto::rr::RData,
};

/// A failed lookup finds nothing. Its callers ask again in any case.
pub struct Resolver(TokioResolver);

impl Resolver {
    /// Asks `server`, or else the system's.
    pub fn new(server: Option<SocketAddr>) -> Result<Self> {
        let mut builder = match server {
            None => TokioResolver::builder_tokio()
                .context("cannot read this host's DNS servers; set `acme-resolver`")?,
            Some(address) => {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server.connections.iter_mut().for_each(|it| it.port = address.port());
                let config = ResolverConfig::from_parts(None, Vec::new(), vec![server]);
                TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
            }
        };
        let options = builder.options_mut();
        (options.cache_size, options.ip_strategy) = (0, LookupIpStrategy::Ipv4AndIpv6);
        Ok(Self(builder.build()?))
    }

    pub async fn addresses(&self, host: &str) -> Vec<IpAddr> {
        let found = self.0.lookup_ip(format!("{host}.")).await;
        found.map(|it| it.iter().collect()).unwrap_or_default()
    }

    pub async fn has_text(&self, name: &str, text: &str) -> bool {
        let is_it = |data: &RData| match data {
            RData::TXT(it) => it.txt_data.concat() == text.as_bytes(),
            _ => false,
        };
        let found = self.0.txt_lookup(format!("{name}.")).await;
        found.is_ok_and(|it| it.answers().iter().any(|it| is_it(&it.data)))
    }
}
