//! Reading Compose files.

use std::time::Duration;

use mesh_compose::{Options, Project, load};
use mesh_core::{
    model::{BackupPolicy, Order, RestartCondition, Retention, Scale, ServiceSpec},
    policy::FailureAction,
};

const WEB: &str = "services:\n  web:\n    runtime: process\n    command: sleep 1\n";

/// Reads the `.yaml` ones of `files`, in a directory called `My App`.
fn read(files: &[(&str, &[u8])], environment: &[(&str, &str)]) -> Result<Project, String> {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("My App");
    std::fs::create_dir(&directory).unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(directory.join(name), bytes).unwrap());
    let paths: Vec<_> = files
        .iter()
        .filter(|(name, _)| name.ends_with(".yaml"))
        .map(|(name, _)| directory.join(name))
        .collect();
    let environment =
        environment.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    load(&paths, &Options { project: None, environment }).map_err(|error| error.to_string())
}

/// The service `web` with one more line.
fn web(line: &str) -> Result<ServiceSpec, String> {
    read(&[("a.yaml", format!("{WEB}    {line}\n").as_bytes())], &[("SET", "x"), ("EMPTY", "")])
        .map(|mut it| it.services.remove(0))
}

#[test]
fn an_impossible_or_unenforceable_setting_is_refused_by_name_and_place() {
    for (line, complaint) in [
        (
            "deploy: {update_config: {max_failure_ratio: 2}}",
            "5:49: services.web.deploy.update_config.max_failure_ratio",
        ),
        ("deploy: {replicas: -1}", "deploy.replicas: expected a whole number"),
        ("deploy: {replicas: 10001}", "more than the limit"),
        ("deploy: {update_config: {monitor: soon}}", "monitor: expected a duration"),
        ("extends: web", "has a cycle"),
        ("ports: ['1-3:4-5']", "with ranges of equal length"),
        ("ports: [1-9999]", "the limit is 1024 ports"),
        ("privileged: true", "`privileged` cannot be enforced"),
        ("volumes: ['/srv:/data']", "cannot mount anything at /data"),
        ("depends_on: [web]", "dependency cycle: web -> web"),
        ("depends_on: [cahce]\n  cache: {image: a}", "did you mean `cache`"),
        ("replicas: 2", "put `replicas` under `deploy`"),
        ("x-mesh: {judge: regression-guard}", "put `judge` under `policies`"),
        ("replication: postgres", "put `replication` under `x-mesh`"),
        ("enviroment: {}", "did you mean `environment`"),
        ("x-mseh: {}", "did you mean `x-mesh`"),
        ("command: again", "duplicate key `command`"),
        ("stop_signal: SIGNOPE", "expected a signal"),
        ("user: '${MISSING:?name one}'", "MISSING is required: name one"),
        ("env_file: absent.env", "cannot read"),
        ("user: [", "invalid YAML"),
    ] {
        let error = web(line).unwrap_err();
        assert!(error.contains(complaint) && error.contains("a.yaml:"), "{line}: {error}");
    }
}

#[test]
fn a_service_is_not_suggested_as_its_own_dependency() {
    let error = web("depends_on: [wbe]").unwrap_err();
    assert!(error.contains("unknown service `wbe`") && !error.contains("`web`"), "{error}");
}

#[test]
fn variables_are_interpolated_as_in_compose() {
    for (text, value) in [
        ("$SET ${SET}y $$SET $ 5$", "x xy $SET $ 5$"),
        ("${EMPTY:-a}${EMPTY-b}${UNSET-c}", "ac"),
        ("${SET:+a}${EMPTY:+b}${EMPTY+c}${UNSET+d}", "ac"),
        ("${UNSET:-${ALSO:-{deep}}}", "{deep}"),
    ] {
        assert_eq!(
            web(&format!("environment: {{A: '{text}'}}")).unwrap().template.environment["A"],
            value
        );
    }
    assert_eq!(web("deploy: {replicas: '${UNSET:-3}'}").unwrap().scale, Some(Scale::Replicas(3)));
}

