//! Logins to registries.

use docker_credential::DockerCredential;
use mesh_core::model::Login;

/// This user's, from `docker login` or a credential helper. It may run a program.
pub fn own(registry: &str) -> Option<Login> {
    let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    match docker_credential::get_credential(server).ok()? {
        DockerCredential::UsernamePassword(user, password) => {
            Some(Login::Password { user, password })
        }
        DockerCredential::IdentityToken(token) => Some(Login::Token(token)),
    }
}
