//! Enums whose variants are keywords that users read and write.

/// Declares a fieldless enum whose variants have one spelling in files, JSON and messages. A
/// variant added after the first format level names its level: `Judge = "judge" since 2,`.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$attr:meta])* $variant:ident = $word:literal $(since $level:literal)?,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        pub enum $name {
            $($(#[$attr])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const WORDS: &[(&str, Self)] = &[$(($word, Self::$variant),)+];

            pub fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                $($(if *self == Self::$variant {
                    $crate::codec::require($level)?;
                })?)+
                to.serialize_unit_variant(stringify!($name), *self as u32, self.word())
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.word())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("`{text}` is not one of {}", [$($word),+].join(", "))),
                }
            }
        }
    };
}
pub(crate) use words;
