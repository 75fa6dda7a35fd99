//! Whether the new revision lacks the scripts or styles that its own pages name.
//!
//! Such a request gets a 404 whichever revision it reaches, so comparing the two finds nothing, and
//! one from an old page or a scanner looks the same. What tells them apart is that a good release's
//! visitors also ask for files that it has.

use mesh_policy::v2::{Answers, Route};

use crate::{
    routes::{judged, served},
    settings::Settings,
};

const KINDS: [(&str, &str); 2] = [("*.js", "script"), ("*.css", "style")];
/// So many requests must have found no file, and so many must have been expected to find one.
const REQUESTS: u64 = 20;

/// The reason for a rollback.
pub fn lost(routes: &[Route], settings: &Settings) -> Option<String> {
    let (assets, pages): (Vec<_>, Vec<_>) =
        judged(routes, settings).partition(|it| it.route.contains("*."));
    let sum =
        |routes: &[&Route], of: fn(&Route) -> u64| routes.iter().map(|it| of(it)).sum::<u64>();
    let (new_pages, old_pages) =
        (sum(&pages, |it| served(&it.new)), sum(&pages, |it| served(earlier(it))));
    KINDS.into_iter().find_map(|(ending, kind)| {
        let files = Vec::from_iter(assets.iter().copied().filter(|it| it.route.ends_with(ending)));
        // What the stable revision borrows, the new one has.
        let found = sum(&files, |it| served(&it.new) + it.stable.count("borrowed"));
        let expected = sum(&files, |it| served(earlier(it))) * new_pages / old_pages.max(1);
        let missing = |it: &Route| it.new.count("4xx") + it.stable.count("4xx");
        let worst = files.into_iter().max_by_key(|it| missing(it))?;
        (found == 0 && expected >= REQUESTS && missing(worst) >= REQUESTS).then(|| {
            format!(
                "The new revision has served {new_pages} requests, but no {kind}, and {} requests \
                 to `{}` found no file. Its pages may name a file that it lacks. If that is on \
                 purpose, add the route to the setting `ignore_routes`",
                missing(worst),
                worst.route
            )
        })
    })
}

fn earlier(route: &Route) -> &Answers {
    route.baseline.as_ref().unwrap_or(&route.stable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(counts: &[(&str, u64)]) -> Answers {
        let outcomes = counts.iter().map(|(it, count)| (it.to_string(), *count)).collect();
        Answers { requests: counts.iter().map(|it| it.1).sum(), outcomes, ..Answers::default() }
    }

    #[test]
    fn only_a_revision_whose_visitors_find_none_of_its_scripts_has_lost_them() {
        let has_lost = |new: &[_], stable: &[_]| {
            let route = |name: &str, new, stable| Route {
                route: name.into(),
                new: answers(new),
                stable: answers(stable),
                ..Route::default()
            };
            let page = route("GET /", &[("ok", 30)], &[("ok", 300)]);
            lost(&[page, route("GET /static/*.js", new, stable)], &Settings::default()).is_some()
        };
        assert!(has_lost(&[("borrowed", 27), ("4xx", 3)], &[("ok", 270), ("4xx", 27)]));
        // A new hash and a scanner; and a scanner on a site whose scripts are mostly cached.
        assert!(!has_lost(&[("borrowed", 27)], &[("ok", 270), ("borrowed", 1), ("4xx", 90)]));
        assert!(!has_lost(&[("4xx", 30)], &[("ok", 10), ("4xx", 300)]));
        assert!(!has_lost(&[("borrowed", 30)], &[("ok", 300)]));
    }
}
