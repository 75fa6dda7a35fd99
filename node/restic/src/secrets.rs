//! Keeping a backup target's secrets out of messages and listings.

use mesh_core::catalog::BackupTarget;

const HIDDEN: &str = "***";
/// The starts of the variables that restic's storage backends read.
const STORAGE_VARIABLES: &[&str] =
    &["AWS_", "AZURE_", "B2_", "GOOGLE_", "OS_", "RCLONE_", "RESTIC_", "ST_"];
/// The ends of those that are no secret, and that an error may need to show.
const PUBLIC_VARIABLES: &[&str] = &["REGION", "REGION_NAME", "PROXY", "_TYPE", "PATH", "HOME"];

pub fn is_storage_variable(name: &str) -> bool {
    STORAGE_VARIABLES.iter().any(|it| name.starts_with(it)) && !is_set_by_meshnode(name)
}

/// A file that was written for restic itself may have these too.
pub fn is_set_by_meshnode(name: &str) -> bool {
    ["RESTIC_PASSWORD", "RESTIC_REPOSITORY", "RESTIC_CACHE_DIR"]
        .iter()
        .any(|it| name.starts_with(it))
}

/// The `PASSWORD` of `SCHEME://USER:PASSWORD@HOST`.
fn password_in(url: &str) -> Option<&str> {
    let (login, _) = url.split_once("://")?.1.rsplit_once('@')?;
    Some(login.split_once(':')?.1).filter(|it| !it.is_empty())
}

pub fn public_url(url: &str) -> String {
    password_in(url)
        .map_or(url.into(), |it| url.replace(&format!(":{it}@"), &format!(":{HIDDEN}@")))
}

/// For what restic or the storage has said, which may quote a key.
pub fn scrub(target: &BackupTarget, text: &str) -> String {
    let is_secret = |name: &str| !PUBLIC_VARIABLES.iter().any(|it| name.ends_with(it));
    let variables = target.environment.iter().flat_map(|(name, value)| {
        is_secret(name).then_some(value.as_str()).into_iter().chain(password_in(value))
    });
    let all = variables.chain([&*target.password]).chain(password_in(&target.url));
    // A shorter one would be recognised from the words that it is cut out of.
    let mut secrets = Vec::from_iter(all.filter(|it| it.len() >= 4));
    secrets.sort_by_key(|it| std::cmp::Reverse(it.len()));
    let text = text.replace(&target.url, &public_url(&target.url));
    secrets.into_iter().fold(text, |text, secret| text.replace(secret, HIDDEN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_password_or_key_is_left_in_an_error_or_a_url() {
        let variables = [("AWS_ACCESS_KEY_ID", "AKIA1"), ("AWS_DEFAULT_REGION", "eu-west-1")];
        let target = BackupTarget {
            url: "rest:https://me:p@w/d@host.test/repo".into(),
            password: "hunter2".into(),
            environment: variables.map(|(name, value)| (name.into(), value.into())).into(),
            schedule: String::new(),
        };
        let said = format!("{}: AKIA1 in eu-west-1, hunter2", target.url);
        assert_eq!(
            scrub(&target, &said),
            "rest:https://me:***@host.test/repo: *** in eu-west-1, ***"
        );
        assert_eq!(public_url("sftp://me@host.test:22/repo"), "sftp://me@host.test:22/repo");
    }
}
