//! Write meshnode policies as plain Rust functions.
//!
//! ```
//! use mesh_policy::v2::on_failure::{Action, Answer, Question};
//!
//! fn on_failure(question: Question) -> Answer {
//!     match question.failed {
//!         1 => Answer::new(Action::Continue, "Tolerating the first failure"),
//!         failed => Answer::new(Action::Rollback, format!("{failed} slots failed")),
//!     }
//! }
//!
//! mesh_policy::v2::export!(on_failure);
//!
//! // A hook is an ordinary function, so its tests need no WASM.
//! let question = Question { failed: 2, total: 6, ..Question::default() };
//! assert_eq!(on_failure(question).action, Action::Rollback);
//! ```
//!
//! Build your crate as a `cdylib` for `wasm32-unknown-unknown`. meshnode loads the result directly.
//!
//! [`v2`] has a module for each hook. It is named after the contract's version. [`extras`] has
//! facts, approvals, abstaining, and the check of settings.

mod answers;
mod evidence;
pub mod extras;
mod standby;
pub mod v2;
