//! `x-mesh.ingress`.

use mesh_core::model::{AppProtocol, ContentKind, IngressRule, SecretSource, Tls, parse_network};

use super::{context::Context, files};
use crate::{
    error::Result,
    yaml::{Node, Value},
};

/// The names of the protocols that can be load-balanced per request.
pub const APP_PROTOCOLS: &[(&str, AppProtocol)] = &[
    ("http", AppProtocol::Http),
    ("h2c", AppProtocol::H2c),
    ("http2", AppProtocol::H2c),
    ("grpc", AppProtocol::H2c),
];

pub(super) fn read_rule(cx: &mut Context, node: &Node) -> Result<IngressRule> {
    let mut rule = IngressRule::default();
    node.fields(|fields| {
        let host = fields.get("host", Node::text)?.ok_or_else(|| node.missing("host"))?;
        rule.host = host.trim().trim_end_matches('.').to_ascii_lowercase();
        fields.set("path", &mut rule.path, |it| {
            Ok(mesh_core::model::decode_path(it.text()?.trim().trim_end_matches('/')))
        })?;
        rule.port = fields.get("port", Node::port)?;
        rule.app_protocol = fields.get("app_protocol", |it| it.one_of(APP_PROTOCOLS))?;
        fields.set("tls", &mut rule.tls, |it| read_tls(cx, it))?;
        rule.basic_auth = fields.get("basic_auth", |it| read_users(cx, it))?;
        fields.set("allow", &mut rule.allow, |it| {
            let networks = one_or_more(it)?.iter();
            networks
                .map(|it| parse_network(it.text()?.trim()).map_err(|why| it.error(why)))
                .collect()
        })?;
        fields.set("headers", &mut rule.headers, Node::texts)?;
        fields.set("strip_prefix", &mut rule.strip_prefix, Node::boolean)?;
        rule.redirect = fields.get("redirect", |it| {
            Ok(it.text()?.trim().trim_end_matches('/').to_ascii_lowercase())
        })?;
        fields.set("sticky", &mut rule.sticky, Node::boolean)?;
        rule.max_body = fields.get("max_body", Node::bytes)?;
        fields.set("access_log", &mut rule.access_log, Node::boolean)
    })?;
    // An unset variable must not silently remove an access restriction.
    let is_blank =
        |key: &&str| node.map().is_ok_and(|it| it.get(*key).is_some_and(|(_, it)| it.is_null()));
    if let Some(key) = ["allow", "basic_auth"].into_iter().find(is_blank) {
        return Err(node.error(format!("`{key}` is empty; give it a value, or remove it")));
    }
    rule.check().map(|()| rule).map_err(|why| node.error(why))
}

fn read_tls(cx: &mut Context, node: &Node) -> Result<Tls> {
    if !matches!(node.value, Value::Map(_)) {
        return match (node.text().map(str::trim), node.boolean()) {
            (Ok("auto"), _) | (_, Ok(true)) => Ok(Tls::Auto),
            (_, Ok(false)) => Ok(Tls::Off),
            _ => Err(node.expected("auto, off, or a mapping with the secrets `cert` and `key`")),
        };
    }
    let (cert, key) = node.fields(|fields| {
        let cert = fields.get("cert", |it| read_secret(cx, it))?;
        Ok((cert, fields.get("key", |it| read_secret(cx, it))?))
    })?;
    let (cert, key) = cert.zip(key).ok_or_else(|| node.error("set both `cert` and `key`"))?;
    Ok(Tls::Own { cert, key })
}

fn read_users(cx: &mut Context, node: &Node) -> Result<SecretSource> {
    if let Value::Map(_) = node.value {
        let secret = node.fields(|fields| fields.get("secret", |it| read_secret(cx, it)))?;
        return secret.ok_or_else(|| node.missing("secret"));
    }
    let lines: Result<Vec<_>, _> = one_or_more(node)?.iter().map(Node::text).collect();
    Ok(SecretSource::Inline(lines?.join("\n")))
}

/// A top-level secret of the Compose file, or else one that the mesh stores.
fn read_secret(cx: &mut Context, reference: &Node) -> Result<SecretSource> {
    if cx.declaration("secrets", reference).is_err() {
        let name = reference.text()?;
        return match mesh_core::ids::check_name("secret", name) {
            Ok(()) => Ok(SecretSource::Stored(name.into())),
            Err(_) => Err(reference.error("expected the name of one of the top-level `secrets`")),
        };
    }
    let file = files::read_content(cx, ContentKind::Secret, reference)?;
    if let Some((_, name)) = file.stored {
        return Ok(SecretSource::Stored(name));
    }
    String::from_utf8(file.content.to_vec()).map(SecretSource::Inline).map_err(|_| {
        reference.error("this secret is not UTF-8 text; a certificate or a key must be in PEM")
    })
}

fn one_or_more(node: &Node) -> Result<&[Node]> {
    let items = node.list().unwrap_or(std::slice::from_ref(node));
    Some(items)
        .filter(|it| !it.is_empty())
        .ok_or_else(|| node.error("the list is empty; add an entry, or remove the key"))
}
