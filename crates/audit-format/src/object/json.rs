//! Parses an object in one pass. `status` and `managedFields`, which are large and never stored,
//! are left as raw JSON.

use std::fmt;

use anyhow::{Result, anyhow};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value, value::RawValue};

/// An array or object at this depth is stored as a JSON string. The API server accepts 10,000
/// levels, which would overflow the stack, and rejecting such an object would exclude it from the
/// audit.
const MAX_DEPTH: usize = 120;

/// The fields that are left as raw JSON.
#[derive(Default)]
pub struct RawFields<'a> {
    pub status: Option<&'a RawValue>,
    pub managed_fields: Option<&'a RawValue>,
}

pub fn parse(json: &[u8]) -> Result<(Map<String, Value>, RawFields<'_>)> {
    let mut raw_fields = RawFields::default();
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let visitor =
        ValueVisitor { context: JsonContext::Root, depth: 0, raw_fields: &mut raw_fields };
    let parsed = visitor.deserialize(&mut deserializer);
    match parsed.and_then(|value| deserializer.end().map(|()| value)) {
        Ok(Value::Object(fields)) => Ok((fields, raw_fields)),
        Ok(_) => Err(anyhow!("the value is not a JSON object")),
        // A syntax error contains a position, but none of the input.
        Err(error) => Err(anyhow!("malformed JSON: {error}")),
    }
}

#[derive(Clone, Copy)]
enum JsonContext {
    Root,
    Metadata,
    Other,
}

struct ValueVisitor<'a, 'de> {
    context: JsonContext,
    depth: usize,
    raw_fields: &'a mut RawFields<'de>,
}

impl<'de> ValueVisitor<'_, 'de> {
    fn create_child(&mut self, context: JsonContext) -> ValueVisitor<'_, 'de> {
        ValueVisitor { context, depth: self.depth + 1, raw_fields: self.raw_fields }
    }
}

impl<'de> DeserializeSeed<'de> for ValueVisitor<'_, 'de> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth < MAX_DEPTH {
            return deserializer.deserialize_any(self);
        }
        let json = <&RawValue>::deserialize(deserializer)?.get();
        match json.starts_with(['[', '{']) {
            true => Ok(json.into()),
            false => serde_json::from_str(json).map_err(D::Error::custom),
        }
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, scalar: $type) -> Result<Value, E> {
            Ok(scalar.into())
        })*
    };
}

impl<'de> Visitor<'de> for ValueVisitor<'_, 'de> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element_seed(self.create_child(JsonContext::Other))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            let context = match (self.context, key.as_str()) {
                (JsonContext::Root, "status") => {
                    self.raw_fields.status = map.next_value()?;
                    continue;
                }
                (JsonContext::Metadata, "managedFields") => {
                    self.raw_fields.managed_fields = map.next_value()?;
                    continue;
                }
                (JsonContext::Root, "metadata") => {
                    // A duplicate key replaces the whole earlier value.
                    self.raw_fields.managed_fields = None;
                    JsonContext::Metadata
                }
                _ => JsonContext::Other,
            };
            fields.insert(key, map.next_value_seed(self.create_child(context))?);
        }
        Ok(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_managed_fields_only_from_last_metadata() {
        let get_managed_fields = |json: &'static str| {
            parse(json.as_bytes()).unwrap().1.managed_fields.map(RawValue::get)
        };
        let in_first = r#"{"metadata": {"managedFields": [1]}, "metadata": {}}"#;
        let in_last = r#"{"metadata": {}, "metadata": {"managedFields": [1]}}"#;
        assert_eq!([in_first, in_last].map(get_managed_fields), [None, Some("[1]")]);
    }
}
