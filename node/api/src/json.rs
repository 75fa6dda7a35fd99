//! Declaring the structs of the API, whose fields are all public.

macro_rules! json {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $type,)+
        }
    )+};
}
pub(crate) use json;
