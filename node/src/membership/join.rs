//! Joining: each side proves that it holds the token, and neither sends it.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use hmac::{Hmac, KeyInit, Mac};
use mesh_core::{
    catalog::{Command, NodeCommand},
    ids::Digest,
    model::Profile,
    routes::check_newcomer_can_encrypt,
    text::printable,
};
use mesh_wire::peer::{Join, JoinRefusal, Roster, Welcome};
use sha2::Sha256;
use tokio::time::Instant;

use super::versions::{self, TooOld};
use crate::{
    catalog::{Replica, WriteError, proposal, write_deadline},
    net::Net,
};

/// Hosts that boot together need not be started in order.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
const ATTEMPT: Duration = Duration::from_secs(10);

pub(super) const COPIED_DATA_DIR: &str = "so one data directory is a copy of the other. Stop that \
                                          node and start this one again; or stop this host's \
                                          tasks with `meshnode stop-tasks`, and start from an \
                                          empty directory with --join";

pub fn new_token() -> String {
    format!("mesh-{}", hex::encode(rand::random::<[u8; 24]>()))
}

/// Binding the proof to both keys, in order, makes it worthless on any other connection and in
/// the other direction.
fn proof(token: &str, prover: &[u8], verifier: &[u8]) -> Hmac<Sha256> {
    let mac =
        Hmac::<Sha256>::new_from_slice(token.as_bytes()).expect("HMAC takes keys of any length");
    mac.chain_update(b"meshnode join 1")
        .chain_update(Digest::of(prover).0)
        .chain_update(Digest::of(verifier).0)
}

/// The member's side.
pub async fn admit(
    net: &Net,
    replica: &Replica,
    key: &[u8],
    request: Join,
) -> Result<Welcome, JoinRefusal> {
    let (name, address) =
        (mesh_core::text::clip(&request.profile.name, 64), request.profile.address);
    let result = welcome(net, replica, key, request).await;
    if let Err(refusal) = &result {
        tracing::warn!("refused to let {} at {address} join: {refusal}", printable(&name));
    }
    result
}

async fn welcome(
    net: &Net,
    replica: &Replica,
    key: &[u8],
    request: Join,
) -> Result<Welcome, JoinRefusal> {
    let failed = |error| match error {
        WriteError::Rejected(rejection) => rejected(rejection),
        _ => JoinRefusal::NotNow("the mesh has no quorum".into()),
    };
    let given = request.proof.ok_or(JoinRefusal::NoToken)?;
    let deadline = write_deadline();
    let catalog = replica.fresh(deadline).await.map_err(failed)?;
    let token = &catalog.token;
    proof(token, key, &net.key).verify_slice(&given).map_err(|_| JoinRefusal::WrongToken)?;
    let profile = Profile { key: key.to_vec(), ..request.profile };
    versions::check_profile(&profile).map_err(rejected)?;
    check_newcomer_can_encrypt(&catalog, &profile).map_err(rejected)?;
    if let Some(member) = net.roster().members.get(&profile.id()) {
        refuse_duplicate(net, key, member.address, profile.address).await.map_err(rejected)?;
    }
    let command = Command::Node(
        profile.id(),
        NodeCommand::Admit { profile, token: Digest::of(token.as_bytes()) },
    );
    let receipt = replica.submit(&proposal(command), deadline).await.map_err(failed)?;
    let catalog = replica.reach(receipt.index).await;
    Ok(Welcome {
        roster: Roster::of(&catalog),
        proof: proof(token, &net.key, key).finalize().into_bytes().into(),
    })
}

fn rejected(reason: impl ToString) -> JoinRefusal {
    JoinRefusal::Rejected(reason.to_string())
}

/// Fails if the holder of `key`, which claims a new address, still answers at its old one.
pub async fn refuse_duplicate(
    net: &Net,
    key: &[u8],
    recorded: SocketAddr,
    claimed: SocketAddr,
) -> Result<()> {
    if recorded != claimed && net.dial(recorded).await.is_ok_and(|link| link.key == key) {
        bail!("a node with this key is already running at {recorded}, {COPIED_DATA_DIR}");
    }
    Ok(())
}

/// The newcomer's side.
pub async fn join(
    net: &Net,
    seeds: &[String],
    token: Option<String>,
    profile: &Profile,
) -> Result<Roster> {
    const HINT: &str =
        "run `meshnode token` on a member, and pass the result in MESHNODE_TOKEN or --token-file";
    let (began, mut pause) = (Instant::now(), Duration::from_millis(20));
    let mut told = false;
    loop {
        let mut failures = Vec::new();
        for seed in seeds {
            let attempt =
                tokio::time::timeout(ATTEMPT, ask(net, seed, token.as_deref(), profile)).await;
            match attempt.unwrap_or_else(|_| Err(anyhow!("the node does not answer"))) {
                Ok(Ok(welcome)) => return Ok(welcome.roster),
                Ok(Err(JoinRefusal::NoToken)) => {
                    bail!("{seed} refused this node, because it gave no token; {HINT}")
                }
                Ok(Err(JoinRefusal::WrongToken)) => {
                    bail!("{seed} refused this node, because its token is wrong; {HINT}")
                }
                Ok(Err(JoinRefusal::Rejected(why))) => bail!("{seed} refused this node: {why}"),
                Ok(Err(JoinRefusal::NotNow(why))) => failures.push(format!("{seed}: {why}")),
                Err(error) if error.is::<TooOld>() => return Err(error),
                Err(error) => failures.push(format!("{seed}: {error:#}")),
            }
        }
        let failures = failures.join("; ");
        if token.is_none() {
            bail!("joining needs the mesh's token; {HINT} ({failures})");
        }
        if began.elapsed() > JOIN_TIMEOUT {
            bail!(
                "cannot join a mesh ({failures}); check that a node runs there, and that its port \
                 is open"
            );
        }
        if !std::mem::replace(&mut told, true) {
            tracing::warn!(
                "cannot join yet; retrying for {} s ({failures})",
                JOIN_TIMEOUT.as_secs()
            );
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

async fn ask(
    net: &Net,
    seed: &str,
    token: Option<&str>,
    profile: &Profile,
) -> Result<Result<Welcome, JoinRefusal>> {
    let (link, _) = net.dial_seed(seed).await?;
    versions::check_seed(net, &link, seed).await?;
    let mine = token.map(|token| proof(token, &net.key, &link.key).finalize().into_bytes().into());
    let reply = net.call_over(&link, Join { profile: profile.clone(), proof: mine }).await?;
    if let Ok(welcome) = &reply {
        let theirs = proof(token.unwrap_or_default(), &link.key, &net.key);
        let is_proven = token.is_some() && theirs.verify_slice(&welcome.proof).is_ok();
        ensure!(is_proven, "the node could not prove that it has the token");
    }
    Ok(reply)
}
