//! A Traefik router's `rule`, as the hosts and paths that it covers.

use super::rule::Path;
use crate::{
    model::{check_host, check_path, decode_path},
    text,
};

const MAX_ALTERNATIVES: usize = 256;
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    /// Empty for any.
    pub host: String,
    pub path: Path,
}

/// An unsupported part counts as matching everything, so that the result covers at least what the
/// rule does. The second value then describes that part.
pub fn read(rule: &str) -> (Vec<Match>, Option<String>) {
    let mut parser = Parser { rest: rule, problem: None };
    let Some(matches) = parser.alternatives(0).filter(|_| parser.rest.trim().is_empty()) else {
        let why = format!("the rule cannot be parsed: {}", text::clip(rule, 200));
        return (Match::all(), Some(why));
    };
    (matches, parser.problem)
}

impl Match {
    fn all() -> Vec<Self> {
        vec![Self { host: String::new(), path: Path::Prefix("/".into()) }]
    }

    fn and(&self, other: &Self) -> Option<Self> {
        let host = match (&*self.host, &*other.host) {
            ("", host) | (host, "") => host,
            (own, other) => Some(own).filter(|_| own == other)?,
        };
        let covers = |outer: &Path, inner: &Path| {
            outer == inner || matches!(outer, Path::Prefix(_)) && outer.matches(inner.text())
        };
        let pairs = [(&self.path, &other.path), (&other.path, &self.path)];
        let (_, path) = pairs.into_iter().find(|(outer, inner)| covers(outer, inner))?;
        Some(Self { host: host.into(), path: path.clone() })
    }
}

struct Parser<'a> {
    rest: &'a str,
    problem: Option<String>,
}

impl<'a> Parser<'a> {
    fn consume(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn alternatives(&mut self, depth: usize) -> Option<Vec<Match>> {
        let mut matches = self.conjunction(depth)?;
        while matches.len() <= MAX_ALTERNATIVES && self.consume("||") {
            matches.extend(self.conjunction(depth)?);
        }
        Some(matches).filter(|it| it.len() <= MAX_ALTERNATIVES)
    }

    fn conjunction(&mut self, depth: usize) -> Option<Vec<Match>> {
        let mut matches = self.term(depth)?;
        while matches.len() <= MAX_ALTERNATIVES && self.consume("&&") {
            let others = self.term(depth)?;
            let both = |own: &Match| others.iter().filter_map(|it| own.and(it)).collect::<Vec<_>>();
            matches = matches.iter().flat_map(both).collect();
        }
        Some(matches)
    }

    fn term(&mut self, depth: usize) -> Option<Vec<Match>> {
        if depth == MAX_DEPTH {
            return None;
        }
        if self.consume("!") {
            self.term(depth + 1)?;
            return Some(self.unsupported("`!` is not supported in a rule".into()));
        }
        if self.consume("(") {
            return self.alternatives(depth + 1).filter(|_| self.consume(")"));
        }
        let (name, rest) = self.rest.trim_start().split_once('(')?;
        self.rest = rest;
        let mut arguments = vec![self.string()?];
        while arguments.len() <= MAX_ALTERNATIVES && self.consume(",") {
            arguments.push(self.string()?);
        }
        self.consume(")").then_some(())?;
        let matches = arguments.into_iter().map(|it| matcher(name.trim(), it));
        Some(matches.collect::<Result<_, _>>().unwrap_or_else(|why| self.unsupported(why)))
    }

    fn string(&mut self) -> Option<&'a str> {
        let quote = ["`", "\""].into_iter().find(|quote| self.consume(quote))?;
        let (text, rest) = self.rest.split_once(quote)?;
        self.rest = rest;
        Some(text)
    }

    fn unsupported(&mut self, why: String) -> Vec<Match> {
        self.problem.get_or_insert(why);
        Match::all()
    }
}

fn matcher(name: &str, argument: &str) -> Result<Match, String> {
    let path = |kind: fn(String) -> Path| {
        let path = decode_path(argument);
        check_path(&path).map(|()| Match { host: String::new(), path: kind(path) })
    };
    match name.to_ascii_lowercase().as_str() {
        "host" if !argument.contains('*') => {
            let host = argument.trim_end_matches('.').to_ascii_lowercase();
            check_host(&host).map(|()| Match { host, path: Path::Prefix("/".into()) })
        }
        "host" => Err("a wildcard in `Host` is not supported".into()),
        "pathprefix" => path(Path::Prefix),
        "path" => path(Path::Exact),
        _ => Err(format!("`{}` is not supported in a rule", text::clip(name, 60))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covered(rule: &str) -> (String, bool) {
        let (matches, problem) = read(rule);
        let each = matches.iter().map(|it| format!("{}{}", it.host, it.path.text()));
        (each.collect::<Vec<_>>().join(" "), problem.is_none())
    }

    #[test]
    fn and_binds_tighter_than_or_and_what_is_unknown_only_widens() {
        for (rule, expected, is_understood) in [
            ("Host(`A.example`)", "a.example/", true),
            ("Host(`a`) || Host(\"b\") && PathPrefix(`/x`)", "a/ b/x", true),
            (" ( Host(`a`,`b`) )&&(PathPrefix(`/x`) || Path(`/y`))", "a/x a/y b/x b/y", true),
            ("PathPrefix(`/x`) && PathPrefix(`/x/y`) && Host(`a`)", "a/x/y", true),
            ("Host(`a`) && Host(`b`)", "", true),
            ("Host(`a`) && !PathPrefix(`/x`)", "a/", false),
            ("Host(`a`) && PathPrefix(`/x`) && ClientIP(`10.0.0.0/8`)", "a/x", false),
            ("Host(`a`) && PathPrefix(`/{id:[0-9]+}`)", "a/", false),
            ("Host(`a`", "/", false),
            (&"(".repeat(100_000), "/", false),
        ] {
            assert_eq!(covered(rule), (expected.into(), is_understood), "{rule:.60}");
        }
    }
}
