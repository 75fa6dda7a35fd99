//! The macros with which [`super::hooks`] is written.

/// Makes [`Hook`](super::Hook) and [`Question`](super::Question) from one row for each hook.
macro_rules! hooks {
    ($(
        $hook:ident = $word:literal $(since $level:literal)?,
        $question:ident -> [$($action:ident),+] else $fallback:expr;
    )+) => {
        words! {
            Hook {
                $($hook = $word $(since $level)?,)+
            }
        }

        impl Hook {
            pub const ALL: &[Self] = &[$(Self::$hook),+];

            pub fn actions(self) -> &'static [Action] {
                match self {
                    $(Self::$hook => &[$(Action::$action),+],)+
                }
            }

            /// What holds if the policy fails. Where there is none, the built-in policy is asked.
            pub fn fallback(self) -> Option<Action> {
                use Action::*;
                match self {
                    $(Self::$hook => $fallback,)+
                }
            }
        }

        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "hook")]
        #[expect(clippy::large_enum_variant, reason = "most of each variant is its context")]
        pub enum Question {
            $(#[serde(rename = $word)] $hook($question),)+
        }

        impl Question {
            pub fn hook(&self) -> Hook {
                match self {
                    $(Self::$hook(_) => Hook::$hook,)+
                }
            }

            pub fn context_mut(&mut self) -> &mut Context {
                match self {
                    $(Self::$hook(question) => &mut question.context,)+
                }
            }
        }
    };
}

/// A field missing from a hand-written question takes its default.
macro_rules! records {
    ($($name:ident { $($field:ident: $type:ty,)+ })+) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(pub $field: $type,)+
        }
    )+};
}

pub(super) use hooks;
pub(super) use records;
