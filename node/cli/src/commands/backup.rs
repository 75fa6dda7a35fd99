//! `backup`. The backup is encrypted here, so that no node sees the passphrase.

use std::{io::Write, path::PathBuf};

use age::{Encryptor, Recipient, secrecy::SecretString};
use anyhow::{Context, Result};
use mesh_api::{
    FailureKind,
    client::{self, Client},
};

use crate::{flags, output::say};

#[derive(clap::Args)]
pub struct Options {
    file: PathBuf,
    /// Encrypt to this age public key. If repeated, any of the keys can decrypt
    #[arg(long = "recipient", value_name = "age1…", conflicts_with = "passphrase_file")]
    recipients: Vec<String>,
    /// Encrypt with the passphrase in this file
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub async fn backup(client: &Client, options: Options) -> Result<()> {
    let encryptor =
        options.encryptor().map_err(|error| FailureKind::Invalid.because(format!("{error:#}")))?;
    let mut bytes = Vec::from(client::bytes(client.read("backup").await?).await?);
    let holds =
        if encryptor.is_some() { ", encrypted" } else { ", unencrypted; it contains every secret" };
    if let Some(encryptor) = encryptor {
        let mut encrypted = encryptor.wrap_output(Vec::new())?;
        encrypted.write_all(&bytes)?;
        bytes = encrypted.finish()?;
    }
    let file = options.file.display();
    mesh_os::data_dir::write_durably(&options.file, &bytes)
        .with_context(|| format!("cannot write {file}"))?;
    say(format_args!("wrote {file}{holds}"));
    Ok(())
}

impl Options {
    fn encryptor(&self) -> Result<Option<Encryptor>> {
        if let Some(path) = &self.passphrase_file {
            let passphrase = SecretString::from(flags::secret_text(path)?);
            return Ok(Some(Encryptor::with_user_passphrase(passphrase)));
        }
        let recipients: Vec<_> =
            self.recipients.iter().map(|it| recipient(it.trim())).collect::<Result<_>>()?;
        let encrypt = || Encryptor::with_recipients(recipients.iter().map(|it| &**it));
        Ok((!recipients.is_empty()).then(encrypt).transpose()?)
    }
}

#[expect(deprecated, reason = "most people's keys are of the classic kind")]
fn recipient(text: &str) -> Result<Box<dyn Recipient>> {
    let classic = text.parse::<age::x25519::Recipient>().map(|it| Box::new(it) as _).ok();
    let hybrid = || text.parse::<age::pq::Recipient>().map(|it| Box::new(it) as _).ok();
    // The error does not quote the text, which may be a secret key given by mistake.
    classic.or_else(hybrid).context(
        "--recipient must be a public key that starts with age1, as printed by `age-keygen -y`",
    )
}