#[test]
fn env_files_take_quotes_comments_and_earlier_variables() {
    let file = format!("{WEB}    env_file: app.env\n    user: $WHO-$WHERE\n");
    let env = b"# note\nexport A=one two # note\nB='$A #'\nC=\"$A\\n\\$\"\nD=\"two\nlines\"\nWHO\n";
    let files = [("a.yaml", file.as_bytes()), ("app.env", env), (".env", b"WHO=file\nWHERE=file")];
    let project = read(&files, &[("WHO", "shell")]).unwrap();
    let template = &project.services[0].template;
    assert_eq!(
        template.environment.values().collect::<Vec<_>>(),
        ["one two", "$A #", "one two\n$", "two\nlines", "shell"]
    );
    assert_eq!((project.name.as_str(), template.user.as_deref()), ("myapp", Some("shell-file")));
}

#[test]
fn later_files_override_whichever_form_they_use() {
    let base = b"x-base: &base {runtime: process, user: me}\n\
        services: {web: {<<: *base, command: [a, b], environment: [A=1, B=1]}}";
    let over = b"services: {web: {command: [c], environment: {B: 1.10}, user: !reset null}}";
    let template =
        read(&[("a.yaml", base), ("b.yaml", over)], &[]).unwrap().services.remove(0).template;
    assert_eq!((&template.command[..], &template.user), (&["c".to_owned()][..], &None));
    assert_eq!(template.environment.values().collect::<Vec<_>>(), ["1", "1.10"]);
}

#[test]
fn a_rollback_inherits_only_order_and_parallelism() {
    let line = "deploy: {update_config: {order: start-first, parallelism: 4, \
        monitor: 0s, failure_action: pause}}";
    let settings = web(line).unwrap().settings;
    assert_eq!(
        (settings.update.monitor, settings.update.failure_action),
        (Duration::ZERO, FailureAction::Abort)
    );
    let rollback = settings.rollback;
    assert_eq!(
        (rollback.order, rollback.parallelism, rollback.monitor),
        (Order::StartFirst, 4, Duration::from_secs(5))
    );
    assert_eq!(web("restart: no").unwrap().template.restart.condition, RestartCondition::Never);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let greeting = "|\n        привет\n        世界";
    let text = format!("{WEB}    environment:\n      GREETING: {greeting}\n");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let services = |bytes: &[u8]| read(&[("a.yaml", bytes)], &[]).map(|it| it.services);
    assert_eq!(services(windows.as_bytes()).unwrap(), services(text.as_bytes()).unwrap());
    assert_eq!(services(&utf16).unwrap(), services(text.as_bytes()).unwrap());
    assert!(services(b"services:\n  caf\xe9: {}").unwrap_err().contains("2:6: invalid UTF-8"));
}

