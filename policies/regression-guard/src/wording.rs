//! The parts of the reasons that users read.

use mesh_policy::v2::{Route, Traffic, judge::Question};

use crate::routes::{self, Findings};

pub fn compare(question: &Question, new: &Traffic, stable: Option<&Traffic>) -> String {
    let stable = match stable {
        Some(stable) => describe(question.stable_revision.unwrap_or(0), stable),
        None => "No stable revision has traffic to compare with".into(),
    };
    format!("{}. {stable}", describe(question.revision, new))
}

/// "Revision 2: 4 of 12 requests failed (33%), median 0.5 ms".
pub fn describe(revision: u32, traffic: &Traffic) -> String {
    let Traffic { errors, requests, .. } = *traffic;
    let rate = match 100.0 * errors as f64 / requests as f64 {
        _ if requests == 0 => return format!("Revision {revision}: no requests yet"),
        0.0 => String::new(),
        ..1.0 => " (under 1%)".into(),
        percent => format!(" ({percent:.0}%)"),
    };
    let median = traffic.quantile(0.5).map(|ms| format!(", median {ms} ms")).unwrap_or_default();
    format!("Revision {revision}: {errors} of {requests} requests failed{rate}{median}")
}

/// The worst route, and how to allow for it.
pub fn suspects(findings: &Findings) -> String {
    let Some((worst, others)) = findings.suspects.split_first() else {
        return "No single route stands out".into();
    };
    let also = match Vec::from_iter(others.iter().map(|it| &*it.route)) {
        others if others.is_empty() => String::new(),
        others => format!(". Also worse: {}", some_of(&others, 120)),
    };
    let worst = routes::describe(worst);
    format!(
        "{worst}{also}. If a route has changed on purpose, add it to the setting `ignore_routes`"
    )
}

pub fn slowness(Route { route, new, stable, .. }: &Route) -> String {
    let [new, stable] = [new, stable].map(|it| it.median_ms.unwrap_or_default());
    format!(
        "The median of `{route}` is {new} ms, against {stable} ms on the stable revision. If \
         that is expected, add it to the setting `ignore_routes`"
    )
}

/// As many routes as fit in about `bytes`.
pub fn some_of(routes: &[&str], bytes: usize) -> String {
    let (mut listed, mut used) = (Vec::new(), 0);
    for route in routes {
        used += route.len() + 4;
        if used > bytes && !listed.is_empty() {
            let rest = count(routes.len() - listed.len(), "more route");
            return format!("{} and {rest}", listed.join(", "));
        }
        listed.push(format!("`{route}`"));
    }
    listed.join(", ")
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn time_left(seconds: f64) -> String {
    match seconds {
        ..90.0 => format!("about {} s left", (seconds / 5.0).ceil() * 5.0),
        ..5400.0 => format!("about {:.0} min left", seconds / 60.0),
        _ => format!("about {:.0} h left", seconds / 3600.0),
    }
}
