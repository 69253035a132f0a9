//! Functions of lists and objects.

use jmespath::Variable;

use super::{Arguments, Definition, FunctionError, FunctionResult, check_budget};
use crate::json::{self, Json, NODE_BYTES};

pub const DEFINITIONS: &[Definition] = &[
    ("items", 3, items),
    ("label_match", 2, |arguments| {
        let (selector, labels) = (arguments.get_object(0)?, arguments.get_object(1)?);
        Ok(json::boolean(selector.iter().all(|(key, value)| labels.get(key) == Some(value))))
    }),
    ("lookup", 2, lookup),
    ("object_from_lists", 2, |arguments| {
        let values =
            arguments.get_array(1)?.iter().cloned().chain(std::iter::repeat_with(json::null));
        Ok(json::object(arguments.get_array(0)?.iter().map(|key| json::to_text(key)).zip(values)))
    }),
    ("parse_json", 1, |arguments| {
        let text = arguments.get_string(0)?;
        check_budget(text.matches(',').count(), NODE_BYTES)?;
        serde_json::from_str(text).map_err(|_| FunctionError::ArgumentValue(0, "JSON"))
    }),
];

fn items(arguments: Arguments) -> FunctionResult {
    let (key_name, value_name) = (arguments.get_string(1)?, arguments.get_string(2)?);
    let members: Vec<(Json, &Json)> = match &*arguments.0[0] {
        Variable::Object(members) => {
            members.iter().map(|(key, value)| (json::string(key), value)).collect()
        }
        Variable::Array(items) => (0u64..).map(json::integer).zip(items).collect(),
        _ => return Err(arguments.build_type_error(0, "object|array")),
    };
    check_budget(members.len(), 3 * NODE_BYTES + key_name.len() + value_name.len())?;
    let item =
        |(key, value): (Json, &Json)| json::object([(key_name, key), (value_name, value.clone())]);
    Ok(json::array(members.into_iter().map(item)))
}

fn lookup(arguments: Arguments) -> FunctionResult {
    match &*arguments.0[0] {
        object @ Variable::Object(_) => Ok(object.get_field(arguments.get_string(1)?)),
        array @ Variable::Array(_) => {
            Ok(array.get_index(arguments.get_integer(1)?.try_into().unwrap_or(usize::MAX)))
        }
        _ => Err(arguments.build_type_error(0, "object|array")),
    }
}
