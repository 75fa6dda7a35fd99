//! Logins to registries.

use std::{fs::File, io::BufReader, path::PathBuf};

use docker_credential::DockerCredential;
use mesh_core::model::Login;

/// This user's login, from `docker login` or a credential helper. May run that helper.
pub fn own(registry: &str) -> Option<Login> {
    let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    // A system service has no HOME, so the home is then the one in the user's account.
    let given = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(PathBuf::from);
    let directory = given.or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let configuration = BufReader::new(File::open(directory.join("config.json")).ok()?);
    match docker_credential::get_credential_from_reader(configuration, server).ok()? {
        DockerCredential::UsernamePassword(user, password) => {
            Some(Login::Password { user, password })
        }
        DockerCredential::IdentityToken(token) => Some(Login::Token(token)),
    }
}
