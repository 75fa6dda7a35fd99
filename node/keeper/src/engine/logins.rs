//! Logins to registries.

use anyhow::Result;
use bollard::auth::DockerCredentials;
use mesh_core::model::{Image, Login};
use mesh_engine::Unreachable;

/// Makes `request` with the deployer's login. That may have expired, so it then tries this node's
/// own login, and no login. Returns the first error.
pub(super) async fn try_each<T, F: Future<Output = Result<T>>>(
    image: &Image,
    deployers: Option<&Login>,
    request: impl Fn(Option<DockerCredentials>) -> F,
) -> Result<T> {
    let error = match request(credentials(image, deployers)).await {
        Err(error) if !error.is::<Unreachable>() => error,
        result => return result,
    };
    let registry = image.registry().to_owned();
    let nodes = tokio::task::spawn_blocking(move || mesh_os::login::own(&registry)).await?;
    let mut others = vec![nodes.as_ref(), None];
    others.dedup();
    for login in others.into_iter().filter(|login| *login != deployers) {
        if let Ok(answer) = request(credentials(image, login)).await {
            return Ok(answer);
        }
    }
    Err(error)
}

pub fn credentials(image: &Image, login: Option<&Login>) -> Option<DockerCredentials> {
    let base = DockerCredentials {
        serveraddress: Some(image.registry().into()),
        ..DockerCredentials::default()
    };
    Some(match login?.clone() {
        Login::Password { user, password } => {
            DockerCredentials { username: Some(user), password: Some(password), ..base }
        }
        Login::Token(token) => DockerCredentials { identitytoken: Some(token), ..base },
    })
}
