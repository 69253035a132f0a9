//! Parses only those parts of a request that some expression can read.

use std::{collections::BTreeMap, fmt, sync::Arc};

use jmespath::Variable;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use smallvec::SmallVec;

use super::lazy_json::{BorrowedStr, LazyJson};
use crate::json::{self, Json};

/// The keys that lead to a value. A list along the path is traversed item by item.
pub type Path = Vec<String>;

/// The parts of a JSON value that expressions read.
#[derive(Default)]
pub struct FieldMask {
    selects_all: bool,
    members: Vec<(String, FieldMask)>,
    /// A one-word Bloom filter of the member keys. Most keys are not selected, and the filter
    /// rejects them without a search.
    key_filter: u64,
}

fn get_key_bit(key: &str) -> u64 {
    let last = key.bytes().last().unwrap_or_default();
    1 << ((key.len() * 7 + usize::from(last)) % 64)
}

impl FieldMask {
    /// Adds `path` to the mask, and returns the mask of the value at `path`.
    pub fn insert_path(&mut self, path: &[impl AsRef<str>]) -> &mut Self {
        path.iter().map(AsRef::as_ref).fold(self, |mask, key| {
            let index = mask.members.iter().take_while(|member| member.0 != key).count();
            if index == mask.members.len() {
                mask.members.push((key.to_owned(), Self::default()));
                mask.key_filter |= get_key_bit(key);
            }
            &mut mask.members[index].1
        })
    }

    pub fn select_all(&mut self) {
        (self.selects_all, self.key_filter) = (true, u64::MAX);
    }

    pub fn includes(&self, key: &str) -> bool {
        self.get_member(key).is_some()
    }

    fn get_member(&self, key: &str) -> Option<&Self> {
        match self.selects_all {
            true => Some(self),
            false => self.members.iter().find(|member| member.0 == key).map(|member| &member.1),
        }
    }
}

/// The union of the field masks of several rules, for one value.
pub struct FieldMaskUnion<'r> {
    masks: SmallVec<[&'r FieldMask; 16]>,
    key_filter: u64,
}

impl<'r> FromIterator<&'r FieldMask> for FieldMaskUnion<'r> {
    fn from_iter<I: IntoIterator<Item = &'r FieldMask>>(masks: I) -> Self {
        let mut key_filter = 0;
        Self {
            masks: masks.into_iter().inspect(|mask| key_filter |= mask.key_filter).collect(),
            key_filter,
        }
    }
}

impl FieldMaskUnion<'_> {
    pub fn parse(&self, json_text: &LazyJson) -> serde_json::Result<Json> {
        match json_text {
            LazyJson::Raw(raw) => self.deserialize(&mut serde_json::Deserializer::from_str(raw)),
            LazyJson::Members(members) => {
                let mut selected = BTreeMap::new();
                for (key, value) in members {
                    if let Some(member_masks) = self.get_member(key) {
                        selected.insert(key.to_string(), member_masks.parse(value)?);
                    }
                }
                Ok(Arc::new(Variable::Object(selected)))
            }
        }
    }

    fn get_member(&self, key: &str) -> Option<Self> {
        let bit = get_key_bit(key);
        if self.key_filter & bit == 0 {
            return None;
        }
        let candidates = self.masks.iter().filter(|mask| mask.key_filter & bit != 0);
        let member_masks: Self = candidates.filter_map(|mask| mask.get_member(key)).collect();
        (!member_masks.masks.is_empty()).then_some(member_masks)
    }
}

impl<'a> DeserializeSeed<'a> for &FieldMaskUnion<'_> {
    type Value = Json;

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<Json, D::Error> {
        match self.masks.iter().any(|mask| mask.selects_all) {
            true => Variable::deserialize(parser).map(Arc::new),
            false => parser.deserialize_any(self),
        }
    }
}

impl<'a> Visitor<'a> for &FieldMaskUnion<'_> {
    type Value = Json;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Json, M::Error> {
        let mut selected = BTreeMap::new();
        while let Some(BorrowedStr(key)) = map.next_key()? {
            match self.get_member(&key) {
                Some(member_masks) => {
                    drop(selected.insert(key.into_owned(), map.next_value_seed(&member_masks)?))
                }
                None => map.next_value().map(|IgnoredAny| ())?,
            }
        }
        Ok(Arc::new(Variable::Object(selected)))
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut list: S) -> Result<Json, S::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Arc::new(Variable::Array(items)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(json::string(text))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(json::boolean(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Json, E> {
        Ok(json::integer(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Json, E> {
        Ok(json::integer(value))
    }

    fn visit_f64<E: serde::de::Error>(self, value: f64) -> Result<Json, E> {
        json::number(value).map_err(E::custom)
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(json::null())
    }
}
