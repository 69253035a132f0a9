//! The built-in variables of one request, which all of its rules share.

use std::{collections::HashMap, sync::Arc};

use foldhash::fast::RandomState;

use super::{FieldMaskUnion, LazyJson, UserInfo, images};
use crate::json::Json;

/// The selected fields of a request cannot be parsed, for example because they nest too deeply.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the request cannot be parsed: {0}")]
pub struct RequestError(Arc<serde_json::Error>);

pub struct Variables<'p> {
    raw_request: &'p LazyJson<'p>,
    pub user: &'p UserInfo<'p>,
    field_masks: FieldMaskUnion<'p>,
    request: Option<Result<Json, RequestError>>,
    images: Option<Json>,
    /// The results of expressions that read only built-in variables, by the hash of their text.
    pub result_cache: HashMap<[u64; 2], Json, RandomState>,
}

impl<'p> Variables<'p> {
    pub fn new(
        raw_request: &'p LazyJson<'p>,
        user: &'p UserInfo<'p>,
        field_masks: FieldMaskUnion<'p>,
    ) -> Self {
        let result_cache = HashMap::default();
        Self { raw_request, user, field_masks, request: None, images: None, result_cache }
    }

    pub fn get_request(&mut self) -> Result<Json, RequestError> {
        let parse = || {
            let request = self.field_masks.parse(self.raw_request);
            request.map_err(|error| RequestError(Arc::new(error)))
        };
        self.request.get_or_insert_with(parse).clone()
    }

    pub fn get_images(&mut self) -> Result<Json, RequestError> {
        let request = self.get_request()?;
        Ok(self.images.get_or_insert_with(|| images::extract_images(&request)).clone())
    }
}
