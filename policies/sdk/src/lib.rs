//! Write meshnode policies as plain Rust functions.
//!
//! ```
//! use mesh_policy::on_failure::{Action, Answer, Question};
//!
//! fn on_failure(question: Question) -> Answer {
//!     match question.failed {
//!         1 => Answer::new(Action::Continue, "one failure may be bad luck"),
//!         failed => Answer::new(Action::Rollback, format!("{failed} slots failed")),
//!     }
//! }
//!
//! mesh_policy::export!(on_failure);
//!
//! // It is an ordinary function, so a test needs no WASM.
//! let question = Question { failed: 2, total: 6, ..Question::default() };
//! assert_eq!(on_failure(question).action, Action::Rollback);
//! ```
//!
//! Build it as a `cdylib` for `wasm32-unknown-unknown`. meshnode takes the result as it is.

mod answers;

use serde::de::DeserializeOwned;
pub use types::{Context, Label, Node};

/// What several hooks share.
pub mod types {
    wit_bindgen::generate!({
        path: "../../wit",
        inline: "package mesh:sdk; world shared { import mesh:policy/types@1.0.0; }",
        world: "mesh:sdk/shared",
        generate_all,
        generate_unused_types: true,
    });
    pub use mesh::policy::types::*;
}

/// One world to a hook, so that a policy exports only those that it has.
macro_rules! hook {
    ($module:ident, $world:tt, $export:tt, $macro:ident, $bindings:tt) => {
        #[doc = concat!("The question and answer of the `", stringify!($module), "` hook.")]
        pub mod $module {
            wit_bindgen::generate!({
                path: "../../wit",
                world: $world,
                with: { "mesh:policy/types@1.0.0": crate::types },
                pub_export_macro: true,
                export_macro_name: $export,
                default_bindings_module: $bindings,
            });
            pub use exports::mesh::policy::$module::*;
            #[doc(hidden)]
            pub use $macro as export;
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/hooks.rs"));

/// Exports functions as the hooks that they are named after: `export!(on_failure, pace)`.
#[macro_export]
macro_rules! export {
    ($($hook:ident),+ $(,)?) => {$(
        const _: () = {
            struct Policy;

            impl $crate::$hook::Guest for Policy {
                fn decide(question: $crate::$hook::Question) -> $crate::$hook::Answer {
                    $hook(question)
                }
            }

            // Natively there is nothing to export to, and the function still counts as used.
            const _: fn($crate::$hook::Question) -> $crate::$hook::Answer =
                <Policy as $crate::$hook::Guest>::decide;

            #[cfg(target_arch = "wasm32")]
            $crate::$hook::export!(Policy);
        };
    )+};
}

impl Context {
    /// The `settings` that were given with this policy.
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        serde_json::from_str(if self.settings.is_empty() { "{}" } else { &self.settings })
    }

    /// Milliseconds since 1970 as the mesh's wall clocks show them.
    pub fn local_ms(&self) -> u64 {
        self.now_ms.saturating_add_signed(i64::from(self.utc_offset_seconds) * 1000)
    }
}

/// The value of the label `key`.
pub fn label<'a>(labels: &'a [Label], key: &str) -> Option<&'a str> {
    labels.iter().find(|label| label.key == key).map(|label| label.value.as_str())
}
