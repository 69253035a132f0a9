//! The variable `images`: the parts of each container's image reference.

use palisade_api::Image;

use super::workload::{JOB_TEMPLATE, TEMPLATE};
use crate::json::{self, Json, string};

const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];

/// The paths at which an object can have a pod: its root, or a pod template.
const POD_PATHS: [&[&str]; 3] = [&[], TEMPLATE, JOB_TEMPLATE];

/// Yields the request paths that `images` is computed from.
pub fn iter_source_paths() -> impl Iterator<Item = Vec<&'static str>> {
    let lists = POD_PATHS.into_iter().flat_map(|pod| CONTAINER_LISTS.map(|list| (pod, list)));
    lists.flat_map(|(pod, list)| {
        ["name", "image"].map(|field| [&["object"], pod, &["spec", list, field]].concat())
    })
}

pub fn extract_images(request: &Json) -> Json {
    let spec = POD_PATHS.into_iter().find_map(|pod| {
        let spec = json::get(json::get(json::get(request, &["object"])?, pod)?, &["spec"])?;
        json::get(spec, &["containers"]).map(|_| spec)
    });
    json::object(CONTAINER_LISTS.map(|list| {
        let containers = spec.and_then(|spec| json::get(spec, &[list])?.as_array());
        let images = containers.into_iter().flatten().filter_map(|container| {
            let get_string = |field| json::get(container, &[field])?.as_string();
            Some((get_string("name")?, parse_reference(get_string("image")?)))
        });
        (list, json::object(images))
    }))
}

/// As in Kyverno, `nginx` is `docker.io/nginx:latest`.
fn parse_reference(reference: &str) -> Json {
    let Image { registry, repository, tag, digest } = Image::parse(reference);
    let registry = registry.unwrap_or_else(|| "docker.io".to_owned());
    let path = repository.unwrap_or_default();
    let tag = tag.unwrap_or_else(|| if digest.is_some() { "" } else { "latest" }.to_owned());
    let with_tag = string([&registry, "/", &path, ":", &tag].concat());
    let reference = match &digest {
        Some(digest) => string([&registry, "/", &path, "@", digest].concat()),
        None => with_tag.clone(),
    };
    json::object([
        ("digest", string(digest.unwrap_or_default())),
        ("name", string(path.rsplit('/').next().unwrap_or_default())),
        ("path", string(path)),
        ("reference", reference),
        ("referenceWithTag", with_tag),
        ("registry", string(registry)),
        ("tag", string(tag)),
    ])
}
