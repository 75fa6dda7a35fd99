//! `x-mesh.ingress`.

use std::{sync::Arc, time::Duration};

use mesh_core::model::{
    AppProtocol, ContentKind, ForwardAuth, IngressRule, RateLimit, SecretSource, Tls, normal_host,
    parse_network,
};

use super::{context::Context, files};
use crate::{
    error::Result,
    fields::unknown,
    source,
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
        rule.host = normal_host(host);
        fields.set("path", &mut rule.path, |it| {
            Ok(mesh_core::model::decode_path(it.text()?.trim().trim_end_matches('/')))
        })?;
        rule.port = fields.get("port", Node::port)?;
        rule.app_protocol = fields.get("app_protocol", |it| it.one_of(APP_PROTOCOLS))?;
        fields.set("tls", &mut rule.tls, |it| read_tls(cx, it))?;
        if rule.tls == Tls::Auto && rule.host.starts_with("*.") {
            // No other challenge can prove a wildcard.
            rule.tls = Tls::Dns(());
        }
        *rule.forward_auth = fields.get("forward_auth", |it| read_forward_auth(cx, it))?;
        *rule.rate_limit = fields.get("rate_limit", read_rate_limit)?;
        fields.set("compress", &mut *rule.compress, Node::boolean)?;
        *rule.error_page = fields.get("error_page", |it| read_page(cx, it))?;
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
    if let Some(key) = ["allow", "basic_auth", "forward_auth"].into_iter().find(is_blank) {
        return Err(node.error(format!("`{key}` is empty; give it a value, or remove it")));
    }
    rule.check().map(|()| rule).map_err(|why| node.error(why))
}

fn read_tls(cx: &mut Context, node: &Node) -> Result<Tls> {
    if !matches!(node.value, Value::Map(_)) {
        return match (node.text().map(str::trim), node.boolean()) {
            (Ok("auto"), _) | (_, Ok(true)) => Ok(Tls::Auto),
            (Ok("dns"), _) => Ok(Tls::Dns(())),
            (_, Ok(false)) => Ok(Tls::Off),
            _ => {
                Err(node.expected("auto, dns, off, or a mapping with the secrets `cert` and `key`"))
            }
        };
    }
    let (cert, key) = node.fields(|fields| {
        let cert = fields.get("cert", |it| read_secret(cx, it))?;
        Ok((cert, fields.get("key", |it| read_secret(cx, it))?))
    })?;
    let (cert, key) = cert.zip(key).ok_or_else(|| node.error("set both `cert` and `key`"))?;
    Ok(Tls::Own { cert, key })
}

fn read_forward_auth(cx: &Context, node: &Node) -> Result<ForwardAuth> {
    let service = |it: &Node| match it.text()? {
        name if name.contains('/') || cx.services.contains(name) => cx.service_name(it),
        name => Err(it.error(format!(
            "{} (for one that is not in these files, write PROJECT/SERVICE)",
            unknown("service", name, cx.services.iter().copied())
        ))),
    };
    let header = |it: &Node| Ok(it.text()?.trim().to_ascii_lowercase());
    let login = node.fields(|fields| {
        let (service, port) = (fields.get("service", service)?, fields.get("port", Node::port)?);
        let path = fields.get("path", |it| Ok(it.text()?.trim().to_owned()))?;
        let headers = fields.get("headers", |it| one_or_more(it)?.iter().map(header).collect())?;
        Ok((service, port, path, headers.unwrap_or_default()))
    })?;
    // There is no default path, since a service's front page would let everybody in.
    let login = match login {
        (None, ..) => return Err(node.missing("service")),
        (_, _, None, _) => return Err(node.missing("path")),
        (Some(service), port, Some(path), headers) => ForwardAuth { service, port, path, headers },
    };
    login.check().map(|()| login).map_err(|why| node.error(why))
}

fn read_rate_limit(node: &Node) -> Result<RateLimit> {
    let count = |it: &Node| {
        it.count().ok().filter(|it| *it > 0).ok_or_else(|| it.expected("a whole number, 1 or more"))
    };
    let (requests, per, burst) = node.fields(|fields| {
        let requests = fields.get("requests", count)?;
        Ok((requests, fields.get("per", Node::duration)?, fields.get("burst", count)?))
    })?;
    let (requests, per) =
        (requests.ok_or_else(|| node.missing("requests"))?, per.unwrap_or(Duration::from_secs(1)));
    let limit = RateLimit { requests, per, burst: burst.unwrap_or(requests) };
    limit.check().map(|()| limit).map_err(|why| node.error(why))
}

fn read_page(cx: &Context, node: &Node) -> Result<Arc<str>> {
    let path = node.path(cx.variables)?;
    let page = source::read_text(&path).map_err(|error| error.or_at(&node.at))?;
    if page.trim().is_empty() {
        return Err(node.error(format!("{} is empty; give a file of HTML", path.display())));
    }
    Ok(page.into())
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
