//! Generated projects, read by meshnode and by Docker's own parser. `SEED=N` repeats one.

use std::{collections::BTreeMap, process::Command};

use fastrand::Rng;

use crate::{
    corpus::{differences, run},
    harness::*,
};

const SEEDS: u64 = 200;
const VARIABLES: [&str; 3] = ["A", "B", "C"];

/// Each key with its forms. `%` is a reference to a variable, and `^` a variable's name.
const KEYS: &[(&str, &[&str])] = &[
    ("environment", &[r#"{^: "%", OWN: v}"#, r#"{^: "%"}"#]),
    ("labels", &[r#"{^: "%"}"#, "{L: v}"]),
    ("env_file", &["e1", "[e1, e2]", "[e2]", "[{path: none, required: false}, e1]"]),
    ("label_file", &["e1", "[e2, e1]"]),
    (
        "ports",
        &["[80]", r#"["81:80"]"#, r#"["81-82:80-81"]"#, r#"["53:53/udp"]"#, r#"["0.0.0.0:81:80"]"#],
    ),
    (
        "volumes",
        &[r#"["./x:/x"]"#, r#"["../y:/x:ro"]"#, "[/zz]", "[{type: bind, source: ./w, target: /w}]"],
    ),
    ("command", &[r#""a %""#, "[b]", "[]", "null"]),
    ("user", &[r#""%""#, "u"]),
    ("restart", &["always", r#""${UNSET:-}""#]),
    ("stop_signal", &["SIGINT", r#""${UNSET:-}""#]),
    ("network_mode", &[r#""${UNSET:-}""#]),
    ("cap_add", &["[X]", "[Y, X]", "[X, X]"]),
    ("dns", &["192.0.2.1", "[192.0.2.2]"]),
    ("tmpfs", &[r#""/t:size=1m""#, r#"["/t:size=2m", /u]"#]),
    ("healthcheck", &["{test: x}", "{test: [CMD, y], retries: 2}", "{interval: 3s}"]),
    (
        "deploy",
        &[
            r#"{replicas: "${N:-2}"}"#,
            "{resources: {limits: {memory: 1g}}}",
            r#"{endpoint_mode: "${UNSET:-}"}"#,
        ],
    ),
    ("logging", &["{driver: a, options: {x: y}}", "{driver: b}", "{options: {z: w}}"]),
    // With one value for `a`, since Compose lets an earlier one win if it has seen the later
    // before.
    ("sysctls", &["[a=1]", "{a: 1, b: 3}"]),
];

struct Generator {
    random: Rng,
    files: BTreeMap<String, String>,
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn fill_in(&mut self, form: &str) -> String {
        let reference = self.pick(&["$^", "${^:-d}", "${^-e}", "${^:+p}", "x${^}y"]);
        let reference = reference.replace('^', self.pick(&VARIABLES));
        form.replace('^', self.pick(&VARIABLES)).replace('%', &reference)
    }

    fn env_file(&mut self, path: String) {
        let forms = [
            "^=@%\n",
            "^=\"@ %\"\n",
            "^='@%'\n",
            "export ^=@ # note\n",
            "R=@%\n",
            "# note\n\n^=@\n",
        ];
        let mut text = String::new();
        for _ in 0..self.random.u8(1..4) {
            let form = self.pick(&forms);
            text += &self.fill_in(form).replace('@', &path);
        }
        self.files.insert(path, text);
    }

    /// The keys of a service in `directory`, without their braces.
    fn keys(&mut self, directory: &str, has_tags: bool, may_extend: bool) -> String {
        let mut keys = Vec::new();
        for (key, forms) in self.random.choose_multiple(KEYS, 4) {
            let form = self.pick(forms);
            let tag = self.pick(&["", "", "", "!reset ", "!override "]);
            keys.push(format!(
                "{key}: {}{}",
                if has_tags && form != "null" { tag } else { "" },
                self.fill_in(form)
            ));
        }
        if may_extend && self.random.u8(..3) == 0 {
            let below = if directory.is_empty() { self.pick(&["", "s/"]) } else { "" };
            let (file, there) =
                (format!("base{}.yaml", self.random.u32(..)), format!("{directory}{below}"));
            let [first, second] = [false, true].map(|has_tags| self.keys(&there, has_tags, false));
            let text = format!("services: {{y: {{{first}}}, z: {{extends: y, {second}}}}}");
            self.files.insert(format!("{there}{file}"), text);
            keys.push(format!(
                "extends: {{file: {below}{file}, service: {}}}",
                self.pick(&["y", "z"])
            ));
        }
        keys.join(", ")
    }

    fn project(&mut self) {
        for directory in ["", "s/"] {
            ["e1", "e2"].into_iter().for_each(|name| self.env_file(format!("{directory}{name}")));
            if self.random.bool() {
                self.env_file(format!("{directory}.env"));
            }
        }
        let included = format!("services: {{i: {{image: i, {}}}}}", self.keys("s/", false, true));
        let its_override = format!("services: {{i: {{{}}}}}", self.keys("s/", true, false));
        let include = self.pick(&[
            "s/i.yaml",
            "{path: [s/i.yaml, s/o.yaml]}",
            "{path: s/i.yaml, env_file: [e1, s/e2]}",
        ]);
        let mut services = format!("a: {{image: a, {}}}", self.keys("", false, true));
        services += &format!(
            ", k: {{extends: {}, {}}}",
            self.pick(&["a", "i"]),
            self.keys("", true, false)
        );
        if self.random.bool() {
            services += &format!(", i: {{{}}}", self.keys("", true, false));
        }
        let over = format!(
            "services: {{{}: {{{}}}}}",
            self.pick(&["a", "i", "k"]),
            self.keys("", true, true)
        );
        let main = format!("name: p\ninclude: [{include}]\nservices: {{{services}}}");
        let files = [
            ("s/i.yaml", included),
            ("s/o.yaml", its_override),
            ("c.yaml", main),
            ("o.yaml", over),
        ];
        self.files.extend(files.map(|(name, text)| (name.into(), text)));
    }
}

#[test]
#[ignore = "needs docker-compose"]
fn check_agrees_with_docker_compose_on_generated_projects() {
    let seeds =
        std::env::var("SEED").map_or(0..=SEEDS, |it| it.parse().unwrap()..=it.parse().unwrap());
    let (mut complaints, mut refused) = (Vec::new(), 0);
    for seed in seeds {
        let mut generator = Generator { random: Rng::with_seed(seed), files: BTreeMap::new() };
        generator.project();
        let (dir, shell) =
            (tempfile::tempdir().unwrap(), generator.pick(&["A=shell", "B=", "D=1"]));
        std::fs::create_dir(dir.path().join("s")).unwrap();
        generator
            .files
            .iter()
            .for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
        let read = |program: &std::ffi::OsStr, arguments: &str| {
            let mut command = Command::new("env");
            command.arg(shell).arg(program).args(arguments.split(' '));
            run(command, &dir.path().join("c.yaml"))
        };
        let theirs = read("docker-compose".as_ref(), "-f c.yaml -f o.yaml config --format json");
        let ours = read(this_build().as_ref(), "check --json c.yaml o.yaml");
        let mut found = match [&ours, &theirs]
            .map(|it| serde_json::from_str(&it.stdout).ok().filter(|_| it.status == Some(0)))
        {
            [Some(ours), Some(theirs)] => differences(&ours, &theirs, ""),
            [None, Some(_)] => vec![ours.stderr],
            [_, None] => {
                refused += 1;
                continue;
            }
        };
        // After an empty `network_mode` Compose leaves the default network out of what it prints.
        found.retain(|it| {
            !it.contains(".networks: Some(Object {\"default\"") || !it.ends_with("not None")
        });
        if !found.is_empty() {
            let files = complaints.is_empty().then(|| format!("{shell} {:#?}", generator.files));
            complaints.push(format!(
                "seed {seed}: {} {}",
                found.join("; "),
                files.unwrap_or_default()
            ));
        }
    }
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    assert!(refused < SEEDS / 4, "Compose refused {refused}");
}
