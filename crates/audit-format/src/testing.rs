//! Fixtures and proptest strategies that the unit tests share.

use proptest::{collection, prelude::*, test_runner::RngSeed};
use serde_json::Value;

use crate::{Object, ResourceType};

pub fn build_seeded_config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..ProptestConfig::default() }
}

/// Builds a resource type from a `path` such as `apps/v1/deployments`.
pub fn build_resource(path: &str, kind: &str) -> ResourceType {
    let mut parts = path.rsplit('/').map(str::to_owned);
    let [plural, version, group] = [(); 3].map(|()| parts.next().unwrap_or_default());
    ResourceType { group, version, plural, kind: kind.to_owned() }
}

pub fn parse_object(resource: &ResourceType, json: &Value) -> Object {
    Object::parse(resource, json.to_string().as_bytes()).unwrap()
}

pub fn arbitrary_text() -> impl Strategy<Value = String> {
    prop_oneof![
        "(?s).{0,12}",
        "[a \n\t]{0,8}",
        "[-+._:0-9eExob]{1,6}",
        "[-a:#'\"\\\\ \n\r\t?|>,\\[{<\0\x1b\u{85}\u{a0}\u{2028}\u{202e}\u{feff}\u{e0041}]{0,8}",
        "(?i)y|no|on|off|true|null|~|\\.?nan|-?\\.?inf|<<|---|\\.\\.\\.",
        "(?i)\\.{0,2}/?\\.?g\u{200c}?it(~1|modules)?[ .:/\\\\]{0,2}",
        "a(\n(UID: 1|Attribution: admission|author b <c> 1 \\+0000)?){1,3}",
    ]
}

pub fn arbitrary_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        1 => any::<Option<bool>>().prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => any::<f64>().prop_map(Value::from),
        6 => arbitrary_text().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            collection::vec((arbitrary_text(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}
