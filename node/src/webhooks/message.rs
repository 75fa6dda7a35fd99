//! A webhook's request. It is signed as in Standard Webhooks, and has fields for Slack and Discord.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::{
    Request,
    header::{CONTENT_TYPE, USER_AGENT},
};
use mesh_core::{
    catalog::{Alert, Webhook},
    ids::{RequestId, ServiceName},
    model::AlertKind,
    text,
    time::Timestamp,
};
use serde_json::json;
use sha2::Sha256;

#[derive(Clone, Copy)]
pub enum Format {
    Standard,
    /// It refuses a `type` that it does not know, and reads `text` as Markdown.
    Mattermost,
}

pub struct Message<'a> {
    pub id: RequestId,
    pub at: Timestamp,
    pub kind: &'a str,
    pub service: Option<&'a ServiceName>,
    pub text: String,
    /// The kind and id of the alert that this says is over.
    pub resolves: Option<(AlertKind, RequestId)>,
}

impl<'a> From<&'a Alert> for Message<'a> {
    fn from(Alert { id, at, kind, service, message, resolves }: &'a Alert) -> Self {
        let (word, text) = match **resolves {
            Some(_) if *kind == AlertKind::QuorumLost => {
                ("resolved", "resolved: the mesh has a quorum again".into())
            }
            Some((_, raised)) => (
                "resolved",
                format!("resolved {} after its alert: {message}", text::seconds(at.since(raised))),
            ),
            None => (kind.word(), message.to_string()),
        };
        let resolves = resolves.map(|(id, _)| (*kind, id));
        Self { id: *id, at: *at, kind: word, service: service.as_ref(), text, resolves }
    }
}

impl<'a> Message<'a> {
    /// One that is not an alert.
    pub fn new(id: RequestId, at: Timestamp, kind: &'a str, text: String) -> Self {
        Self { id, at, kind, service: None, text, resolves: None }
    }

    fn body(&self, format: Format) -> String {
        let subject = self.service.map(|name| format!("{name}: ")).unwrap_or_default();
        // Discord's limit is 2,000 characters.
        let line = text::clip(&text::one_line(&format!("meshnode: {subject}{}", self.text)), 1900);
        let as_code = format!("`{}`", line.replace('`', "'"));
        if let Format::Mattermost = format {
            return json!({"id": self.id, "text": as_code}).to_string();
        }
        json!({
            "id": self.id,
            "type": self.kind,
            "timestamp": self.at,
            "data": {
                "project": self.service.map(|it| &it.project),
                "service": self.service.map(|it| &it.name),
                "message": self.text,
                "resolves": self.resolves.map(|(kind, id)| json!({"type": kind, "id": id})),
            },
            // A task's output must not mention anyone or create a link.
            "text": line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            "mrkdwn": false,
            "content": as_code,
            "allowed_mentions": {"parse": []},
        })
        .to_string()
    }

    pub fn request(
        &self,
        webhook: &Webhook,
        format: Format,
        now: Timestamp,
    ) -> Result<Request<Bytes>> {
        let (id, seconds, body) = (self.id.to_string(), now.0 / 1000, self.body(format));
        let request = Request::post(&webhook.url)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("meshnode/", env!("CARGO_PKG_VERSION")))
            .header("webhook-signature", signature(&webhook.key, &id, seconds, &body)?)
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds);
        Ok(request.body(body.into())?)
    }
}

fn signature(key: &[u8], id: &str, seconds: u64, body: &str) -> Result<String> {
    let mac = Hmac::<Sha256>::new_from_slice(key)?.chain_update(format!("{id}.{seconds}.{body}"));
    Ok(format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes())))
}

/// Formats the key as a receiver's library expects it.
pub fn secret(key: &[u8]) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_that_of_the_standards_example() {
        let key = BASE64_STANDARD.decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").unwrap();
        let signed =
            signature(&key, "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, r#"{"test": 2432232314}"#);
        assert_eq!(signed.unwrap(), "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }

    #[test]
    fn a_tasks_words_stay_text_in_a_chat() {
        let text = "<!channel> `[a](b)`\n".into();
        let message = Message::new(RequestId(1), Timestamp(0), "test", text);
        let body: serde_json::Value =
            serde_json::from_str(&message.body(Format::Standard)).unwrap();
        assert_eq!(body["text"], r"meshnode: &lt;!channel&gt; `[a](b)`\n");
        assert_eq!(body["content"], r"`meshnode: <!channel> '[a](b)'\n`");
    }
}
