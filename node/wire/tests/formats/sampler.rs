//! Makes a random value of any type, by playing the part of its input.

use std::collections::BTreeSet;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor, value::Error};

/// A value, and what was seen of the types in it.
pub struct Sample<T> {
    pub value: T,
    /// A line for each struct, enum and variant: its name, and its members in their order.
    pub layout: BTreeSet<String>,
    /// Each enum and variant that is in the value.
    pub variants: BTreeSet<(&'static str, &'static str)>,
}

pub fn sample<T: DeserializeOwned>(seed: u64) -> Sample<T> {
    let (layout, variants) = Default::default();
    let random = fastrand::Rng::with_seed(seed);
    let mut sampler = Sampler { random, layout, variants, member: "" };
    let value = T::deserialize(&mut sampler).unwrap();
    Sample { value, layout: sampler.layout, variants: sampler.variants }
}

struct Sampler {
    random: fastrand::Rng,
    layout: BTreeSet<String>,
    variants: BTreeSet<(&'static str, &'static str)>,
    /// The field or variant being made.
    member: &'static str,
}

impl Sampler {
    fn record<'de, V: Visitor<'de>>(
        &mut self,
        name: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.layout.insert([&["struct", name], fields].concat().join(" "));
        visitor.visit_seq(Items { sampler: self, left: fields.len(), names: fields })
    }

    fn items(&mut self, left: usize) -> Items<'_> {
        Items { sampler: self, left, names: &[] }
    }

    fn mostly(&mut self) -> bool {
        self.random.u8(..4) > 0
    }
}

macro_rules! scalars {
    ($($method:ident => $visit:ident(|$random:ident| $value:expr);)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let $random = &mut self.random;
            visitor.$visit($value)
        }
    )+};
}

impl<'de> de::Deserializer<'de> for &mut Sampler {
    type Error = Error;

    // Each number is too large for the next narrower type.
    scalars! {
        deserialize_bool => visit_bool(|it| it.bool());
        deserialize_u16 => visit_u16(|it| it.u16(1 << 8..));
        deserialize_u32 => visit_u32(|it| it.u32(1 << 16..));
        deserialize_u64 => visit_u64(|it| it.u64(1 << 32..1 << 62));
        deserialize_i32 => visit_i32(|it| it.i32(..-1 << 16));
        deserialize_i64 => visit_i64(|it| it.i64(..-1 << 32));
        deserialize_f64 => visit_f64(|it| it.f64());
        deserialize_str => visit_string(|it| it.lowercase().into());
        deserialize_string => visit_string(|it| it.lowercase().into());
        deserialize_byte_buf => visit_byte_buf(|it| vec![it.u8(..)]);
    }

    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        // The one may be a level, and the other a subnet's prefix.
        let is_level = ["format", "RaiseFormat"].contains(&self.member);
        visitor.visit_u8(if is_level { 1 } else { self.random.u8(..=32) })
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.mostly() { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.mostly().into();
        visitor.visit_seq(self.items(length))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.mostly().into();
        visitor.visit_map(self.items(length))
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.items(length))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.record(name, fields, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.layout.insert([&["enum", name], variants].concat().join(" "));
        let position = self.random.u32(..variants.len() as u32);
        self.member = variants[position as usize];
        self.variants.insert((name, self.member));
        visitor.visit_enum(Variant { sampler: self, name, position })
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(de::Error::custom(format!("the sampler cannot make `{}`", self.member)))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 f32 char bytes unit_struct tuple_struct identifier ignored_any
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

struct Items<'a> {
    sampler: &'a mut Sampler,
    left: usize,
    /// If they are a struct's fields.
    names: &'static [&'static str],
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        self.sampler.member = self.names.iter().nth_back(left).unwrap_or(&"");
        seed.deserialize(&mut *self.sampler).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        seed.deserialize(&mut *self.sampler)
    }
}

struct Variant<'a> {
    sampler: &'a mut Sampler,
    /// The enum's.
    name: &'static str,
    position: u32,
}

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Error> {
        Ok((seed.deserialize(self.position.into_deserializer())?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self.sampler)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.sampler.items(length))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let name = format!("{}::{}", self.name, self.sampler.member);
        self.sampler.record(&name, fields, visitor)
    }
}
