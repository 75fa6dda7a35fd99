//! The hooks of the contract `mesh:policy@2.0.0`.
//!
//! ```
//! use mesh_policy::v2::judge::{Action, Answer, Question};
//!
//! fn judge(question: Question) -> Answer {
//!     match question.new.traffic {
//!         Some(new) if new.errors > 0 => Answer::new(Action::Rollback, "A request failed"),
//!         Some(new) if new.requests >= 100 => Answer::new(Action::Pass, "No request failed"),
//!         _ => Answer::wait(0.1, "Waiting for 100 requests"),
//!     }
//! }
//!
//! mesh_policy::v2::export!(judge);
//!
//! assert_eq!(judge(Question::default()).share, Some(0.1));
//! ```

pub use crate::{
    evidence::{Age, Answers, Evidence, Replay, Route, RoutePeriod},
    standby::{Standby, StandbyCopy},
};
pub use types::{Bucket, Context, Label, Node, Revision, Signal, Traffic, Trigger};

/// Types that several hooks share.
pub mod types {
    wit_bindgen::generate!({
        path: "../../wit/2",
        inline: "package mesh:sdk; world shared { import mesh:policy/types@2.0.0; }",
        world: "mesh:sdk/shared",
        generate_all,
        generate_unused_types: true,
    });
    pub use mesh::policy::types::*;
}

/// Each hook has its own WIT world, so that a policy exports only the hooks that it implements.
macro_rules! hook {
    ($module:ident, $world:tt, $export:tt, $macro:ident, $bindings:tt) => {
        #[doc = concat!("The question and answer of the `", stringify!($module), "` hook.")]
        pub mod $module {
            wit_bindgen::generate!({
                path: "../../wit/2",
                world: $world,
                with: { "mesh:policy/types@2.0.0": crate::v2::types },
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

#[doc(hidden)]
#[macro_export]
macro_rules! export_v2 {
    ($($hook:ident),+ $(,)?) => {$(
        const _: () = {
            use $crate::v2::$hook as __hook;

            struct Policy;

            impl __hook::Guest for Policy {
                fn decide(question: __hook::Question) -> __hook::Answer {
                    $hook(question)
                }
            }

            // A native build exports nothing. This keeps the function from being dead code there.
            const _: fn(__hook::Question) -> __hook::Answer = <Policy as __hook::Guest>::decide;

            #[cfg(target_arch = "wasm32")]
            $crate::v2::$hook::export!(Policy);
        };
    )+};
}

/// Exports functions as the hooks that they are named after: `export!(judge, pace)`.
#[doc(inline)]
pub use export_v2 as export;

/// The value of the label `key`.
pub fn label<'a>(labels: &'a [Label], key: &str) -> Option<&'a str> {
    labels.iter().find(|label| label.key == key).map(|label| label.value.as_str())
}
