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
//!
//! These are the first six hooks as release 0.1 has them. [`v2`] has all ten, with signals and a memo.

#[macro_use]
mod answers;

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
    ($module:ident, $path:tt, $world:tt, $export:tt, $macro:ident, $bindings:tt, $($types:tt)+) => {
        #[doc = concat!("The question and answer of the `", stringify!($module), "` hook.")]
        pub mod $module {
            wit_bindgen::generate!({
                path: $path,
                world: $world,
                with: { $($types)+ },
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

pub mod v2;

/// Exports functions as the hooks that they are named after: `export!(on_failure, pace)`.
#[macro_export]
macro_rules! export {
    ($($hook:ident),+ $(,)?) => {$(
        $crate::export_hook!($hook, $crate::$hook);
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_hook {
    ($function:ident, $($module:tt)+) => {
        const _: () = {
            struct Policy;

            impl $($module)+::Guest for Policy {
                fn decide(question: $($module)+::Question) -> $($module)+::Answer {
                    $function(question)
                }
            }

            // Natively there is nothing to export to, and the function still counts as used.
            const _: fn($($module)+::Question) -> $($module)+::Answer = <Policy as $($module)+::Guest>::decide;

            #[cfg(target_arch = "wasm32")]
            $($module)+::export!(Policy);
        };
    };
}

helpers!();
