//! The bindings of `mesh:policy-extras`: abstaining, checking settings, and hooks in JSON.

use std::cell::Cell;

use serde::{Deserialize, de::DeserializeOwned};

use crate::v2::Context;

#[cfg(target_arch = "wasm32")]
mod abstaining {
    wit_bindgen::generate!({ path: "../../wit/extras", world: "abstaining" });
}

#[doc(hidden)]
pub mod checked_settings {
    wit_bindgen::generate!({
        path: "../../wit/extras",
        world: "checked-settings",
        pub_export_macro: true,
        export_macro_name: "export_checked_settings",
        default_bindings_module: "mesh_policy::extras::checked_settings",
    });
    pub use export_checked_settings as export;
    pub use exports::mesh::policy_extras::settings::Guest;
}

/// For a policy that takes every hook's question as JSON.
pub mod json_hooks {
    wit_bindgen::generate!({
        path: "../../wit/extras",
        world: "json-hooks",
        pub_export_macro: true,
        export_macro_name: "export_json_hooks",
        default_bindings_module: "mesh_policy::extras::json_hooks",
    });
    pub use export_json_hooks as export;
    pub use exports::mesh::policy_extras::any_hook::Guest;
}

thread_local! {
    static HAS_ABSTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Leaves the question to the other policies. Only the reason and the memo of `answer` count.
pub fn abstain<Answer>(answer: Answer) -> Answer {
    #[cfg(target_arch = "wasm32")]
    abstaining::mesh::policy_extras::host::abstain();
    HAS_ABSTAINED.set(true);
    answer
}

/// For tests: whether [`abstain`] has been called since this last was.
pub fn has_abstained() -> bool {
    HAS_ABSTAINED.take()
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_settings_check {
    (|$settings:ident, $example:ident| $check:expr) => {
        const _: () = {
            use $crate::extras::checked_settings as __bindings;

            struct Check;

            impl __bindings::Guest for Check {
                fn check(_: String, $settings: String, $example: String) -> Result<(), String> {
                    $check
                }
            }

            const _: fn(String, String, String) -> Result<(), String> =
                <Check as __bindings::Guest>::check;

            #[cfg(target_arch = "wasm32")]
            $crate::extras::checked_settings::export!(Check);
        };
    };
    ($read:expr) => {
        $crate::export_settings_check!(|settings, _example| {
            let context = $crate::v2::Context { settings, ..Default::default() };
            $read(&context).map(drop).map_err(|error| error.to_string())
        });
    };
}

/// Refuses a command whose settings the given function cannot read. It takes a `&Context`, and
/// returns a `Result`: `export_check!(Context::settings::<MySettings>)`.
#[doc(inline)]
pub use export_settings_check as export_check;

/// Like `serde_json::from_str`, but an error names the key, and no position in text that the user
/// has never seen.
pub fn read_settings<T: DeserializeOwned>(json: &str) -> Result<T, serde_json::Error> {
    let value: serde_json::Value = serde_json::from_str(if json.is_empty() { "{}" } else { json })?;
    serde_path_to_error::deserialize(value).map_err(|error| {
        let (key, why) = (error.path().to_string(), error.into_inner());
        match key == "." || why.to_string().starts_with(&format!("unknown field `{key}`")) {
            true => why,
            false => serde::de::Error::custom(format_args!("`{key}`: {why}")),
        }
    })
}

/// What every hook's `context.extra` has.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Shared {
    /// The mesh's facts, and those of the service's project.
    pub facts: std::collections::BTreeMap<String, String>,
    /// Who has approved the latest rollout, in order.
    pub approvals: Vec<String>,
    /// With `approvals`: who began that rollout, and who made the changes that it rolls out.
    pub authors: Vec<String>,
    /// How many policies are asked this question, or 0 if only this one is.
    pub policies: u32,
    /// For `pace`: the rollout has not begun, and only the required policies are asked.
    pub before_start: bool,
    /// For `scale`: the service is idle, and 0 replicas let it sleep.
    pub sleep: Option<Sleep>,
}

/// A service that has had no request for its `x-mesh.sleep_after`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sleep {
    pub idle_ms: u64,
    pub after_ms: u64,
    /// It sleeps already, and any answer but 0 replicas wakes it.
    pub asleep: bool,
}

impl Sleep {
    /// The answer that lets it sleep.
    pub fn allow(&self) -> crate::v2::scale::Answer {
        crate::v2::scale::Answer::set(0, "No request or connection for its `sleep_after`")
    }
}

impl Context {
    pub fn shared(&self) -> Shared {
        serde_json::from_str(&self.extra).unwrap_or_default()
    }
}