#[test]
fn an_alias_bomb_absurd_nesting_and_a_huge_file_are_refused() {
    let level =
        |n: u32| format!("x-{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 10].join(", "));
    let bomb = format!("x-0: &a0 lol\n{}", (1..12).map(level).collect::<String>());
    let deep = format!("x-deep: {}{}", "[".repeat(100), "]".repeat(100));
    for (text, complaint) in [
        (bomb, "too large"),
        (deep, "nested more than"),
        ("#".repeat(5 << 20), "larger than the limit"),
    ] {
        let error = read(&[("a.yaml", text.as_bytes())], &[]).err().unwrap();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn a_hash_in_a_command_is_a_character_like_any_other() {
    assert_eq!(
        web("entrypoint: 'irc #ops --tls'").unwrap().template.entrypoint,
        ["irc", "#ops", "--tls"]
    );
}

#[test]
fn only_what_no_task_keeps_data_in_is_embedded_in_the_revision() {
    let file = b"services:
      a: {image: a, volumes: ['./app.conf:/app.conf', './state.db:/state.db', './empty:/empty']}
      b: {image: b, volumes: ['.:/all:ro', './state.db:/state.db:ro']}";
    let files =
        [("a.yaml", &file[..]), ("app.conf", b"text"), ("state.db", b"\xff"), ("empty", b"")];
    let project = read(&files, &[]).unwrap();
    let embedded = project.services.iter().flat_map(|it| &it.template.files).map(|it| &it.target);
    assert!(embedded.eq(["/app.conf"]));
    let mut mounts = project.services.iter().flat_map(|it| &it.template.mounts);
    assert!(mounts.all(|it| matches!(it.source, mesh_core::model::MountSource::Bind { .. })));
}

#[test]
fn a_name_that_leaves_nothing_to_call_the_project_is_quoted_as_it_was_written() {
    let error = read(&[("a.yaml", format!("name: 商店\n{WEB}").as_bytes())], &[]).err().unwrap();
    assert!(error.contains("\"商店\" has no ASCII letter") && error.contains("-p"), "{error}");
}

#[test]
fn an_env_file_refers_to_the_latest_value_and_a_label_file_never_to_the_shells() {
    let file = format!("{WEB}    env_file: [first, second]\n    label_file: first\n");
    let files = [
        ("a.yaml", file.as_bytes()),
        ("first", b"HOST=dev\nS=$SET"),
        ("second", b"HOST=prod\nURL=http://${HOST}"),
    ];
    let web = read(&files, &[("SET", "x")]).unwrap().services.remove(0);
    assert_eq!([&web.template.environment["URL"], &web.settings.labels["S"]], ["http://prod", ""]);
}

#[test]
fn a_file_may_add_to_a_service_that_it_includes() {
    let file = b"include: [web.yml]\nservices: {web: {environment: {A: b}}}";
    let web =
        read(&[("a.yaml", file), ("web.yml", WEB.as_bytes())], &[]).unwrap().services.remove(0);
    assert_eq!((web.template.command.len(), &web.template.environment["A"][..]), (2, "b"));
}

#[test]
fn a_value_that_comes_out_empty_is_as_if_absent() {
    for key in ["restart", "network_mode", "stop_signal"] {
        assert_eq!(web(&format!("{key}: ${{UNSET:-}}")), web(""), "{key}");
    }
}

/// The service `web`, with a volume that has these keys under `x-mesh`.
fn with_volume(keys: &str) -> Result<ServiceSpec, String> {
    let file = format!("{WEB}    volumes: [data:data]\nvolumes: {{data: {{x-mesh: {{{keys}}}}}}}");
    read(&[("a.yaml", file.as_bytes())], &[]).map(|mut it| it.services.remove(0))
}

#[test]
fn a_volumes_backup_keys_replace_only_the_defaults_that_they_name() {
    let policy = |keys| with_volume(keys).unwrap().settings.backups["myapp_data"].clone();
    assert!(!policy("backup: false").enabled);
    let hourly = policy("backup: {schedule: '@hourly', verify: ./check now}");
    assert_eq!((hourly.keep, hourly.verify.len()), (Retention::STANDARD, 2));
    let keep = Retention { last: 3, ..Retention::default() };
    assert_eq!(policy("backup: {keep: {last: 3}}"), BackupPolicy { keep, ..Default::default() });
}

#[test]
fn backup_keys_that_would_lose_backups_are_refused() {
    for (keys, complaint) in [
        ("backup: {keep: {}}", "would keep no backup"),
        ("backup: {keep: {within: 6m}}", "`m` means minutes"),
        ("backup: {keep: {dayly: 7}}", "dayly"),
        ("backup: {schedule: nightly}", "schedule"),
        ("backup: daily", "true, false, or keys"),
        ("freeze_timeout: 0s", "above zero"),
    ] {
        let error = with_volume(keys).unwrap_err();
        assert!(error.contains(complaint), "{keys}: {error}");
    }
}
