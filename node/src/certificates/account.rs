//! The mesh's one account with the authority.

use std::sync::Arc;

use anyhow::Result;
use instant_acme::{Account, ExternalAccountKey, NewAccount};
use mesh_core::{
    catalog::{self, Catalog, CertificateCommand, Command},
    codec::Since,
    model::IngressSettings,
};
use tokio::sync::Mutex;

use super::authority::Authority;
use crate::catalog::Replica;

pub struct Accounts<'a> {
    replica: &'a Replica,
    /// So that the first orders share one new account.
    registering: Mutex<()>,
}

/// The recorded account, if it is the one that `settings` ask for.
pub fn stored(catalog: &Catalog, settings: &IngressSettings) -> Option<Arc<catalog::Account>> {
    let external = settings.acme_external_account.as_ref();
    catalog.certificates.account.clone().filter(|it| {
        Some(&it.directory) == settings.acme_directory.as_ref()
            && external.is_none_or(|wanted| Some(&wanted.id) == it.external_id.as_ref())
    })
}

pub async fn load(stored: &catalog::Account, authority: &Authority) -> Result<Account> {
    let builder = Account::builder_with_http(Box::new(authority.clone()));
    Ok(builder.from_credentials(serde_json::from_str(&stored.credentials)?).await?)
}

impl<'a> Accounts<'a> {
    pub fn new(replica: &'a Replica) -> Self {
        Self { replica, registering: Mutex::default() }
    }

    /// Registers an account if there is none, or if the authority has just rejected it.
    pub async fn get(
        &self,
        settings: &IngressSettings,
        authority: &Authority,
        is_rejected: bool,
    ) -> Result<Account> {
        let stored = || stored(&self.replica.catalog(), settings);
        let rejected = stored().filter(|_| is_rejected);
        let turn = self.registering.lock().await;
        if let Some(account) = stored().filter(|it| Some(it) != rejected.as_ref()) {
            drop(turn);
            return load(&account, authority).await;
        }
        let (contact, external) = (contact(settings), settings.acme_external_account.as_ref());
        let request = NewAccount {
            contact: &Vec::from_iter(contact.as_deref()),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let key = external.map(|it| ExternalAccountKey::new(it.id.clone(), &it.key));
        let directory = settings.acme_directory.clone().unwrap_or_default();
        let builder = Account::builder_with_http(Box::new(authority.clone()));
        let (account, credentials) =
            builder.create(&request, directory.clone(), key.as_ref()).await?;
        self.register(catalog::Account {
            directory,
            email: settings.acme_email.clone(),
            credentials: serde_json::to_string(&credentials)?,
            external_id: Since(external.map(|it| it.id.clone())),
        })
        .await?;
        Ok(account)
    }

    /// Tells the authority of a changed `acme-email`. A new account would lose the old one's
    /// raised limits, and the CAA records that name it.
    pub async fn update_email(&self, settings: &IngressSettings) -> Result<()> {
        let _turn = self.registering.lock().await;
        let stored = stored(&self.replica.catalog(), settings);
        let Some(old) = stored.filter(|it| it.email != settings.acme_email) else { return Ok(()) };
        let account = load(&old, &Authority::default()).await?;
        account.update_contacts(&Vec::from_iter(contact(settings).as_deref())).await?;
        self.register(catalog::Account { email: settings.acme_email.clone(), ..(*old).clone() })
            .await
    }

    async fn register(&self, account: catalog::Account) -> Result<()> {
        self.replica
            .write_and_reach(Command::Certificate(CertificateCommand::Register(account)))
            .await?;
        Ok(())
    }
}

fn contact(settings: &IngressSettings) -> Option<String> {
    settings.acme_email.as_ref().map(|it| format!("mailto:{it}"))
}
