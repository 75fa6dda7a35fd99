//! One metric of a page in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus_scraper::{TextFormat, borrowed::MetricValue, owned::MetricType, text_parse_family};

use crate::text;

#[derive(Debug, PartialEq)]
pub struct MetricSum {
    pub value: f64,
    pub is_counter: bool,
}

/// Adds up the series that have `name` and all of `labels`. It fails if any line of that name
/// cannot be read, as a part must not pass for the whole.
pub fn sum_metric(
    page: &str,
    name: &str,
    labels: &BTreeMap<String, String>,
) -> Result<MetricSum, String> {
    let (mut sum, mut is_counter) = (None, name.ends_with("_total"));
    let is_name_part = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == ':';
    // Line by line, so that a fault in another metric is no obstacle.
    let lines = page.trim_start_matches('\u{feff}').lines().map(str::trim);
    for line in lines.filter(|it| it.contains(name)) {
        let first_word = line.split(|it| !is_name_part(it)).find(|it| !it.is_empty());
        let line_with_end = format!("{line}\n");
        let family = match text_parse_family(&line_with_end, TextFormat::Guess) {
            Ok(family) if family.name == name => family,
            Err(_) if first_word == Some(name) => {
                let line = text::clip(line, 120);
                return Err(format!("cannot parse this line of the metrics: {line:?}"));
            }
            _ => continue,
        };
        match family.r#type {
            MetricType::Counter => is_counter = true,
            MetricType::Summary | MetricType::Histogram => {
                return Err(format!(
                    "`{name}` is a summary or a histogram, and not a gauge or a counter"
                ));
            }
            _ => {}
        }
        for series in family.metric {
            // An empty label is the same as none.
            let own = |key: &String| {
                series.label.iter().find(|it| it.name == *key).map_or("", |it| &it.value)
            };
            if let MetricValue::Untyped(value) = series.value
                && labels.iter().all(|(key, it)| own(key) == it)
            {
                *sum.get_or_insert(0.0) += value.as_f64();
            }
        }
    }
    match sum {
        None => Err(format!("the metrics have no gauge or counter named `{name}`")),
        Some(value) if !f64::is_finite(value) => Err(format!("the metric `{name}` is {value}")),
        Some(value) => Ok(MetricSum { value, is_counter }),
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
            active{ uri = "a,b=\"c\"} 7 \\" , note="x\ny" } 2e2 1700000000000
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
        let lines = r#"n{a="b} 1|n{a=b} 1|n{a="b"}|n|n-1|n 1,5|n 1 2 3|n NaN|# TYPE n summary"#;
        for line in lines.split('|') {
            assert!(sum(&format!("n 1\n{line}\n"), "n", &[]).is_err(), "{line}");
        }
    }
}
