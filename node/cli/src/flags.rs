//! Parsers for the values of flags and arguments.

use std::{path::Path, time::Duration};

use mesh_core::time::{Timestamp, millis};

/// `30s`, `2m`, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let parsed = seconds.or_else(|| humantime::parse_duration(text).ok());
    let bounded = parsed.filter(|it| it.as_secs() < 1 << 32);
    bounded.ok_or_else(|| "expected a duration, such as 30s or 2m".into())
}

/// In seconds. `never` is 0.
pub fn lifetime(text: &str) -> Result<u32, String> {
    // A bare number would be seconds, where its writer may well have meant days.
    let parsed = humantime::parse_duration(text).ok().and_then(|it| it.as_secs().try_into().ok());
    let seconds = parsed.filter(|it| *it > 0).or((text == "never").then_some(0));
    seconds.ok_or_else(|| "expected a duration with its unit, such as 12h or 3d, or `never`".into())
}

/// A duration ago, or a timestamp.
pub fn instant(text: &str) -> Result<Timestamp, String> {
    let ago = |it| mesh_os::clock::wall().0.saturating_sub(millis(it));
    let at = || text.parse::<jiff::Timestamp>().map(|it| it.as_millisecond().max(0) as u64);
    duration(text).map(ago).or_else(|_| at()).map(Timestamp).map_err(|_| {
        "expected a duration such as 10m, or a time with its zone, such as 2030-01-31T12:00Z".into()
    })
}

pub fn failure_timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(500)..=Duration::from_secs(3600);
    let timeout = duration(text)?;
    if allowed.contains(&timeout) { Ok(timeout) } else { Err("expected 500ms to 1h".into()) }
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or_else(|| "expected KEY=VALUE".into())
}

/// A key, and its value or `None` to remove the label.
pub type Label = (String, Option<String>);

/// `KEY=VALUE` or `KEY-`.
pub fn label(text: &str) -> Result<Label, String> {
    let removal = |why| text.strip_suffix('-').map(|key| (key.into(), None)).ok_or(why);
    pair(text).map(|(key, value)| (key, Some(value))).or_else(removal)
}

/// Rejects a sign, because the user probably means a relative change.
pub fn whole_number(text: &str) -> Result<u32, String> {
    if text.starts_with(['+', '-']) {
        return Err("expected an absolute number, not a change such as +1".into());
    }
    text.parse().map_err(|_| "expected a whole number of 0 or more".into())
}

pub fn replicas(text: &str) -> Result<(String, u32), String> {
    let (service, count) = text.rsplit_once('=').ok_or("expected SERVICE=N")?;
    Ok((service.into(), whole_number(count).map_err(|why| format!("in SERVICE=N, {why}"))?))
}

pub fn host_and_port(text: &str) -> Result<String, String> {
    let is_valid = text
        .rsplit_once(':')
        .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_valid.then(|| text.into()).ok_or_else(|| "expected HOST:PORT, such as 10.0.0.1:7421".into())
}

pub fn json_object(text: &str) -> Result<serde_json::Map<String, serde_json::Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

/// Reads a key or passphrase, without the byte order mark and whitespace that editors add.
pub fn secret_text(path: &Path) -> anyhow::Result<String> {
    let (bytes, file) = (mesh_compose::read_bytes(path, 64 << 10)?, path.display());
    let Some(text) = String::from_utf8(bytes).ok().filter(|it| !it.contains('\0')) else {
        anyhow::bail!("{file} is not UTF-8 text; convert it to UTF-8, or encode it as base64")
    };
    let text = text.trim_start_matches('\u{feff}').trim();
    anyhow::ensure!(!text.is_empty(), "{file} is empty");
    Ok(text.lines().collect::<Vec<_>>().join("\n"))
}

/// A restic repository. A relative path is made absolute, as the nodes have no working directory.
pub fn repository(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text.starts_with("http://") || text.starts_with("https://") {
        return Err("expected restic's kind of storage first, as in s3:https://HOST/BUCKET".into());
    }
    let path = text.strip_prefix("local:").or(Some(text).filter(|it| !it.contains(':')));
    let Some(path) = path else { return Ok(text.into()) };
    let absolute = std::path::absolute(path).map(|it| it.to_string_lossy().into());
    absolute.map_err(|_| "expected a restic repository, such as s3:HOST/BUCKET".into())
}

/// `2`, or `db.2` as `ps` shows it.
pub fn slot(text: &str) -> Result<u32, String> {
    let number = text.rsplit('.').next().unwrap_or_default();
    number.parse().map_err(|_| "expected a slot's number, such as 2".into())
}
