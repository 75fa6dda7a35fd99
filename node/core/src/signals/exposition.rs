//! One metric of a page in Prometheus's text format.
//!
//! No crate under a permissive licence reads all of the format: `prometheus-parse` splits label values
//! at `}` and `,`, while `nom-openmetrics` and `prom_text_format_parser` refuse the comma that Java's
//! client writes after the last label.

use std::collections::BTreeMap;

use crate::text;

#[derive(Debug, PartialEq)]
pub struct MetricSum {
    pub value: f64,
    pub is_counter: bool,
}

/// Adds up the series that have `name` and all of `labels`. It fails if any line of that name cannot
/// be read, as a part must not pass for the whole.
pub fn sum_metric(
    page: &str,
    name: &str,
    labels: &BTreeMap<String, String>,
) -> Result<MetricSum, String> {
    let (mut sum, mut is_counter) = (None, name.ends_with("_total"));
    for line in page.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some(comment) = line.strip_prefix('#') {
            match comment.split_whitespace().take(3).collect::<Vec<_>>()[..] {
                ["TYPE", own, "counter"] if own == name => is_counter = true,
                ["TYPE", own, kind @ ("summary" | "histogram")] if own == name => {
                    return Err(format!("`{name}` is a {kind}, and not a gauge or a counter"));
                }
                _ => {}
            }
        } else if is_of(line, name) {
            let (own, value) = series(line).ok_or_else(|| {
                format!("its metrics have a line that cannot be read: {:?}", text::clip(line, 120))
            })?;
            // An empty label is the same as none.
            if labels.iter().all(|(key, it)| own.get(key).map_or("", String::as_str) == it) {
                *sum.get_or_insert(0.0) += value;
            }
        }
    }
    match sum {
        None => Err(format!("its metrics have no such gauge or counter as `{name}`")),
        Some(value) if !f64::is_finite(value) => Err(format!("its metric `{name}` is {value}")),
        Some(value) => Ok(MetricSum { value, is_counter }),
    }
}

fn is_name_part(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_' || letter == ':'
}

/// The name stands first, or in quotes at the head of the labels.
fn is_of(line: &str, name: &str) -> bool {
    match line.strip_prefix('{') {
        Some(rest) => quoted(rest).is_some_and(|(own, _)| own == name),
        None => line.strip_prefix(name).is_some_and(|rest| !rest.starts_with(is_name_part)),
    }
}

/// The labels and the value of `NAME{LABEL="TEXT",...} VALUE [TIME] [# EXEMPLAR]`.
fn series(line: &str) -> Option<(BTreeMap<String, String>, f64)> {
    let (mut labels, mut rest) = (BTreeMap::new(), line.trim_start_matches(is_name_part));
    if let Some(inside) = after(rest, '{') {
        rest = if line.starts_with('{') { past_comma(quoted(inside)?.1)? } else { inside };
        while after(rest, '}').is_none() {
            let (key, more) = quoted(rest).or_else(|| bare(rest))?;
            let (value, more) = quoted(after(more, '=')?)?;
            labels.insert(key, value).is_none().then_some(())?;
            rest = past_comma(more)?;
        }
        rest = after(rest, '}')?;
    } else if !rest.starts_with([' ', '\t']) {
        return None;
    }
    let words = rest.split_whitespace().take_while(|it| *it != "#");
    match words.map(|it| it.parse().ok()).collect::<Option<Vec<f64>>>()?[..] {
        [value] | [value, _] => Some((labels, value)),
        _ => None,
    }
}

fn after(text: &str, mark: char) -> Option<&str> {
    text.trim_start().strip_prefix(mark)
}

/// The last label needs none.
fn past_comma(text: &str) -> Option<&str> {
    after(text, ',').or_else(|| after(text, '}').map(|_| text))
}

fn bare(text: &str) -> Option<(String, &str)> {
    let text = text.trim_start();
    let (name, rest) = text.split_at(text.find(|it| !is_name_part(it))?);
    (!name.is_empty()).then(|| (name.into(), rest))
}

/// The text without its escapes, and what follows it.
fn quoted(text: &str) -> Option<(String, &str)> {
    let (mut letters, mut value) = (after(text, '"')?.chars(), String::new());
    loop {
        match letters.next()? {
            '"' => return Some((value, letters.as_str())),
            '\\' => match letters.next()? {
                'n' => value.push('\n'),
                escaped @ ('"' | '\\') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            letter => value.push(letter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(page: &str, name: &str, labels: &[(&str, &str)]) -> Result<f64, String> {
        let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        sum_metric(page, name, &labels).map(|it| it.value)
    }

    #[test]
    fn every_series_counts_whatever_its_labels_hold() {
        let page = r#"
            # HELP active{ of "no" concern
            active{uri="/health"} 1
            active{uri="/users/{id}",} 40
            active { uri = "a,b=\"c\"} 7 \\" , note="x\ny" } 2e2 1700000000000
            {"active","http.route"="/#"} 1000 # {trace="a"} 1
            active{} +10000
            active_old{broken 5
            job:active:sum 3"#;
        assert_eq!(sum(page, "active", &[]), Ok(11_241.0));
        assert_eq!(sum(page, "active", &[("uri", "/users/{id}")]), Ok(40.0));
        assert_eq!(sum(page, "active", &[("uri", r#"a,b="c"} 7 \"#), ("note", "x\ny")]), Ok(200.0));
        assert_eq!(sum(page, "active", &[("http.route", "/#")]), Ok(1000.0));
        assert_eq!(sum(page, "job:active:sum", &[]), Ok(3.0));
        assert!(sum(page, "job", &[]).is_err());
    }

    #[test]
    fn a_line_that_cannot_be_read_gives_no_sum() {
        let lines = r#"n{a="b} 1|n{a=b} 1|n{a="b" c="d"} 1|n{a="b",a="c"} 1|n{a="b"}|n|n-1|n 1,5|n 1 2 3|n NaN|# TYPE n summary"#;
        for line in lines.split('|') {
            assert!(sum(&format!("n 1\n{line}\n"), "n", &[]).is_err(), "{line}");
        }
    }
}
