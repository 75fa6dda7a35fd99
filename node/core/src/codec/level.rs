//! How a type declares which level added each of its fields and variants.

use std::{
    borrow::Cow,
    cell::Cell,
    ops::{Deref, DerefMut},
};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

thread_local! {
    /// The level being encoded or decoded, since serde passes no context. `None` for JSON.
    static LEVEL: Cell<Option<u8>> = const { Cell::new(None) };
}

pub(super) fn at<T>(level: u8, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<u8>);
    impl Drop for Restore {
        fn drop(&mut self) {
            LEVEL.set(self.0);
        }
    }
    let _restore = Restore(LEVEL.replace(Some(level)));
    work()
}

fn is_below(level: u8) -> bool {
    LEVEL.get().is_some_and(|current| current < level)
}

/// For `skip_serializing_if` on a field that is stored, but not shown in JSON.
pub fn is_json<T>(_: &T) -> bool {
    LEVEL.get().is_none()
}

/// For a `Serialize` whose value needs `level`. The error makes the codec try the next level.
pub fn require<E: ser::Error>(level: u8) -> Result<(), E> {
    if is_below(level) { Err(E::custom("the value needs a higher format")) } else { Ok(()) }
}

/// For any one field of a variant that was added in level `N`:
/// `#[serde(serialize_with = "codec::needs::<2, _, _>")]`.
pub fn needs<const N: u8, T: Serialize, S: Serializer>(
    value: &T,
    to: S,
) -> Result<S::Ok, S::Error> {
    require(N)?;
    value.serialize(to)
}

/// A field that was added in level `N`. Below that level its default takes no bytes, and any other
/// value cannot be encoded. In JSON it is a plain `T`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Since<const N: u8, T>(pub T);

impl<const N: u8, T: Default + PartialEq> Since<N, T> {
    /// For `skip_serializing_if` on a field of a request, since older nodes reject unknown keys.
    pub fn is_left_out_of_json(&self) -> bool {
        LEVEL.get().is_none() && self.0 == T::default()
    }
}

impl<const N: u8, T: Serialize + Default + PartialEq> Serialize for Since<N, T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if is_below(N) && self.0 == T::default() {
            return to.serialize_unit();
        }
        needs::<N, _, _>(&self.0, to)
    }
}

impl<'de, const N: u8, T: Deserialize<'de> + Default> Deserialize<'de> for Since<N, T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        if is_below(N) { Ok(Self::default()) } else { T::deserialize(from).map(Self) }
    }
}

impl<const N: u8, T: JsonSchema> JsonSchema for Since<N, T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

impl<const N: u8, T> Deref for Since<N, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<const N: u8, T> DerefMut for Since<N, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{decode, encode};

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Grown(u8, Since<2, u8>);

    #[test]
    fn a_value_is_written_at_the_lowest_level_that_holds_all_of_it() {
        let unused = [Grown(7, Since(0)), Grown(8, Since(0))];
        let used = [Grown(7, Since(0)), Grown(8, Since(9))];
        assert_eq!(encode(&unused), [1, 7, 8]);
        assert_eq!(encode(&used), [2, 7, 0, 8, 9]);
        for value in [unused, used] {
            assert_eq!(decode::<[Grown; 2]>(&encode(&value)).unwrap(), value);
        }
    }
}
