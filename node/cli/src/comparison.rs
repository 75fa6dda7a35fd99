//! The table of the routes on which a new revision differs from the stable one.

use mesh_core::{
    status::{Comparison, Figures, RouteComparison},
    text,
};

use crate::output::{self, Column, or_dash};

/// Each route has a line for the old revision, and one for the new.
pub fn lines(comparison: &Comparison) -> Vec<String> {
    let Comparison { revision, stable_revision, routes, .. } = comparison;
    let rows = |it: &RouteComparison| {
        let route = format!("{}{}", it.route, if it.replayed { " (replayed)" } else { "" });
        let earlier = if it.stable_is_earlier { ", earlier" } else { "" };
        [
            (route, format!("{} (old{earlier})", or_dash(*stable_revision)), it.stable.clone()),
            (String::new(), format!("{revision} (new)"), it.new.clone()),
        ]
    };
    let columns: [Column<(String, String, Figures)>; _] = [
        ("ROUTE", |it| it.0.clone()),
        ("REVISION", |it| it.1.clone()),
        ("REQUESTS", |it| it.2.requests.to_string()),
        ("ANSWERS", |it| text::list(it.2.outcomes.iter().map(|(word, n)| format!("{word}: {n}")))),
        ("MEDIAN", |it| or_dash(it.2.median_ms.map(|ms| format!("{ms} ms")))),
        ("P90", |it| or_dash(it.2.p90_ms.map(|ms| format!("{ms} ms")))),
        ("SIZE", |it| or_dash(it.2.mean_bytes.map(text::bytes))),
    ];
    match Vec::from_iter(routes.iter().flat_map(rows)) {
        rows if rows.is_empty() => Vec::new(),
        rows => output::lines_of(&rows, columns),
    }
}
