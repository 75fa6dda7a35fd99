//! The dashboard's files, as they are in `node/dashboard`.

macro_rules! files {
    ($($path:literal)+) => {
        &[$(($path, include_str!(concat!("../../../../dashboard/", $path)))),+]
    };
}

const FILES: &[(&str, &str)] = files! {
    "index.html" "style.css" "icon.svg" "main.js" "api.js"
    "live.js" "actions.js" "format.js" "parts.js" "chart.js"
    "usage.js" "logs.js" "bindings.js" "decisions.js" "dialog.js" "service.js" "pages/overview.js"
    "pages/service.js" "pages/rollout.js" "pages/decision.js" "pages/nodes.js" "pages/volumes.js"
    "changes.js" "evidence.js" "outline.js" "rollouts.js" "share.js" "steering.js"
    "address.js" "failures.js" "runs.js" "volumes.js" "health.js" "listing.js"
    "axis.js" "charts.js" "history.js" "marks.js"
    "vendor/lit-html.js"
};

/// Returns the file's media type and content.
pub fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let (path, text) =
        FILES.iter().find(|(it, _)| *it == if path.is_empty() { "index.html" } else { path })?;
    let media_type = match path.rsplit('.').next()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some((media_type, text))
}
