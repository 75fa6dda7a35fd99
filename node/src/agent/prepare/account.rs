//! The user that a process runs as.

use std::ffi::CString;

use anyhow::{Context, Result, bail};
use mesh_wire::keeper::Account;
use nix::unistd::{Gid, Group, Uid, User, getegid, geteuid, getgrouplist};

/// Resolves `USER[:GROUP]`. There is no account to switch to if it is the daemon's own.
pub fn look_up(spec: &str) -> Result<(Option<User>, Option<Account>)> {
    let (name, group) =
        spec.split_once(':').map_or((spec, None), |(name, group)| (name, Some(group)));
    let (uid, user) = match name.parse() {
        Ok(number) => (Uid::from_raw(number), User::from_uid(Uid::from_raw(number))?),
        Err(_) => {
            let user = User::from_name(name)?
                .with_context(|| format!("there is no user `{name}` on this node"))?;
            (user.uid, Some(user))
        }
    };
    let gid = match group.map(|group| (group, group.parse())) {
        None if uid == geteuid() => getegid(),
        None => user.as_ref().map_or(Gid::from_raw(uid.as_raw()), |user| user.gid),
        Some((_, Ok(number))) => Gid::from_raw(number),
        Some((name, Err(_))) => {
            Group::from_name(name)?
                .with_context(|| format!("there is no group `{name}` on this node"))?
                .gid
        }
    };
    if (uid, gid) == (geteuid(), getegid()) {
        return Ok((user, None));
    }
    if !geteuid().is_root() {
        bail!("running as `{spec}` requires meshnode to run as root");
    }
    let groups = match user.as_ref().filter(|_| group.is_none()) {
        Some(user) => getgrouplist(&CString::new(user.name.as_str())?, gid)?,
        None => vec![gid],
    };
    let groups = groups.into_iter().map(Gid::as_raw).collect();
    Ok((user, Some(Account { uid: uid.as_raw(), gid: gid.as_raw(), groups })))
}
