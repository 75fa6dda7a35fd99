//! The two ways to reach a remote node: its own port, and the user's `ssh`.

use std::{fmt, net::SocketAddr, process::Stdio, str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hmac::Mac;
use mesh_api::FailureKind;
use mesh_core::{codec, ids::MeshId, text};
use mesh_transport::{
    credential::{self, Secret},
    frame,
};
use mesh_wire::peer::{Call, Envelope, Greet, Refusal};
use tokio::{process::Command, time::timeout};

use super::{SILENCE, connection::Connection};
use crate::flags;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Host {
    /// `HOST:PORT`.
    Node(String),
    Ssh(SshHost),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SshHost {
    /// `[USER@]HOST`.
    pub destination: String,
    port: Option<u16>,
    pub socket: Option<String>,
}

impl SshHost {
    /// The user's own `ssh`, to which the caller adds the remote command.
    pub fn command(&self, options: &[String]) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(self.port.iter().flat_map(|it| ["-p".into(), it.to_string()]));
        ssh.args(options).arg(&self.destination);
        ssh
    }

    pub fn host_name(&self) -> &str {
        self.destination.rsplit('@').next().unwrap_or_default()
    }
}

impl fmt::Display for SshHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host_name();
        let user = self.destination.strip_suffix(host).unwrap_or_default();
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let port = self.port.map(|it| format!(":{it}")).unwrap_or_default();
        write!(f, "ssh://{user}{host}{port}{}", self.socket.as_deref().unwrap_or_default())
    }
}

impl Host {
    /// Parses a comma-separated list.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let hosts = text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::parse);
        Some(hosts.collect::<Result<Vec<_>, _>>()?)
            .filter(|it| !it.is_empty())
            .ok_or("the list of hosts is empty".into())
    }

    pub(super) async fn dial(
        self,
        secret: Option<Secret>,
        silence: Duration,
    ) -> Result<Connection> {
        let connection = match self {
            Self::Node(address) => {
                dial_node(&address, &secret.context("a credential is required")?).await?
            }
            Self::Ssh(host) => dial_ssh(&host, silence).await?,
        };
        tokio::spawn(connection.clone().end_after(silence));
        Ok(connection)
    }
}

async fn dial_node(name: &str, secret: &Secret) -> Result<Connection> {
    let (mut transport, mut failure) =
        (mesh_transport::new(&secret.keypair())?, anyhow!("the name has no IP address"));
    for address in tokio::net::lookup_host(name).await.context("cannot resolve the name")? {
        match mesh_transport::dial(&mut transport, address).await {
            Ok((peer, muxer)) => {
                let connection = Connection::spawn(muxer);
                let proof = timeout(GREETING_TIMEOUT, greet(&connection, address)).await;
                let proof = proof.map_err(|_| anyhow!("the node did not respond"))??;
                let expected = credential::proof(&secret.proof_key(), &peer.to_bytes());
                if expected.verify_slice(&proof).is_err() {
                    bail!(
                        FailureKind::Refused.because(
                            "the credential is for a different mesh, so no request was sent"
                        )
                    );
                }
                return Ok(connection);
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn greet(connection: &Connection, address: SocketAddr) -> Result<[u8; 32]> {
    let mut stream = connection.open().await.context("the node hung up")?.into_inner();
    let greeting = Envelope { mesh: MeshId(0), address, request: Greet {}.into() };
    frame::write(&mut stream, codec::encode(&greeting)).await?;
    let reply =
        frame::read(&mut stream, frame::UNKNOWN_PEER_LIMIT).await.context("the node hung up")?;
    match codec::decode::<Result<<Greet as Call>::Reply, Refusal>>(&reply)
        .context("cannot parse the node's response")?
    {
        Ok(Ok(proof)) => Ok(proof),
        Ok(Err(why)) => bail!(FailureKind::Refused.because(text::one_line(&text::clip(&why, 256)))),
        Err(_) => bail!("the node's version does not support credentials; upgrade it"),
    }
}

/// One `ssh` carries all requests, so that a password is asked for once.
async fn dial_ssh(host: &SshHost, silence: Duration) -> Result<Connection> {
    // By itself it waits two minutes for a dead host. The only host is left to the user's settings.
    let limit = (silence == SILENCE).then(|| format!("-oConnectTimeout={}", silence.as_secs()));
    let mut ssh = host.command(limit.as_slice());
    ssh.args(["meshnode", "relay"]).args(host.socket.iter().flat_map(|it| ["--socket", it]));
    let mut ssh =
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run ssh")?;
    let (output, input) = ssh.stdout.take().zip(ssh.stdin.take()).context("ssh has no pipes")?;
    let connection =
        Connection::spawn(mesh_transport::multiplex(tokio::io::join(output, input), true).await?);
    // With no time limit, because the user may be typing a password.
    ensure!(
        connection.ping().await,
        "`meshnode relay` did not respond on that host; check that meshnode is on its PATH, that \
         the user can open its socket or use sudo, and that logging in prints nothing"
    );
    Ok(connection)
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = || {
            format!(
                "invalid host {text:?}: expected HOST:PORT, such as 10.0.0.1:7421, or \
                 ssh://[USER@]HOST[:PORT][/SOCKET]"
            )
        };
        let Some(rest) = text.strip_prefix("ssh://") else {
            return flags::host_and_port(text)
                .ok()
                .filter(|it| !it.contains('/'))
                .map(Self::Node)
                .ok_or_else(expected);
        };
        // The parts go to ssh as arguments, and the path on to a shell.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@:/[]".contains(c);
        let uri = text
            .parse::<http::Uri>()
            .ok()
            .filter(|_| rest.chars().all(is_plain))
            .ok_or_else(expected)?;
        let authority = uri.authority().ok_or_else(expected)?;
        let user = authority
            .as_str()
            .rsplit_once('@')
            .map_or(String::new(), |(user, _)| format!("{user}@"));
        let destination = user + authority.host().trim_matches(['[', ']']);
        let has_bad_port =
            authority.port().is_none() && !authority.as_str().ends_with(authority.host());
        if destination.starts_with('-') || authority.host().is_empty() || has_bad_port {
            return Err(expected());
        }
        let socket = Some(uri.path()).filter(|it| it.len() > 1).map(String::from);
        Ok(Self::Ssh(SshHost { destination, port: authority.port_u16(), socket }))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(address) => f.write_str(address),
            Self::Ssh(host) => host.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_gives_ssh_no_option_and_its_shell_no_command() {
        let ssh = Host::Ssh(SshHost {
            destination: "me@::1".into(),
            port: Some(2),
            socket: Some("/a/b.sock".into()),
        });
        assert_eq!(ssh.to_string(), "ssh://me@[::1]:2/a/b.sock");
        assert_eq!(
            Host::parse_list(" h:1, ssh://me@[::1]:2/a/b.sock,"),
            Ok(vec![Host::Node("h:1".into()), ssh])
        );
        for text in [
            "",
            "h",
            "tcp://h:1",
            "ssh://",
            "ssh://-oX",
            "ssh://-o@h",
            "ssh://h/a;b",
            "ssh://h/$(a)",
            "ssh://h:x",
        ] {
            assert!(Host::parse_list(text).is_err(), "{text}");
        }
    }
}
