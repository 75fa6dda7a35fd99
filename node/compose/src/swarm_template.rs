//! Swarm's templates, such as `{{.Task.Slot}}`.

use std::{borrow::Cow, cell::RefCell, collections::BTreeMap};

use gtmpl_ng::{Context, Func, FuncError, Limits, Template, Value};
use mesh_core::{
    ids::ServiceName,
    model::{File, MAX_FILE_BYTES},
};

/// The values that a template can refer to.
pub struct Facts<'a> {
    pub service: &'a ServiceName,
    pub service_id: String,
    pub labels: &'a BTreeMap<String, String>,
    pub slot: String,
    pub task_id: String,
    pub node_id: String,
    pub node_name: &'a str,
}

#[derive(Default)]
struct Lookups {
    environment: BTreeMap<String, String>,
    /// By target.
    files: BTreeMap<String, String>,
}

thread_local! {
    /// A template's functions are plain `fn`s, so they cannot capture this.
    static LOOKUPS: RefCell<Lookups> = RefCell::default();
}

fn variable(arguments: &[Value]) -> Result<Value, FuncError> {
    let name = arguments.first().map(Value::to_string).unwrap_or_default();
    Ok(LOOKUPS.with_borrow(|it| it.environment.get(&name).cloned()).unwrap_or_default().into())
}

fn other_file(arguments: &[Value]) -> Result<Value, FuncError> {
    let name = arguments.first().map(Value::to_string).unwrap_or_default();
    let targets = [format!("/run/secrets/{name}"), format!("/{name}"), name.clone()];
    let found =
        LOOKUPS.with_borrow(|it| targets.iter().find_map(|target| it.files.get(target).cloned()));
    found
        .map(Value::from)
        .ok_or_else(|| FuncError::Generic(format!("the service has no secret or config `{name}`")))
}

/// Braces that mention none of Swarm's objects are left for the task, as Compose leaves them.
pub fn is_template(text: &str) -> bool {
    let mut actions = text.split("{{").skip(1).filter_map(|rest| rest.split_once("}}"));
    actions
        .any(|(action, _)| [".Service.", ".Task.", ".Node."].iter().any(|it| action.contains(it)))
}

impl<'a> Facts<'a> {
    /// Placeholder values, to check a template before any task exists.
    pub(crate) fn sample(service: &'a ServiceName, labels: &'a BTreeMap<String, String>) -> Self {
        let [service_id, slot, task_id, node_id] = ["1"; 4].map(String::from);
        Self { service, service_id, labels, slot, task_id, node_id, node_name: "node" }
    }

    /// Renders `text`, or returns it unchanged if it is not a valid Swarm template.
    pub fn expand<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let rendered = is_template(text).then(|| self.render(text).ok()).flatten();
        rendered.map_or(text.into(), Cow::Owned)
    }

    /// A config's or a secret's template may also use the task's variables and its other files.
    pub fn render_file(
        &self,
        file: &File,
        others: &[File],
        environment: BTreeMap<String, String>,
    ) -> Result<String, String> {
        let content = |file: &File| String::from_utf8_lossy(&file.content).into_owned();
        let files = others.iter().map(|file| (file.target.clone(), content(file))).collect();
        LOOKUPS.set(Lookups { environment, files });
        let rendered = self.render_with(
            &content(file),
            &[("env", variable), ("secret", other_file), ("config", other_file)],
        );
        LOOKUPS.take();
        rendered
    }

    pub fn render(&self, text: &str) -> Result<String, String> {
        self.render_with(text, &[])
    }

    fn render_with(&self, text: &str, functions: &[(&str, Func)]) -> Result<String, String> {
        let mut template =
            Template::with_limits(Limits::DEFAULT.with_output_bytes(2 * MAX_FILE_BYTES));
        template.add_funcs(functions);
        template.parse(text).map_err(|error| error.to_string())?;
        template.render(&Context::from(self.value())).map_err(|error| error.to_string())
    }

    fn value(&self) -> Value {
        let object = |fields: &[(&str, Value)]| {
            Value::Object(
                fields.iter().map(|(name, value)| ((*name).into(), value.clone())).collect(),
            )
        };
        let text = |text: &str| Value::String(text.into());
        let ServiceName { project, name } = self.service;
        let labels = self.labels.iter().map(|(key, value)| (key.clone(), text(value)));
        let labels = labels.chain([("com.docker.stack.namespace".into(), text(project))]);
        let (name, task) = (format!("{project}_{name}"), &self.task_id);
        let platform = [("Architecture", text(std::env::consts::ARCH)), ("OS", text("linux"))];
        let labels = Value::Map(labels.collect());
        let service = [("ID", text(&self.service_id)), ("Name", text(&name)), ("Labels", labels)];
        let node = [
            ("ID", text(&self.node_id)),
            ("Hostname", text(self.node_name)),
            ("Platform", object(&platform)),
        ];
        let task_name = format!("{name}.{}.{task}", self.slot);
        let task = [("ID", text(task)), ("Name", text(&task_name)), ("Slot", text(&self.slot))];
        object(&[("Service", object(&service)), ("Node", object(&node)), ("Task", object(&task))])
    }
}
