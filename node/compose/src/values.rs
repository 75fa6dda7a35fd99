//! Reading one value as the type that its key calls for.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use mesh_core::text::clip;

use crate::{
    Error, Fields, Variables,
    error::Result,
    source,
    yaml::{Map, Node, Value},
};

impl Node {
    pub fn error(&self, message: impl ToString) -> Error {
        self.at.error(message)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.error(format!("`{key}` is missing"))
    }

    pub fn expected(&self, what: &str) -> Error {
        let found = match &self.value {
            Value::Null => "nothing".into(),
            Value::Scalar { text, .. } => format!("`{}`", clip(text, 60)),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        self.error(format!("expected {what}, found {found}"))
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    pub fn owned(&self) -> Result<String> {
        self.text().map(String::from)
    }

    pub fn list(&self) -> Result<&[Self]> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.expected("a list")),
        }
    }

    pub fn each<T>(&self, read: impl FnMut(&Self) -> Result<T>) -> Result<Vec<T>> {
        self.list()?.iter().map(read).collect()
    }

    pub fn map(&self) -> Result<&Map> {
        match &self.value {
            Value::Map(map) => Ok(map),
            _ => Err(self.expected("a mapping")),
        }
    }

    /// Reads a mapping with `read`, and refuses any key that it did not ask for.
    pub fn fields<'a, T>(&'a self, read: impl FnOnce(&mut Fields<'a>) -> Result<T>) -> Result<T> {
        let mut fields = Fields::of(self)?;
        let value = read(&mut fields)?;
        fields.refuse_leftovers().map(|()| value)
    }

    /// Reads each value of a mapping whose keys are the user's own.
    pub fn each_value<T, C: FromIterator<(String, T)>>(
        &self,
        mut read: impl FnMut(&Self) -> Result<T>,
    ) -> Result<C> {
        self.map()?.iter().map(|(key, (_, node))| Ok((key.clone(), read(node)?))).collect()
    }

    fn scalar<T>(&self, what: &str, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.text().ok().and_then(|text| read(text.trim())).ok_or_else(|| self.expected(what))
    }

    pub fn parsed<T: FromStr<Err: ToString>>(&self) -> Result<T> {
        self.text()?.parse().map_err(|why| self.error(why))
    }

    /// The value that goes with one of the words in `choices`.
    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let find =
            |text: &str| choices.iter().find(|(word, _)| *word == text).map(|(_, value)| *value);
        self.scalar(&format!("one of {}", words.join(", ")), find)
    }

    pub fn boolean(&self) -> Result<bool> {
        self.scalar("true or false", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        })
    }

    pub fn count(&self) -> Result<u32> {
        self.scalar("a whole number, 0 or more", |text| text.parse().ok())
    }

    pub fn integer(&self) -> Result<i64> {
        self.scalar("a whole number", |text| text.parse().ok())
    }

    /// A file's permissions. As in Compose, a bare number is octal only if it starts with a zero.
    pub fn mode(&self) -> Result<u32> {
        let is_bare = matches!(self.value, Value::Scalar { plain: true, .. });
        self.scalar("an octal mode, such as 0440", |text| {
            let radix = if is_bare && !text.starts_with('0') { 10 } else { 8 };
            u32::from_str_radix(text.trim_start_matches("0o"), radix)
                .ok()
                .filter(|it| *it <= 0o7777)
        })
    }

    /// A mapping of strings, in which null is the empty string.
    pub fn texts(&self) -> Result<BTreeMap<String, String>> {
        self.each_value(|node| if node.is_null() { Ok(String::new()) } else { node.owned() })
    }

    /// A path on the deploying host.
    pub fn path(&self, variables: &Variables) -> Result<PathBuf> {
        let text = self.text()?;
        let in_home = text.strip_prefix("~/").or((text == "~").then_some(""));
        let path = match in_home.zip(variables.get("HOME")) {
            Some((rest, home)) => Path::new(home).join(rest),
            None => self.at.base.join(text),
        };
        Ok(source::tidy(&path))
    }

    pub fn path_text(&self, variables: &Variables) -> Result<String> {
        let path = self.path(variables)?.into_os_string();
        path.into_string().map_err(|_| self.error("this path is not valid UTF-8"))
    }

    pub fn image_name(&self) -> Result<String> {
        let name = self.text()?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
        let is_whole = !name.split(['/', ':', '@']).any(|part| ["", ".", ".."].contains(&part));
        if name.chars().all(allowed) && is_whole {
            return Ok(name.into());
        }
        Err(self.expected("an image name, [REGISTRY/]NAME[:TAG] (are its variables set?)"))
    }

    pub fn port(&self) -> Result<u16> {
        self.scalar("a port from 1 to 65535", |text| text.parse().ok().filter(|port| *port > 0))
    }

    pub fn ratio(&self) -> Result<f64> {
        self.scalar("a ratio from 0 to 1", |text| {
            text.parse().ok().filter(|it| (0.0..=1.0).contains(it))
        })
    }

    pub fn millicpus(&self) -> Result<u64> {
        let cpus = |text: &str| text.parse::<f64>().ok().filter(|cpus| (0.0..1e6).contains(cpus));
        self.scalar("a number of CPUs, such as 0.5", cpus)
            .map(|cpus| (cpus * 1000.0).round() as u64)
    }

    pub fn duration(&self) -> Result<Duration> {
        const YEAR: Duration = Duration::from_secs(366 * 86_400);
        // To humantime, `M` is a month. Nobody who writes `5M` here means that.
        let read = |text: &str| {
            humantime::parse_duration(text).ok().filter(|it| *it <= YEAR && !text.contains('M'))
        };
        self.scalar("a duration of up to a year, such as 500ms, 10s or 1m30s", read)
    }

    /// As Docker counts them: `1k` and `1kb` are both 1024.
    pub fn bytes(&self) -> Result<u64> {
        self.scalar("a size, such as 512m or 2g", |text| {
            let text = text.to_lowercase();
            let (number, unit) =
                text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
            let power = ["", "k", "m", "g", "t"].iter().position(|prefix| *prefix == unit)?;
            let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
            Some((number * 1024f64.powi(power as i32)) as u64)
        })
    }

    /// A list of words, or a line split as a shell would split it. No shell runs it.
    pub fn words(&self) -> Result<Vec<String>> {
        let Value::Scalar { text, .. } = &self.value else { return self.each(Self::owned) };
        // In Compose, `#` starts no comment. No value has a NUL, so swap the two while splitting.
        let words = shell_words::split(&text.replace('#', "\0"));
        let words = words.map_err(|_| self.error("this command has an unclosed quote"))?;
        Ok(words.iter().map(|word| word.replace('\0', "#")).collect())
    }

    /// A signal by name or by number, as its name.
    pub fn signal(&self) -> Result<String> {
        const SIGNALS: [&str; 31] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV",
            "USR2", "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN",
            "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
        ];
        self.scalar("a signal, such as SIGTERM", |text| {
            let text = text.to_uppercase();
            let by_number = || SIGNALS.get(text.parse::<usize>().ok()?.checked_sub(1)?);
            let by_name = SIGNALS.iter().find(|name| **name == text.trim_start_matches("SIG"));
            let real_time = text.trim_start_matches("SIG").strip_prefix("RTMIN+");
            let real_time =
                real_time.filter(|offset| offset.parse::<u8>().is_ok_and(|it| it <= 15));
            let named = by_name.or_else(by_number).map(|name| format!("SIG{name}"));
            named.or(real_time.map(|offset| format!("SIGRTMIN+{offset}")))
        })
    }
}
