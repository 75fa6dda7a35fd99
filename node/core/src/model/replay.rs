//! `x-mesh.replay_requests`.

use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_PATHS: usize = 64;
pub const MAX_REPLAYED_PATH_BYTES: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplaySettings {
    /// Requested besides the sample.
    pub paths: Vec<String>,
    /// Nothing at or under these is replayed. A segment `*` matches any.
    pub exclude: Vec<String>,
}

impl ReplaySettings {
    pub fn check(&self) -> Result<(), String> {
        if self.paths.len().max(self.exclude.len()) > MAX_PATHS {
            return Err(format!("`paths` and `exclude` can each have at most {MAX_PATHS} paths"));
        }
        self.paths.iter().chain(&self.exclude).try_for_each(|it| check_replayed_path(it))?;
        // A router's spelling, such as `:id`, would match nothing, and so leave nothing out.
        let is_pattern = |it: &String| it.starts_with([':', '{', '<', '[']) || it.contains('*');
        let find = |paths: &[String], allowed: &str| {
            let has_pattern =
                |path: &&String| segments(path).iter().any(|it| it != allowed && is_pattern(it));
            paths.iter().find(has_pattern).cloned()
        };
        if let Some(path) = find(&self.exclude, "*") {
            return Err(format!(
                "`{path}` has a pattern that `exclude` lacks; write `*` for one whole segment, as \
                 in /users/*/logout, and /beta for all that is under /beta"
            ));
        }
        if let Some(path) = find(&self.paths, "") {
            return Err(format!(
                "`{path}` is a pattern; `paths` needs real ones, such as /users/42"
            ));
        }
        match self.paths.iter().find(|it| self.excludes(it)) {
            Some(path) => Err(format!("`{path}` is in `paths`, but `exclude` leaves it out")),
            None => Ok(()),
        }
    }

    /// Servers differ in the spellings that they take for one path, so this matches all of them:
    /// `/logout` also leaves out `//Logout/`, `/%6cogout` and `/logout.php`.
    pub fn excludes(&self, path: &str) -> bool {
        let path = segments(path);
        let matches = |(pattern, segment): (&String, &String)| {
            let rest = segment.strip_prefix(&**pattern);
            pattern == "*" || rest.is_some_and(|it| it.is_empty() || it.starts_with(['.', ';']))
        };
        let covers = |it: Vec<_>| it.len() <= path.len() && it.iter().zip(&path).all(matches);
        path.iter().any(|it| it == "." || it.starts_with(".."))
            || self.exclude.iter().map(|it| segments(it)).any(covers)
    }
}

pub fn check_replayed_path(path: &str) -> Result<(), String> {
    let is_allowed = |it: char| !it.is_control() && !"?# ".contains(it);
    match path.starts_with('/')
        && path.len() <= MAX_REPLAYED_PATH_BYTES
        && path.chars().all(is_allowed)
    {
        true => Ok(()),
        false => Err(format!(
            "expected a path such as /pricing, with no host, query or space, and at most \
             {MAX_REPLAYED_PATH_BYTES} bytes"
        )),
    }
}

fn segments(path: &str) -> Vec<String> {
    let decoded = percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    decoded.split(['/', '\\']).filter(|it| !it.is_empty()).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excluded_path_is_left_out_in_every_spelling() {
        let exclude = ["/logout", "/users/*/delete", "/menü/"].map(String::from).into();
        let settings = ReplaySettings { exclude, paths: Vec::new() };
        let spellings = "/logout //Logout/ /%6cogout /logout.php /logout;a=1 /logout/all \
                         /a/../logout /./logout /users/7/delete /men%C3%BC";
        spellings.split(' ').for_each(|it| assert!(settings.excludes(it), "{it}"));
        let others = "/ /logouts /a/logout /users/7 /.well-known/x";
        others.split(' ').for_each(|it| assert!(!settings.excludes(it), "{it}"));
    }

    #[test]
    fn a_pattern_that_would_match_nothing_is_refused() {
        for path in ["/users/:id", "/users/{id}", "/users/<int:id>", "/users/[id]", "/beta/**"] {
            let settings = ReplaySettings { exclude: vec![path.into()], paths: Vec::new() };
            assert!(settings.check().is_err(), "{path}");
        }
        let paths = vec!["/users/*".to_owned()];
        assert!(ReplaySettings { exclude: paths.clone(), paths: Vec::new() }.check().is_ok());
        assert!(ReplaySettings { paths, exclude: Vec::new() }.check().is_err());
    }
}
