//! Which files a `.dockerignore` keeps out of a build.
//!
//! The `ignore` crate has Git's rules, and Docker's differ: a pattern always starts at the top, and
//! an exception reaches into a directory that is excluded.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use globset::{GlobBuilder, GlobMatcher};

pub struct Ignore(Vec<Rule>);

struct Rule {
    is_exception: bool,
    glob: GlobMatcher,
    /// The part before any wildcard.
    fixed: PathBuf,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self> {
        let lines = text
            .lines()
            .zip(1..)
            .filter(|(line, _)| !line.starts_with('#') && !line.trim().is_empty());
        let rules = lines.map(|(line, number)| {
            Rule::parse(line.trim()).with_context(|| format!("line {number} of .dockerignore"))
        });
        rules.collect::<Result<_>>().map(Self)
    }

    /// The last rule that matches the path, or a directory above it, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let matches = |rule: &&Rule| {
            path.ancestors().any(|it| !it.as_os_str().is_empty() && rule.glob.is_match(it))
        };
        self.0.iter().rev().find(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// If not, an excluded directory is skipped, because it may be huge or unreadable.
    pub fn may_include_within(&self, directory: &Path) -> bool {
        let reaches = |rule: &Rule| {
            let is_deeper = rule.glob.glob().glob().contains("**")
                || rule.glob.glob().glob().split('/').count() > directory.iter().count();
            is_deeper && (rule.fixed.starts_with(directory) || directory.starts_with(&rule.fixed))
        };
        self.0.iter().any(|rule| rule.is_exception && reaches(rule))
    }
}

impl Rule {
    fn parse(line: &str) -> Result<Self> {
        let (is_exception, pattern) =
            line.strip_prefix('!').map_or((false, line), |it| (true, it.trim()));
        let mut parts = Vec::new();
        for part in pattern.split('/').filter(|it| !["", "."].contains(it)) {
            match part.strip_prefix("**").filter(|rest| !rest.is_empty()) {
                _ if part == ".." && parts.pop().is_some() => {}
                // In Docker, `**.log` matches at any depth.
                Some(rest) => parts.extend(["**".into(), format!("*{rest}")]),
                None => parts.push(part.to_owned()),
            }
        }
        let fixed = parts.iter().take_while(|it| !it.contains(['*', '?', '[', '\\'])).collect();
        // Docker has no alternatives in braces.
        let pattern = parts.join("/").replace('{', "[{]").replace('}', "[}]");
        let glob =
            GlobBuilder::new(&pattern).literal_separator(true).backslash_escape(true).build()?;
        Ok(Self { is_exception, glob: glob.compile_matcher(), fixed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_are_dockers() {
        for (rules, excluded, included) in [
            ("*.log", "a.log a.log/inner", "d/a.log"),
            ("**/*.log\n**.tmp", "a.log d/e/a.log d/a.tmp", "a.logs"),
            ("/d/\n./e/../f", "d d/a f", "x/d e"),
            ("d\n! d/keep", "d/a", "d/keep d/keep/a"),
            ("!a\n*", "a b/c", ""),
            ("# a\n  b \r\n{c,d}\nt?[0-9]", "b {c,d} tx1", "a #a c t/1"),
        ] {
            let ignore = Ignore::parse(rules).unwrap();
            excluded
                .split_whitespace()
                .for_each(|it| assert!(ignore.excludes(it.as_ref()), "{rules}: {it}"));
            included
                .split_whitespace()
                .for_each(|it| assert!(!ignore.excludes(it.as_ref()), "{rules}: {it}"));
        }
        assert!(format!("{:#}", Ignore::parse("a\n[").err().unwrap()).starts_with("line 2 of"));
    }

    #[test]
    fn an_excluded_directory_is_entered_only_for_an_exception() {
        let ignore = Ignore::parse("*\n!src/*/keep\n!*.md").unwrap();
        let entered =
            ["src", "src/a", "src/a/b", "data"].map(|it| ignore.may_include_within(it.as_ref()));
        assert_eq!(entered, [true, true, false, false]);
    }
}
